"""The true error of an answer: its distance from the all-rows optimum, in standard errors.

For a simulator that is sqrt((SSE - SSE*) / s²), with s² = SSE* / (nq - p). For a gradient oracle it is the
Mahalanobis distance under the sandwich covariance H⁻¹ C H⁻¹ / n. Nothing here uses our solver.
"""

import hashlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from scipy.optimize import lsq_linear, minimize

from lpigd_dist.bench.calls.baseline import all_rows, fit_scipy
from lpigd_dist.bench.calls.case import Case, Counter
from lpigd_dist.calls import Array

# Relative difference step before any standard error is known; long enough for a solver's noise.
FIRST_STEP = 1e-4
# A noisy oracle's SSE jitters. Within this many jitters of its minimum, the quadratic model is the better measure.
JITTERS = 100
# In standard errors: far enough to stir the noise, near enough that the SSE's own curvature is known.
NUDGE = 1e-3
# The median size of a second difference of unit noise.
MEDIAN_BEND = 1.65
# In standard errors: the first simplex at a kink.
SIMPLEX = 0.03
# Raised when the search changes, so that no optimum of an earlier one is taken from a cache.
REVISION = 2
# Difference step, in standard errors, for each unit of jitter: it keeps the Jacobian's noise near 3e-4.
STEP_PER_JITTER = 2000
# In standard errors: a hundredth of the tightest tolerance that is judged.
SETTLED = 1e-4
# Gauss-Newton steps after SciPy has stopped, and passes that estimate each output's noise.
POLISHES, NOISE_PASSES = 12, 6


@dataclass(frozen=True)
class Optimum:
    """The all-rows optimum. Near it the squared error of z + δ is δᵀ curvature δ + 2 slope·δ."""

    z: Array
    curvature: Array
    slope: Array
    spread: Array  # (q,), the residuals' spread in units of sigma; empty for a gradient oracle
    sse: float = 0.0  # in units of s²
    jitter: float = np.inf  # of that SSE; infinite where there is none to measure

    def error(self, case: Case, theta: Array) -> float:
        z = case.searched(theta)
        if case.is_simulator:
            residuals = all_rows(case, self.spread).residuals(Counter(case), z)
            excess = np.nan_to_num(residuals @ residuals - self.sse, nan=np.inf)
            if abs(excess) > JITTERS * self.jitter:
                return float(np.sqrt(abs(excess)))
        shift = z - self.z
        return float(np.sqrt(abs(shift @ self.curvature @ shift + 2 * self.slope @ shift)))


def find_optimum(case: Case, cache: Path | None = None) -> Optimum:
    """`cache` is a folder that keeps optima between runs, by a hash of the data and of the oracle's answers."""
    search = _simulator_optimum if case.is_simulator else _gradient_optimum
    if cache is None:
        return search(case)
    problem = case.problem
    parts = case.lines, problem.y, problem.sigma, case.bounds, case.free, Counter(case)(case.lines[:100], case.start)
    digest = hashlib.sha256(b"".join(np.asarray(part, dtype=float).tobytes() for part in parts))
    digest.update(repr((problem.transform, REVISION)).encode())
    file = cache / f"{digest.hexdigest()}.npz"
    if not file.exists():
        cache.mkdir(parents=True, exist_ok=True)
        np.savez(file, **asdict(search(case)))
    with np.load(file) as stored:
        return Optimum(**{name: stored[name][()] for name in stored})


def central_differences(function: Callable[[Array], Array], z: Array, steps: Array, case: Case) -> Array:
    """The Jacobian of a vector function, never evaluated outside the case's bounds."""
    columns = []
    for j, step in enumerate(np.diag(steps)):
        above, below = np.clip(z + step, *case.bounds), np.clip(z - step, *case.bounds)
        columns.append((function(above) - function(below)) / (above[j] - below[j]))
    return np.column_stack(columns)


def first_steps(z: Array) -> Array:
    return FIRST_STEP * np.maximum(abs(z), 1e-2)


def _search_start(case: Case) -> Array:
    return case.start if case.near_optimum is None else case.near_optimum


