"""SciPy's solvers, on all rows or on something smaller that stands in for them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares, minimize

from lpigd_dist.bench.calls.case import Case, Counter
from lpigd_dist.calls import Array

# SciPy's stopping tolerances at their tightest: a few units of rounding.
TIGHTEST = 1e-15


@dataclass(frozen=True)
class StandIn:
    """m nodes in place of the rows.

    A simulator's loss is the sum of weights * (carry(values) - y)**2, with weights and y of shape (lines, q).
    A gradient oracle's is weights @ the nodes' losses, with weights of shape (m,).
    """

    nodes: Array
    weights: Array
    y: Array | None = None
    carry: Callable[[Array], Array] = np.asarray

    def residuals(self, counter: Counter, z: Array) -> Array:
        assert self.y is not None
        case = counter.case
        values = case.transformed(counter(self.nodes, case.natural(z)))
        return (np.sqrt(self.weights) * (self.carry(values) - self.y)).ravel()

    def gradients(self, counter: Counter, z: Array) -> Array:
        """(m, free): each node's gradient in theta."""
        return counter(self.nodes, counter.case.natural(z))[:, counter.case.free]


def all_rows(case: Case, spread: Array | float = 1.0) -> StandIn:
    """The problem itself. `spread` (q,) multiplies each output's sigma."""
    x, y, sigma = case.lines, case.problem.y, case.problem.sigma
    if y is None:
        return StandIn(x, np.full(len(x), 1 / len(x)))
    weights = np.isfinite(y) / (spread * (1.0 if sigma is None else sigma)) ** 2
    return StandIn(x, weights, np.nan_to_num(case.transformed(y)))


def fit_scipy(
    counter: Counter, rows: StandIn, start: Array, differences: str = "2-point", tight: bool = False
) -> Array:
    """theta where SciPy stops: L-BFGS-B where there is a loss, else least squares on the residuals or the gradient."""
    case, lowest = counter.case, np.inf

    def record(z: Array, loss: float) -> None:
        nonlocal lowest
        if loss < lowest:
            lowest = loss
            counter.path.append((counter.calls, case.natural(z)))

    def residuals(z: Array) -> Array:
        found = rows.residuals(counter, z) if case.is_simulator else rows.weights @ rows.gradients(counter, z)
        record(z, float(found @ found))
        return found

    def loss_and_gradient(z: Array) -> tuple[float, Array]:
        assert case.loss is not None
        gradient = rows.weights @ rows.gradients(counter, z)
        loss = float(rows.weights @ case.loss(rows.nodes, case.natural(z)))
        record(z, loss)
        return loss, gradient * np.where(np.isin(case.free, case.logged), np.exp(z), 1.0)

    z = np.clip(case.searched(start), *case.bounds)
    limits = {"ftol": TIGHTEST, "gtol": TIGHTEST} if tight else {}
    with np.errstate(all="ignore"):
        if case.loss is None:
            step_limit = {"xtol": TIGHTEST, "max_nfev": 10_000} if tight else {}
            found = least_squares(residuals, z, differences, case.bounds, x_scale="jac", **limits, **step_limit)
            counter.rounds += found.nfev + found.njev
        else:
            bounds = np.column_stack(case.bounds)
            found = minimize(loss_and_gradient, z, jac=True, method="L-BFGS-B", bounds=bounds, options=limits)
            counter.rounds += found.nfev
    return case.natural(found.x)
