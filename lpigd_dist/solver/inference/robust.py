"""Variances that allow for unequal errors, and for errors that go together in a group or in neighbouring rows.

There is one estimator: the sandwich over clusters, with Bell and McCaffrey's corrections for few of them. A cluster is
a `group`, or else a run of neighbouring rows that is long against their correlation. For a cluster g, let u be its
influence on a parameter, w the variance that independent errors would give u, and ℓ the share of w that fitting takes
away (its leverage). Then

    variance = Σ u² / (1 - ℓ),        degrees of freedom = (Σ w)² / Σ (w² / (1 - ℓ)).
"""

import numpy as np
import scipy

from lpigd_dist.calls import Array, Indices
from lpigd_dist.solver.tuning import TUNING

MOST_BLOCKS = 2**13  # A longer file is summed in this many blocks of neighbouring rows.
MOST_NUMBERS = 2**23  # The clusters' information matrices are kept only if they are no more numbers.
LEAST_CLUSTERS = 4


class Influences:
    """It collects the rows' whitened gradients, shard by shard. `targets` (r, k) turns them into parameters."""

    def __init__(self, rows: int, group: Indices | None, targets: Array, span: range | None = None) -> None:
        """With a `span` it takes only those rows, to be absorbed by one that has all."""
        self._group, self._rows, self._targets, rank = group, rows, targets, len(targets)
        self._count = count = (
            min(rows, MOST_BLOCKS, max(MOST_NUMBERS // max(rank, 1) ** 2, 256)) if group is None else group.max() + 1
        )
        self._first, last = (span[0] * count // rows, span[-1] * count // rows) if span else (0, count - 1)
        self._u, self._w = np.zeros((2, last + 1 - self._first, targets.shape[1]))
        self._information = np.zeros((len(self._u), rank, rank)) if count * rank**2 <= MOST_NUMBERS else None

    def absorb(self, part: "Influences") -> None:
        blocks = slice(part._first, part._first + len(part._u))
        self._u[blocks] += part._u
        self._w[blocks] += part._w
        if self._information is not None and part._information is not None:
            self._information[blocks] += part._information

    def add(self, rows: Indices, scores: Array, design: Array | None) -> None:
        """`scores` is (k, r). `design` is the (k, q, r) root of each row's information, if that is known."""
        blocks = rows * self._count // self._rows - self._first if self._group is None else self._group[rows]
        summing = scipy.sparse.csc_array(
            (np.ones(len(rows)), blocks, np.arange(len(rows) + 1)), (len(self._u), len(rows))
        )
        self._u += summing @ (scores @ self._targets)
        if design is None:
            self._w += np.outer(summing.sum(axis=1), np.sum(self._targets**2, axis=0)) / self._rows
            self._information = None
            return
        self._w += summing @ np.sum((design @ self._targets) ** 2, axis=1)
        for index in range(len(self._targets)) if self._information is not None else ():
            self._information[:, index] += summing @ np.einsum("kq,kqr->kr", design[:, :, index], design)  # type: ignore[index]

    def variances(self, dispersion: float, ordered: bool) -> tuple[Array, Array]:
        """(k,) variances and their degrees of freedom. Without `ordered`, neighbours are no more alike than others."""
        (u, lengths), total = self._series(ordered), np.sum(self._targets**2, axis=0)
        variance, freedom = np.zeros((2, u.shape[1]))
        for length in np.unique(lengths):
            starts, chosen = _run_starts(len(u), length), lengths == length
            sums, w = (np.add.reduceat(each[:, chosen], starts) for each in (u, self._w))
            leverage = np.maximum(w / (total[chosen] + 1e-300), min(len(self._targets) / self._rows, 0.5))
            if self._information is not None:
                taken = np.sum((np.add.reduceat(self._information, starts) @ self._targets[:, chosen]) ** 2, axis=1)
                leverage = taken / (w + 1e-300)
            left = np.maximum(1 - leverage, TUNING.least_effect)
            # A cluster that is fitted exactly shows nothing of its errors, so the plain variance stands for it.
            terms = np.where(left > TUNING.least_effect, sums**2 / left, w * dispersion)
            variance[chosen] = terms.sum(axis=0)
            expected, found = _effective_count(w, left), 3 * _effective_count(terms, 1.0)
            freedom[chosen] = np.maximum(np.minimum(expected, found), 1.0)
        return variance, freedom

    def clusters(self, ordered: bool) -> Array:
        """(clusters, k): the influences of runs that are long enough for every target."""
        u, lengths = self._series(ordered)
        return np.add.reduceat(u, _run_starts(len(u), lengths.max()))

    def _series(self, ordered: bool) -> tuple[Array, Indices]:
        u = self._u - self._u.mean(axis=0) * (self._information is None)
        return u, run_lengths(u) if ordered and self._group is None else np.ones(u.shape[1], np.intp)


def robust_covariance(clusters: Array, prior: Array, whiten: Array, variance: Array) -> Array:
    """(p, r): a root of the whole sandwich, from the whitened (clusters, r) influences and (p, r) root of the priors.

    Few clusters cannot tell its shape, so it is shrunk toward that of the plain covariance. Its size is set by the
    parameters' own (p,) `variance`, which has the corrections for few clusters.
    """
    rank, known = clusters.shape[1], prior.T @ prior
    found, usual = clusters.T @ clusters, np.eye(rank) - known
    shrinkage = rank / (rank + len(clusters))
    data = (1 - shrinkage) * found + shrinkage * usual * np.trace(found) / max(np.trace(usual), 1e-9)
    own = np.sum(whiten @ found * whiten, axis=1)
    both = (own > 0) & (variance > 0)
    size = np.exp(np.mean(np.log(variance[both] / own[both]))) if both.any() else 1.0
    values, vectors = np.linalg.eigh(size * data + known)
    return whiten @ (vectors * np.sqrt(np.maximum(values, 0.0)))


def _run_starts(blocks: int, length: int) -> Indices:
    return np.arange(blocks // length) * blocks // (blocks // length)


def run_lengths(series: Array) -> Indices:
    """For each column, a number of neighbours that is long against their correlation, as a power of two.

    This is Andrews's rule for an autoregression. Applied to ever longer sums, it shows slow drifts under noise.
    """
    lengths, span = np.ones(series.shape[1]), 1
    while (
        len(sums := series[: len(series) // span * span].reshape(-1, span, series.shape[1]).sum(axis=1))
        >= 3 * LEAST_CLUSTERS
    ):
        sums = sums / (np.linalg.norm(sums, axis=0) + 1e-300)
        products = sums[1:] * sums[:-1]
        doubt = np.minimum(np.linalg.norm(products, axis=0), 1.5 / np.sqrt(len(sums))) * (
            1 if span == 1 else TUNING.surprising
        )
        correlation = np.clip(products.sum(axis=0) - doubt, 0.0, 0.99)
        rule = (1.5 * len(sums) * (2 * correlation / (1 - correlation**2)) ** 2) ** (1 / 3)
        lengths, span = np.maximum(lengths, TUNING.run_margin * span * rule), 2 * span
    return np.minimum(2 ** np.rint(np.log2(lengths)), max(len(series) // LEAST_CLUSTERS, 1)).astype(np.intp)


def _effective_count(parts: Array, left: Array | float) -> Array:
    """Satterthwaite's count, for parts whose squares are each enlarged by 1 / `left`."""
    parts = parts / (parts.max(axis=0) + 1e-300)
    return parts.sum(axis=0) ** 2 / (np.sum(parts**2 / left, axis=0) + 1e-300)