def _gradient_optimum(case: Case) -> Optimum:
    rows, counter = all_rows(case), Counter(case)
    z = case.searched(fit_scipy(counter, rows, _search_start(case), tight=True))
    hessian = central_differences(lambda at: rows.weights @ rows.gradients(counter, at), z, first_steps(z), case)
    scatter = np.atleast_2d(np.cov(rows.gradients(counter, z).T))
    curvature = len(rows.nodes) * hessian.T @ np.linalg.pinv(scatter) @ hessian
    return Optimum(z, curvature, np.zeros(len(z)), np.empty(0))


def _simulator_optimum(case: Case) -> Optimum:
    counter, theta, spread = Counter(case), _search_start(case), np.ones(case.width)
    own_noises = case.problem.sigma is None and case.width > 1
    for _ in range(NOISE_PASSES if own_noises else 1):
        rows = all_rows(case, spread)
        theta = fit_scipy(counter, rows, theta, "3-point")
        squares = rows.residuals(counter, case.searched(theta)).reshape(-1, case.width) ** 2
        measured = (rows.weights > 0).sum(axis=0)
        variances = squares.sum(axis=0) / measured if own_noises else squares.sum() / measured.sum()
        spread = spread * np.sqrt(variances / (1 - len(case.free) / measured.sum()))
    return _polish(case, case.searched(theta), spread)


def _polish(case: Case, z: Array, spread: Array) -> Optimum:
    """Gauss-Newton steps with differences long enough for the oracle's noise, which stops SciPy early."""
    residuals = partial(all_rows(case, spread).residuals, Counter(case))

    def sse(at: Array) -> float:
        return float(np.sum(residuals(np.clip(at, *case.bounds)) ** 2))

    jacobian = central_differences(residuals, z, first_steps(z), case)
    norms = np.linalg.norm(jacobian, axis=0)
    scale = np.divide(1, norms, out=np.ones_like(z), where=norms > 0)
    stderr = scale * np.sqrt(np.diag(np.linalg.pinv((jacobian * scale).T @ (jacobian * scale))))
    low, high = case.bounds
    inside = np.minimum(z - low, high - z) > 100 * NUDGE * scale

    def bend(aside: Array, nudge: Array) -> float:
        at = z + 20 * aside  # a minimum can lie on a kink, which is no noise
        return abs(sse(at + nudge) + sse(at - nudge) - 2 * sse(at) - 2 * np.sum((jacobian @ nudge) ** 2))

    nudges = NUDGE * scale * inside * np.random.default_rng(0).normal(size=(5, 2, len(z)))
    jitter = float(np.median([bend(*pair) for pair in nudges])) / MEDIAN_BEND
    steps = np.where(norms > 0, np.clip(STEP_PER_JITTER * jitter, 1e-3, 1) * stderr, 1.0)
    for _ in range(POLISHES):
        here, jacobian = residuals(z), central_differences(residuals, z, steps, case)
        found = Optimum(z, jacobian.T @ jacobian, jacobian.T @ here, spread, float(here @ here), jitter)
        move = scale * lsq_linear(jacobian * scale, -here, ((low - z) / scale, (high - z) / scale), "bvls").x
        blocked = np.linalg.norm(jacobian @ move) > 10 * SETTLED
        while np.linalg.norm(jacobian @ move) > SETTLED and sse(z + move) > found.sse + 5 * jitter:
            move /= 4
        if np.linalg.norm(jacobian @ move) <= max(SETTLED, 3 * jitter):
            break
        z = np.clip(z + move, low, high)
    return _along_kinks(sse, found, case) if blocked and JITTERS * jitter < (10 * SETTLED) ** 2 else found


def _along_kinks(sse: Callable[[Array], float], found: Optimum, case: Case) -> Optimum:
    """Steps that need a Jacobian stop at a kink, short of the minimum on it. Nelder and Mead's simplex goes on."""
    lengths = np.sqrt(np.diag(found.curvature)) + 1e-300
    values, vectors = np.linalg.eigh(found.curvature / np.outer(lengths, lengths))
    seen = values > 1e-12
    whiten = vectors[:, seen] / np.sqrt(values[seen]) / lengths[:, None]
    simplex = SIMPLEX * np.eye(seen.sum() + 1, seen.sum())
    options = {"initial_simplex": simplex, "xatol": SETTLED, "fatol": SETTLED**2}
    best = minimize(lambda u: sse(found.z + whiten @ u), simplex[-1], method="Nelder-Mead", options=options)
    return replace(found, z=np.clip(found.z + whiten @ best.x, *case.bounds), slope=0 * found.slope, sse=best.fun)
