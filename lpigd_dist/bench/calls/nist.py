"""NIST's certified nonlinear regression problems (Statistical Reference Datasets), from both of their starts."""

import ast
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from lpigd_dist.bench.calls.baseline import TIGHTEST, all_rows, fit_scipy
from lpigd_dist.bench.calls.case import Case, Counter, solve
from lpigd_dist.calls import Array
from lpigd_dist.errors import JobError, LpigdError
from lpigd_dist.solver.problem import Method, Parameter, Problem

# The certified values have this many digits.
CERTIFIED_DIGITS = 11
# Digits that count as reaching the certified parameters, and their standard errors.
PARAMETER_DIGITS, STDERR_DIGITS = 4, 2
# A point is no minimum if the SSE can fall by this share of s² from it: 0.01 standard errors.
REAL_DESCENT = 1e-4

_FUNCTIONS = {"exp": np.exp, "sin": np.sin, "cos": np.cos, "arctan": np.arctan}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
}
_MODEL = re.compile(r"^\s*(y|log\[y\])\s*=(.*?)\+\s*e\s*$", re.MULTILINE | re.DOTALL)
_PARAMETER = re.compile(r"^\s*(b\d+)\s*=((?:[ \t]+\S+){4})\s*$", re.MULTILINE)
_DATA = re.compile(r"^Data:\s+y[ \t]+(.*)$", re.MULTILINE)


@dataclass(frozen=True)
class Certified:
    cases: tuple[Case, ...]  # one for each start
    theta: Array
    stderr: Array


@dataclass(frozen=True)
class Attempt:
    problem: str
    start: int
    status: str
    calls: int
    digits: float
    stderr_digits: float
    local_minimum: bool | None  # asked only of a converged fit
    scipy_digits: float
    message: str

    @property
    def reached(self) -> bool:
        return self.digits >= PARAMETER_DIGITS and self.stderr_digits >= STDERR_DIGITS


def read_certified(file: Path) -> Certified:
    text = file.read_text()
    model, data, lines = _MODEL.search(text), _DATA.search(text), _PARAMETER.findall(text)
    if not (model and data and lines):
        raise JobError(f"{file} lacks the formula, parameters or data of a NIST nonlinear regression file.")
    names, inputs = [name for name, _ in lines], tuple(data[1].split())
    try:
        formula = ast.parse(" ".join(model[2].split()).replace("[", "(").replace("]", ")"), mode="eval").body
        *starts, theta, stderr = np.loadtxt([numbers for _, numbers in lines], ndmin=2).T
        table = np.loadtxt(text[data.end() :].splitlines(), ndmin=2)
        oracle = partial(_simulate, formula, inputs, names)
        oracle(table[:, 1:], theta)
    except (SyntaxError, ValueError) as error:
        raise JobError(f"{file} cannot be read as a NIST nonlinear regression file: {error}") from error
    y = table[:, :1] if model[1] == "y" else np.log(table[:, :1])
    problems = (Problem(table[:, 1:], tuple(map(Parameter, names, start)), inputs, ("y",), y) for start in starts)
    return Certified(tuple(Case(file.stem, problem, oracle) for problem in problems), theta, stderr)


def attempts(certified: Certified, tolerance: float, width: int) -> Iterator[Attempt]:
    for number, case in enumerate(certified.cases, 1):
        scipy = digits(fit_scipy(Counter(case), all_rows(case), case.start, tight=True), certified.theta)
        counter = Counter(case)
        try:
            found = solve(counter, Method(tolerance), width)
        except LpigdError as error:
            yield Attempt(case.name, number, "failed", counter.calls, 0, 0, None, scipy, str(error))
            continue
        minimum = is_local_minimum(case, found.theta) if found.status == "converged" else None
        right = digits(found.theta, certified.theta), digits(found.stderr, certified.stderr)
        yield Attempt(case.name, number, found.status, counter.calls, *right, minimum, scipy, found.message)


def digits(found: Array, certified: Array) -> float:
    """The fewest digits that any entry has right."""
    worst = np.nan_to_num(abs(found / certified - 1), nan=1).max()
    return float(abs(np.log10(np.clip(worst, 10.0**-CERTIFIED_DIGITS, 1))))


def is_local_minimum(case: Case, theta: Array) -> bool:
    """False if SciPy can descend from it or from just beside it, or if it lies on a plateau that ends in a descent."""
    x, y = case.problem.x, case.problem.y
    assert y is not None

    def residuals(ratios: Array) -> Array:
        return case.oracle(x, theta * ratios) - y[:, 0]

    def sse(ratios: Array) -> float:
        return float(np.nan_to_num(np.sum(residuals(ratios) ** 2), nan=np.inf))

    p, here = len(theta), sse(np.ones(len(theta)))
    rounding = 4 * np.finfo(float).eps * np.linalg.norm(y) * np.sqrt(here)
    margin = REAL_DESCENT * here / (len(y) - p) + rounding
    starts = [np.ones(p), *(1 + 1e-4 * np.random.default_rng(0).normal(size=(2, p)))]
    with np.errstate(all="ignore"):
        # Complex steps give exact derivatives, without which SciPy stops short on some of these problems.
        ends = [least_squares(residuals, start, "cs", ftol=TIGHTEST, xtol=TIGHTEST, gtol=None).x for start in starts]
        for axis in np.vstack([np.eye(p), -np.eye(p)]):
            walk = np.exp(np.outer(np.geomspace(1e-3, 30, 100), axis))
            ends += islice((ratios for ratios in walk if abs(sse(ratios) - here) > margin), 1)
        return bool(min(map(sse, ends)) >= here - margin)


def _simulate(formula: ast.expr, inputs: tuple[str, ...], names: list[str], x: Array, theta: Array) -> Array:
    return _evaluate(formula, {"pi": np.pi, **dict(zip([*inputs, *names], [*x.T, *theta], strict=True))})


def _evaluate(node: ast.expr, values: Mapping[str, Any]) -> Any:
    """Arithmetic and four functions: nothing else in a file is run."""
    match node:
        case ast.Constant(int() | float() as number):
            return np.float64(number)
        case ast.Name(name) if name in values:
            return values[name]
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_evaluate(operand, values))
        case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
            return _OPERATORS[type(operation)](_evaluate(left, values), _evaluate(right, values))
        case ast.Call(ast.Name(name), [argument], []) if name in _FUNCTIONS:
            return _FUNCTIONS[name](_evaluate(argument, values))
    raise ValueError(f"the formula may not hold {ast.unparse(node)!r}")
