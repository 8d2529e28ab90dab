"""Local polynomial regression with more terms than nodes, under a prior that is learnt from the nodes' values.

The coefficient of the term with degrees s is taken as Gaussian, with a standard deviation proportional to

    λ_s = exp(-a·s - b·[s > 0] - γ log|s| - δ (axes in s - 1)).

a and b say how much each axis matters, γ lets a kink's slow decay be seen, and δ says how much the axes interact.
The terms left out and the oracle's noise act as white noise τ. The decay (a, b, γ, δ, τ) maximises the likelihood of
the values, by Fisher scoring. With E = [Φ diag λ, τ I] on the nodes and Eᵀ = QR, the posterior is

    coefficients = diag(λ) Q R⁻ᵀ values,        their error = diag(λ) (I - QQᵀ) ξ,

for white ξ of the same size as the innovations R⁻ᵀ values. No product EEᵀ is formed, so 13 digits survive.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg.lapack import dgeqrf, dorgqr, dtrtrs

from lpigd_dist.calls import Array, Indices
from lpigd_dist.solver.surrogate.basis import Basis, Frame
from lpigd_dist.solver.tuning import TUNING

FREE_CONSTANT = 30.0  # The constant's λ is large enough to leave it free, and small enough to cost no digits.
ROUNDING = 1e-14  # This is the least τ.
BLOCK = 64  # LAPACK gets this much workspace for each column.


@dataclass(frozen=True)
class Regression:
    basis: Basis
    decay: Array  # a, b, γ, δ and log(τ / least λ)
    scales: Array  # (terms,): λ
    white: float  # τ
    reflectors: tuple[Array, Array]  # Q as LAPACK holds it; most regressions are thrown away before it is needed
    r: Array  # (nodes, nodes), in its upper triangle
    misfit: float  # minus the log of likelihood times prior

    @cached_property
    def q(self) -> Array:
        """(terms + nodes, nodes)"""
        return dorgqr(*self.reflectors, lwork=BLOCK * len(self.r))[0]

    def innovations(self, values: Array) -> Array:
        """(nodes, columns) values to as many uncorrelated numbers."""
        return dtrtrs(self.r, values - values.mean(axis=0), trans=1)[0]

    def coefficients(self, values: Array) -> Array:
        """(nodes, columns) values to (terms, columns)."""
        coefficients = self.scales[:, None] * (self.q[: len(self.scales)] @ self.innovations(values))
        coefficients[0] += values.mean(axis=0)
        return coefficients

    def worst_node(self, values: Array) -> int:
        """The one that the others predict worst, in its own standard deviations."""
        inverse = dtrtrs(self.r, np.eye(len(self.r)))[0]
        return int(np.argmax(np.sum((inverse @ self.innovations(values)) ** 2, axis=1) / np.sum(inverse**2, axis=1)))

    def weights(self, moments: Array) -> Array:
        """The transpose of `coefficients`: sums of the terms over rows (terms,) to one weight a node."""
        weights = dtrtrs(self.r, self.q[: len(self.scales)].T @ (self.scales * moments))[0]
        return weights + (moments[0] - weights.sum()) / len(weights)

    @cached_property
    def error_root(self) -> Array:
        """(terms, terms + nodes): carries white noise to the coefficients' error."""
        terms = len(self.scales)
        return self.scales[:, None] * (np.eye(terms, len(self.q)) - self.q[:terms] @ self.q.T)


def usual_decay(frame: Frame) -> Array:
    return np.r_[TUNING.usual_decay + frame.thinness, np.zeros(len(frame.shift) + 2), TUNING.usual_decay]


def regress(frame: Frame, x: Array, values: Array, noise: float, decay: Array, steps: int) -> Regression:
    """Learn the decay from (nodes, columns) values, in at most `steps` steps from `decay`.

    The columns share it, so the largest have the most say. `noise` is the norm of the noise in one node's values.
    """
    evidence = _Evidence(frame, frame(x), values, noise)
    # With many nodes a step costs so much that it has to gain more.
    best, settled = evidence.regression(decay), TUNING.settled_gain * max(5 * len(x) / TUNING.most_cell_nodes, 1.0) ** 2
    for _ in range(steps if evidence.spread > 1e-140 else 0):
        move, promised = evidence.scoring_step(best)
        if promised < settled:
            break
        trial = evidence.regression(best.decay + move)
        if trial.misfit > best.misfit:
            trial = evidence.regression(best.decay + move / 3)
        gain = best.misfit - trial.misfit
        if gain > 0:
            best = trial
        if gain < settled:
            break
    return best


def prior_regression(frame: Frame, x: Array, planned: int) -> Regression:
    """The regression before any value is known, with the terms that `planned` nodes would have."""
    evidence = _Evidence(frame, frame(x), np.zeros((len(x), 1)), 0.0)
    evidence.terms = _terms_for(planned)
    return evidence.regression(usual_decay(frame))


def upper_root(lines: Array) -> Array:
    """R of linesᵀlines = RᵀR."""
    return np.asarray(np.linalg.qr(lines, mode="r"))


def narrowed(values: Array) -> Array:
    """No more columns than lines, with the same products between lines."""
    return upper_root(values.T).T if values.shape[1] > len(values) else values


def _terms_for(nodes: int) -> int:
    return int(TUNING.terms_per_node * nodes) + TUNING.spare_terms


