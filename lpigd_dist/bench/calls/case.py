"""A benchmark problem, the one call counter, and a fit by our solver without workers."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from threadpoolctl import threadpool_limits

from lpigd_dist.calls import Array, Calls, Failure, Indices, Replies, drive
from lpigd_dist.solver.driver import Solver
from lpigd_dist.solver.groups.driver import GroupSolver
from lpigd_dist.solver.problem import Iteration, Method, Problem, Solution
from lpigd_dist.workers.scheduler import BudgetSpent

Block = Callable[[Array, Array], Array]  # x (k, d) and theta (p,), to one line for each row

# Several times what SciPy needs on all rows: a fit that gets there will not end.
MOST_JACOBIANS = 1000
TRANSFORMS = {"none": np.positive, "log": np.log, "sqrt": np.sqrt}


@dataclass(frozen=True)
class Case:
    """A problem and its oracle. z stands for the parameters that are not fixed, in logarithms where they are `log`.

    An oracle of trajectories takes the `lines` of whole trajectories, one trajectory after another.
    """

    name: str
    problem: Problem
    oracle: Block
    loss: Block | None = None  # each row's loss, for a gradient oracle; only SciPy is given it
    near_optimum: Array | None = None  # (p,), where the judge starts its search
    method: Method = field(default_factory=Method)

    @property
    def is_simulator(self) -> bool:
        return self.problem.y is not None

    @property
    def width(self) -> int:
        """Numbers that one call returns."""
        return len(self.problem.outputs if self.is_simulator else self.problem.parameters)

    @cached_property
    def lines(self) -> Array:
        """All rows as the oracle takes them: a trajectory's time and signals, and then the inputs."""
        return self.problem.x if self.problem.along is None else np.hstack([self.problem.along, self.problem.x])

    def calls_for(self, lines: Array) -> int:
        if self.problem.along is None:
            return len(lines)
        return 1 + int(np.diff(lines[:, self.problem.along.shape[1] :], axis=0).any(axis=1).sum())

    @cached_property
    def start(self) -> Array:
        return self._column("start").astype(float)

    @cached_property
    def free(self) -> Indices:
        return np.flatnonzero(~self._column("fixed"))

    @cached_property
    def logged(self) -> Indices:
        return np.flatnonzero(self._column("log"))

    @cached_property
    def bounds(self) -> tuple[Array, Array]:
        return self.searched(self._column("min")), self.searched(self._column("max"))

    def searched(self, theta: Array) -> Array:
        z = np.array(theta, dtype=float)
        with np.errstate(divide="ignore"):
            z[self.logged] = np.log(np.maximum(z[self.logged], 0))
        return z[self.free]

    def natural(self, z: Array) -> Array:
        theta = self.start.copy()
        theta[self.free] = z
        theta[self._searched_in_log] = np.exp(theta[self._searched_in_log])
        return theta

    def transformed(self, outputs: Array) -> Array:
        """(k, q) outputs on the scale on which they are fitted."""
        outputs = outputs.copy()
        for j, transform in enumerate(self.problem.transform):
            outputs[:, j] = TRANSFORMS[transform](outputs[:, j])
        return outputs

    def resampled(self, seed: int) -> "Case":
        """A bootstrap sample of the rows, in their order, with this seed for the solver too."""
        n = len(self.problem.x)
        rows = np.sort(np.random.default_rng(seed).integers(n, size=n))
        columns = {name: getattr(self.problem, name) for name in ("x", "y", "sigma", "group", "row_numbers")}
        taken = {name: column[rows] for name, column in columns.items() if column is not None and len(column) == n}
        return replace(self, problem=replace(self.problem, **taken), method=replace(self.method, seed=seed))

    @cached_property
    def _searched_in_log(self) -> Indices:
        return np.intersect1d(self.free, self.logged)

    def _column(self, key: str) -> np.ndarray:
        return np.array([getattr(parameter, key) for parameter in self.problem.parameters])


@dataclass
class Counter:
    """Every method reaches the oracle through one of these. A round is a set of calls that could run together."""

    case: Case
    calls: int = 0
    rounds: int = 0
    oracle_seconds: float = 0.0  # CPU time
    path: list[tuple[int, Array]] = field(default_factory=list)  # calls so far, and the best theta by then

    def __call__(self, x: Array, theta: Array) -> Array:
        """(k, q) outputs, or (k, p) gradients."""
        self.calls += self.case.calls_for(x)
        began = time.process_time()
        with np.errstate(all="ignore"):
            values = np.asarray(self.case.oracle(x, theta), dtype=float).reshape(len(x), self.case.width)
        self.oracle_seconds += time.process_time() - began
        return values

    def answer(self, calls: Calls) -> Replies:
        self.rounds += 1
        offsets = calls.offsets
        values = np.empty((offsets[-1], self.case.width))
        if calls.along is None:
            for index in np.unique(calls.theta_index):
                chosen = calls.theta_index == index
                values[chosen] = self(calls.x[chosen], calls.thetas[index].copy())
        for i, along in enumerate(calls.along or ()):
            lines = np.hstack([along, np.tile(calls.x[i], (len(along), 1))])
            values[offsets[i] : offsets[i + 1]] = self(lines, calls.thetas[calls.theta_index[i]].copy())
        owners = np.repeat(np.arange(len(calls)), np.diff(offsets))
        failed = np.unique(owners[~np.isfinite(values).all(axis=1)])
        values[np.isin(owners, failed)] = np.nan
        return Replies(values, failures=dict.fromkeys(failed.tolist(), Failure("invalid", "a value is not finite")))


@threadpool_limits.wrap(limits=1, user_api="blas")  # as in a real fit, whose sums and times it must share
def solve(counter: Counter, method: Method, width: int, seconds: float = np.inf, most_calls: int = 0) -> Solution:
    """Drive our solver until it ends, or has used its calls or these CPU seconds (status `budget`)."""
    problem = counter.case.problem
    most_calls = most_calls or method.max_calls or MOST_JACOBIANS * len(problem.x) * (len(problem.parameters) + 1)
    deadline = time.process_time() + seconds
    solver = (GroupSolver if problem.has_groups else Solver)(problem, method, width)

    def answer(step: Calls | Iteration) -> Replies | None:
        if isinstance(step, Iteration):
            counter.path.append((counter.calls, step.theta))
            return None
        if counter.calls + len(step) > most_calls or time.process_time() > deadline:
            raise BudgetSpent("the benchmark's calls or seconds are used up")
        return counter.answer(step)

    try:
        drive(solver.steps(), answer)
    except BudgetSpent:
        return replace(solver.solution(), status="budget")
    return solver.solution()
