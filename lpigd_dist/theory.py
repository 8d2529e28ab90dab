"""The paper's constants and oracle bounds, beside the textbook bounds of its baselines.

m is doubly exponential in d, so sizes are base-10 logarithms, named `log_...`. Numbers in brackets are the paper's
equations. Two things are rebuilt and not quoted: Lambda(d, l), from Claims 3 and 5, and the baselines' constants,
from the textbooks that the paper cites.
"""

import functools
import itertools
import math
from dataclasses import dataclass, fields
from math import log10

import numpy as np

from lpigd_dist.calls import Array
from lpigd_dist.errors import JobError

PROVEN_DIMENSION = 19  # the theorems assume l >= d >= 19
EXACT_TERMS = 1500  # the largest moment matrix whose eigenvalue takes about a second
EXACT_ORDER = 80  # of d and l: above it, that eigenvalue can leave the range of a float
LARGEST_LOG_TERMS = 250  # with more than 10^250 basis terms even the logarithm of m overflows
LARGEST_INPUT = 1e50  # keeps the products of a few inputs within a float
LARGEST_ORDER = 100_000  # of d and eta: Claim 4 is a sum with one term for each degree


@dataclass(frozen=True)
class Setting:
    """A problem, in the symbols of the paper's section 2.2."""

    d: int
    eta: float
    L1: float
    L2: float
    mu: float
    p: int
    epsilon: float
    n: float
    gap: float  # F(theta_0) - F*
    b: float = 1.0  # the kernel's bounds; 1 for the box
    c: float = 1.0
    batch: int = 32
    variance: float | None = None  # of one row's gradient, summed over the parameters; p if left out

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            largest = LARGEST_ORDER if field.name in ("d", "eta") else LARGEST_INPUT
            if value is not None and not 1 / LARGEST_INPUT <= value <= largest:
                raise JobError(f"{field.name} is {value}; it must be from {1 / LARGEST_INPUT:g} to {largest:g}.")
        if self.mu >= self.L1:
            raise JobError(f"mu is {self.mu} and L1 is {self.L1}; the bounds need mu < L1.")
        if self.b > self.c:
            raise JobError(f"b is {self.b} and c is {self.c}; they are the kernel's lower and upper bound.")
        if log10(basis_terms(self.d, self.degree)) > LARGEST_LOG_TERMS:
            raise JobError(f"With d = {self.d} and eta = {self.eta} even the logarithm of m overflows. Lower either.")

    @property
    def degree(self) -> int:
        return math.ceil(self.eta) - 1

    @property
    def sigma(self) -> float:
        return self.L1 / self.mu

    @property
    def rate(self) -> float:
        """ln(sigma / (sigma - 1)): what one exact gradient step takes off ln(F - F*)."""
        return -math.log1p(-self.mu / self.L1)


@dataclass(frozen=True)
class Sizes:
    """Algorithm 1's grid and cost for one value of the smallest eigenvalue."""

    log_eigenvalue: float
    log_m: float  # (26)
    log_h: float | None  # (27), which is zero for l = 0
    log_calls: float  # T m^d
    log_bound: float | None  # Theorem 2; None where epsilon is so large that it is negative


@dataclass(frozen=True)
class Theory:
    degree: int  # l
    terms: int  # D
    iterations: int  # T (32)
    log_delta: float  # (33)
    rebuilt: Sizes  # with Lambda(d, l)
    exact: Sizes | None  # with the moment matrix's own smallest eigenvalue, where that matrix is small
    log_baselines: dict[str, float]  # calls, by optimiser
    outside: tuple[str, ...]  # each assumption of the theorems that the setting breaks


def evaluate(setting: Setting) -> Theory:
    d, l, T = setting.d, setting.degree, iterations(setting)
    log_delta = -T * setting.rate / 2 / math.log(10)
    small = basis_terms(d, l) <= EXACT_TERMS and max(d, l) <= EXACT_ORDER
    return Theory(
        degree=l,
        terms=basis_terms(d, l),
        iterations=T,
        log_delta=log_delta,
        rebuilt=sizes(setting, log_delta, log_eigenvalue_bound(d, l)),
        exact=sizes(setting, log_delta, log10(smallest_eigenvalue(d, l))) if small else None,
        log_baselines=log_baselines(setting),
        outside=broken_assumptions(setting),
    )


def iterations(s: Setting) -> int:
    """T (32)."""
    return max(1, math.ceil(math.log((s.gap + s.p / (2 * s.mu)) / s.epsilon) / s.rate))


def sizes(s: Setting, log_delta: float, log_eigenvalue: float) -> Sizes:
    log_3e_d = s.d * log10(3 * math.e)
    log_m_at_1 = log10(110 * (2 * s.L2 + 1) * s.c / s.b * s.d) + log_3e_d - 2 * log_eigenvalue  # m for delta = 1
    log_m = log_m_at_1 - log_delta / s.eta
    log_h = log10(4 * s.degree) + log_3e_d - log_m - log_eigenvalue if s.degree else None
    log_C = log10((s.sigma + 2 * (s.L1 - s.mu)) / ((s.L1 - s.mu) * s.rate)) + s.d * (log10(2) + log_m_at_1)  # (34)
    ratio = (s.p + 2 * s.mu * s.gap) / s.epsilon
    last_factor = math.log(ratio / (2 * s.mu))
    log_bound = log_C + s.d / (2 * s.eta) * log10(ratio) + log10(last_factor) if last_factor > 0 else None
    return Sizes(log_eigenvalue, log_m, log_h, log10(iterations(s)) + s.d * log_m, log_bound)