class _Evidence:
    """One set of values, and how well each decay explains them."""

    def __init__(self, frame: Frame, u: Array, values: Array, noise: float) -> None:
        self.frame, self.u = frame, u
        self.values = narrowed(values - values.mean(axis=0))
        self.spread = float(np.linalg.norm(self.values) / np.sqrt(len(values)))
        self.noise = min(noise / (2 * self.spread), 1.0) if self.spread > 0 else 0.0
        self.freedom = max(len(values) - 1, 1)
        self.terms = _terms_for(len(values))
        e = u.shape[1]
        spreads = [*[TUNING.usual_decay] * e, *[TUNING.axis_spread] * e, 1.0, 1.0, TUNING.axis_spread]
        prior = np.diag(np.square(spreads))
        prior[:e, :e] += 1.0  # The axes tend to decay alike.
        self.precision, self.usual = np.linalg.inv(prior), usual_decay(frame)
        self.least = np.r_[np.full(e, TUNING.slowest_decay), np.full(e, -np.inf), -2.0, -1.0, TUNING.usual_decay]

    def regression(self, decay: Array) -> Regression:
        decay = np.maximum(decay, self.least)
        basis = Basis(self.frame, _likeliest_powers(decay, self.frame.top_degree, self.terms))
        cost = _features(basis.powers[1:]) @ decay[:-1]
        scales = np.append(FREE_CONSTANT, np.exp(cost.min() - cost))
        tail = scales[-1] * np.exp(decay[-1]) if len(basis) >= self.terms else 0.0
        white = max(float(np.hypot(tail, self.noise)), ROUNDING)
        scaled = np.vstack([scales[:, None] * basis.on_cube(self.u), white * np.eye(len(self.u))])
        factored, tau, *_ = dgeqrf(scaled, lwork=BLOCK * len(self.u))
        r = np.asfortranarray(factored[: len(self.u)])
        size = np.sum(dtrtrs(r, self.values, trans=1)[0] ** 2) / self.freedom
        misfit = self.freedom / 2 * np.log(2 * np.pi * np.e * size + 1e-300) + np.log(np.abs(np.diag(r))).sum()
        misfit += (decay - self.usual) @ self.precision @ (decay - self.usual) / 2 - np.log(FREE_CONSTANT)
        return Regression(basis, decay, scales, white, (factored, tau), r, float(misfit))

    def scoring_step(self, at: Regression) -> tuple[Array, float]:
        """A move of the decay, and the gain that it promises."""
        terms = len(at.basis)
        falls = np.zeros((len(at.q), len(at.decay)))  # how fast each log λ, and log τ, falls with the decay
        features = _features(at.basis.powers[1:])
        falls[1:terms, :-1] = features - features[0]
        if terms >= self.terms and at.white > ROUNDING:
            falls[terms:] = np.append(falls[terms - 1, :-1], -1.0) * (1 - (self.noise / at.white) ** 2)
        seen = at.q.astype(np.float32)  # the Fisher matrix only steers, and costs the most
        seen = np.square(seen @ seen.T)
        explained = np.sum((at.q @ at.innovations(self.values)) ** 2, axis=1)
        expected = falls.T @ np.einsum("ij,ij->i", at.q, at.q)
        slope = self.freedom * (falls.T @ explained) / (explained.sum() + 1e-300) - expected
        slope += self.precision @ (at.decay - self.usual)
        fisher = (
            2 * (falls.T @ (seen @ falls.astype(np.float32)) - np.outer(expected, expected) / self.freedom)
            + self.precision
        )
        free = (at.decay > self.least) | (slope < 0)
        move = np.zeros(len(slope))
        move[free] = -np.linalg.solve(fisher[np.ix_(free, free)], slope[free])
        return move / max(np.abs(move).max() / TUNING.largest_decay_move, 1.0), float(abs(slope @ move)) / 2


def _features(powers: Indices) -> Array:
    """(terms, 2e + 2): what a, b, γ and δ multiply."""
    used = powers > 0
    return np.column_stack([powers, used, np.log(powers.sum(axis=1)), used.sum(axis=1) - 1])


def _likeliest_powers(decay: Array, top_degree: Indices, count: int) -> Indices:
    """The constant and the terms of largest λ, in falling order, found by a beam search over the axes."""
    e = len(top_degree)
    shape, interaction = decay[2 * e : 2 * e + 2]
    powers, cost, total = np.zeros((1, e), np.intp), np.zeros(1), np.zeros(1, np.intp)
    for axis in np.flatnonzero(top_degree):
        # A degree cannot be among the likeliest if its own cost exceeds that of enough terms so far.
        degrees = np.arange(min(top_degree[axis], count) + 1)
        if len(cost) == count and shape >= 0:
            spare = cost[-1] + shape * np.log(total[-1]) - cost.min() - decay[e + axis] - interaction
            degrees = degrees[: max(int(spare / decay[axis]), 0) + 2]
        cost = np.add.outer(cost, decay[axis] * degrees + (decay[e + axis] + interaction) * (degrees > 0)).ravel()
        total = np.add.outer(total, degrees).ravel()
        rank = cost + shape * np.log(np.maximum(total, 1))
        rank[0] = -np.inf
        kept = np.argpartition(rank, count)[:count] if len(rank) > count else np.arange(len(rank))
        kept = kept[np.argsort(rank[kept], kind="stable")]
        powers, cost, total = powers[kept // len(degrees)], cost[kept], total[kept]
        powers[:, axis] = kept % len(degrees)
    return powers
