"""`lpigd theory`: the paper's bounds for one problem."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from lpigd_dist.text import aligned

if TYPE_CHECKING:
    from lpigd_dist.theory import Theory

PLAIN_DIGITS = 300  # a number with more digits overflows a float, so it is printed as a power of ten

SIZE_LABELS = {
    "log_eigenvalue": "smallest eigenvalue",
    "log_m": "m, points per axis",
    "log_h": "h, bandwidth",
    "log_calls": "calls, T m^d",
    "log_bound": "calls, Theorem 2",
}
BASELINE_LABELS = {"gd": "GD", "sgd": "SGD", "minibatch": "mini-batch SGD", "svrg": "SVRG"}


def theory(
    d: Annotated[int, typer.Option("--d", help="Inputs of a row.")] = 2,
    eta: Annotated[float, typer.Option(help="Hölder exponent of the gradient in the inputs.")] = 4.0,
    l1: Annotated[float, typer.Option("--L1", "--l1", help="Lipschitz constant of the gradient in theta.")] = 10.0,
    l2: Annotated[float, typer.Option("--L2", "--l2", help="Hölder constant.")] = 1.0,
    mu: Annotated[float, typer.Option(help="Strong convexity.")] = 1.0,
    p: Annotated[int, typer.Option("--p", help="Parameters.")] = 10,
    epsilon: Annotated[float, typer.Option(help="The goal for F - F*.")] = 1e-3,
    n: Annotated[float, typer.Option("--n", help="Rows; 1e6 is understood.")] = 1e6,
    gap: Annotated[float, typer.Option(help="F - F* at the start.")] = 1.0,
    b: Annotated[float, typer.Option("--b", help="The kernel's lower bound.")] = 1.0,
    c: Annotated[float, typer.Option("--c", help="The kernel's upper bound.")] = 1.0,
    batch: Annotated[int, typer.Option(help="Rows in a mini-batch.")] = 32,
    variance: Annotated[float | None, typer.Option(help="Of one row's gradient; p if left out.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with sizes as base-10 logarithms.")] = False,
) -> None:
    """Print the paper's T, delta, m, h and oracle bound, beside the bounds for GD, SGD, mini-batch SGD and SVRG."""
    from lpigd_dist.theory import Setting, evaluate

    setting = Setting(d, eta, l1, l2, mu, p, epsilon, n, gap, b, c, batch, variance)
    found = evaluate(setting)
    if as_json:
        print(json.dumps({"format": 1, "setting": asdict(setting), **asdict(found)}, indent=2))
    else:
        print(", ".join(f"{name} = {value:g}" for name, value in asdict(setting).items() if value is not None))
        print(_table(found))


def _table(found: "Theory") -> str:
    columns = {"rebuilt Lambda": found.rebuilt} | ({"exact eigenvalue": found.exact} if found.exact else {})
    rows = [
        [""],
        ["Algorithm 1"],
        ["  l, degree", str(found.degree)],
        ["  D, basis terms", f"{found.terms:.6g}"],
        ["  T, iterations", f"{found.iterations:.6g}"],
        ["  delta", _power(found.log_delta)],
        ["", *columns],
        *([f"  {label}", *(_power(getattr(c, key)) for c in columns.values())] for key, label in SIZE_LABELS.items()),
        [""],
        ["Textbook bounds on calls"],
        *([f"  {BASELINE_LABELS[name]}", _power(value)] for name, value in found.log_baselines.items()),
    ]
    width = 1 + len(columns)
    table = aligned([row + [""] * (width - len(row)) for row in rows], "<" * width)
    note = "Lambda is rebuilt from the paper's Claims 3 to 5, and is not its equation (20)."
    verdict = "These inputs are within the proven range."
    if found.outside:
        verdict = f"Outside the proven range: {'; '.join(found.outside)}. Algorithm 1's figures are not guaranteed."
    return "\n".join([*table, "", note, verdict])


def _power(logarithm: float | None) -> str:
    if logarithm is None:
        return "undefined"
    return f"{10**logarithm:.4g}" if abs(logarithm) < PLAIN_DIGITS else f"10^({logarithm:.5g})"