def log_baselines(s: Setting) -> dict[str, float]:
    """Calls that guarantee F - F* <= epsilon; in expectation for all but GD."""
    reduction = math.log(s.gap / s.epsilon)
    variance = s.p if s.variance is None else s.variance

    def sgd_steps(batch: int) -> int:
        # Bottou, Curtis and Nocedal's Theorem 4.7 with steps 2 / (mu (t + 2 sigma - 1)), the first being 1 / L1.
        nu = max(2 * s.L1 * variance / (batch * s.mu**2), 2 * s.sigma * s.gap)
        return max(1, math.ceil(nu / s.epsilon - 2 * s.sigma))

    # Johnson and Zhang's Theorem 1: with step 1 / (10 L1), an epoch of 50 sigma steps halves the gap.
    svrg_epoch = s.n + 2 * math.ceil(50 * s.sigma)
    return {
        "gd": log10(s.n * max(1, math.ceil(reduction / s.rate))),
        "sgd": log10(sgd_steps(1)),
        "minibatch": log10(s.batch * sgd_steps(s.batch)),
        "svrg": log10(svrg_epoch * max(1, math.ceil(reduction / math.log(2)))),
    }


def broken_assumptions(s: Setting) -> tuple[str, ...]:
    largest_epsilon = (s.L1 - s.mu) * s.p / (2 * s.L1 * s.mu)
    assumptions = [
        (s.d >= PROVEN_DIMENSION, f"d = {s.d} is below {PROVEN_DIMENSION}"),
        (s.degree >= s.d, f"l = ceil(eta) - 1 = {s.degree} is below d = {s.d}"),
        (s.epsilon <= largest_epsilon, f"epsilon is above (L1 - mu) p / (2 L1 mu) = {largest_epsilon:.3g}"),
    ]
    return tuple(text for holds, text in assumptions if not holds)


def inexact_descent_bound(gap: float, gradient_errors: Array, L1: float, mu: float) -> Array:
    """(T + 1,): Lemma 4's bound on F - F* after 0 to T steps, from the norms (T,) of the gradients' errors."""
    bounds = [gap]
    for error in gradient_errors:
        bounds.append((1 - mu / L1) * bounds[-1] + error**2 / (2 * L1))
    return np.array(bounds)


def basis_terms(d: int, l: int) -> int:
    """D: the length of U(u)."""
    return math.comb(l + d, d)


def multi_indices(d: int, l: int) -> np.ndarray:
    """(D, d): every s with |s| <= l, in lexicographic order."""
    # Stars and bars: s is the gaps between d bars among l + d places.
    return np.diff(list(itertools.combinations(range(l + d), d)), prepend=-1) - 1


def moment_matrix(d: int, l: int) -> Array:
    """(D, D): Claim 2's integral of U(u) U(u)^T over [-1, 1]^d."""
    k = np.arange(l + 1)
    powers, factorials = np.add.outer(k, k), np.array([float(math.factorial(i)) for i in k])
    return _over_axes((powers % 2 == 0) * 2 / (powers + 1) / np.outer(factorials, factorials), d)


def smallest_eigenvalue(d: int, l: int) -> float:
    """Of the moment matrix R R^T (48), as 1 / |R^-1|^2: a largest singular value survives rounding."""
    inverse = np.zeros((l + 1, l + 1))  # row k: the orthonormal Legendre polynomial (39), in terms of u^s / s!
    for k in range(l + 1):
        for j in range(k // 2 + 1):
            coefficient = (-1) ** j * math.comb(k, j) * math.comb(2 * k - 2 * j, k) * math.factorial(k - 2 * j)
            inverse[k, k - 2 * j] = coefficient * math.sqrt(k + 0.5) / 2**k
    return float(np.linalg.norm(_over_axes(inverse, d), 2) ** -2)


def _over_axes(one_axis: Array, d: int) -> Array:
    """(D, D): prod_j one_axis[r_j, s_j]."""
    return functools.reduce(np.multiply, (one_axis[np.ix_(s, s)] for s in multi_indices(d, len(one_axis) - 1).T))


def log_determinant(d: int, l: int) -> float:
    """Claim 4. Its product splits by axis, and comb(l - k + d - 1, d - 1) of the indices s have s_j = k."""

    def log_factor(k: int) -> float:
        return log10(2 / (2 * k + 1)) + 2 * (
            k * log10(2) + (math.lgamma(k + 1) - math.lgamma(2 * k + 1)) / math.log(10)
        )

    return d * sum(math.comb(l - k + d - 1, d - 1) * log_factor(k) for k in range(l + 1))


def log_eigenvalue_bound(d: int, l: int) -> float:
    """Lambda(d, l), rebuilt: an eigenvalue is at least det ((D - 1) / trace)^(D - 1), with Claims 3 and 5 for those.

    Claim 5 needs l >= d. Below that, Claim 4's exact determinant takes its place.
    """
    D = basis_terms(d, l)
    claim_5 = d * D * log10(math.pi * d / (4 * math.e)) - 3 * l * D * log10(l + d)
    log_det = claim_5 if l >= d else log_determinant(d, l)
    return log_det + (D - 1) * (log10(max(D - 1, 1)) - d * log10(2 * math.e))
