"""SciPy's solvers and DFO-LS, on all rows or on something smaller that stands in for them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares, minimize

from lpigd_dist.bench.calls.case import Case, Counter
from lpigd_dist.calls import Array

# SciPy's stopping tolerances at their tightest: a few units of rounding.
TIGHTEST = 1e-15
# DFO-LS's first trust region, as a share of each parameter's size: its own default.
FIRST_RADIUS = 0.1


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


@dataclass
class _Traced:
    """What a peer minimises. Each theta that is the best so far goes into the counter's path."""

    counter: Counter
    rows: StandIn
    lowest: float = np.inf

    def note(self, z: Array, loss: float) -> None:
        if loss < self.lowest:
            self.lowest = loss
            self.counter.path.append((self.counter.calls, self.counter.case.natural(z)))

    def residuals(self, z: Array) -> Array:
        """A simulator's residuals, or a gradient oracle's mean gradient."""
        counter, rows = self.counter, self.rows
        found = rows.residuals(counter, z) if counter.case.is_simulator else rows.weights @ rows.gradients(counter, z)
        self.note(z, float(found @ found))
        return found


def fit_scipy(
    counter: Counter, rows: StandIn, start: Array, differences: str = "2-point", tight: bool = False
) -> Array:
    """theta where SciPy stops: L-BFGS-B where there is a loss, else least squares on the residuals or the gradient."""
    case, traced = counter.case, _Traced(counter, rows)

    def loss_and_gradient(z: Array) -> tuple[float, Array]:
        assert case.loss is not None
        gradient = rows.weights @ rows.gradients(counter, z)
        loss = float(rows.weights @ case.loss(rows.nodes, case.natural(z)))
        traced.note(z, loss)
        return loss, gradient * np.where(np.isin(case.free, case.logged), np.exp(z), 1.0)

    z = np.clip(case.searched(start), *case.bounds)
    limits = {"ftol": TIGHTEST, "gtol": TIGHTEST} if tight else {}
    with np.errstate(all="ignore"):
        if case.loss is None:
            step_limit = {"xtol": TIGHTEST, "max_nfev": 10_000} if tight else {}
            found = least_squares(traced.residuals, z, differences, case.bounds, x_scale="jac", **limits, **step_limit)
            counter.rounds += found.nfev + found.njev
        else:
            bounds = np.column_stack(case.bounds)
            found = minimize(loss_and_gradient, z, jac=True, method="L-BFGS-B", bounds=bounds, options=limits)
            counter.rounds += found.nfev
    return case.natural(found.x)


def fit_dfols(counter: Counter, rows: StandIn, start: Array, last_radius: float) -> Array:
    """theta where DFO-LS stops, with each parameter in units of its size. Its first p + 1 points are one round."""
    import dfols

    case, traced = counter.case, _Traced(counter, rows)
    (low, high), z = case.bounds, np.clip(case.searched(start), *case.bounds)
    size = np.minimum(np.where(np.isin(case.free, case.logged) | (z == 0), 1.0, abs(z)), high - low)

    def at(u: Array) -> Array:
        return np.clip(z + size * u, low, high)

    bounds = np.maximum((low - z) / size, -1e20), np.minimum((high - z) / size, 1e20)  # It takes 1e20 for no bound.
    with np.errstate(all="ignore"):
        found = dfols.solve(
            lambda u: traced.residuals(at(u)),
            np.zeros(len(z)),
            bounds=bounds,
            rhobeg=FIRST_RADIUS,
            rhoend=last_radius,
            maxfun=200 * (len(z) + 1),
            user_params={"model.abs_tol": 0.0},  # A mean gradient can be tiny far from its zero.
            do_logging=False,
        )
    counter.rounds += max(found.nf - len(z), 1)
    return case.natural(at(found.x))
