"""From interpolated values at rows to the few sums that a step needs.

Residuals are divided by their estimated scale, so the summed loss is a negative log-likelihood, and the inverse of
its information is the covariance. Every distance in the solver is therefore in standard errors.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lpigd_dist.calls import Array, Indices, Mask
from lpigd_dist.interpolation.regression import upper_root
from lpigd_dist.solver.losses import LOSSES, Huber, Loss, Terms
from lpigd_dist.solver.problem import Method, Problem

MAD_TO_SD = 1.482602218505602  # for Gaussian noise


@dataclass(frozen=True)
class Link:
    """From the simulator's outputs to the numbers that are interpolated: the job's transform, then the loss's link."""

    loss: Loss
    logged: Mask  # (q,)

    def refuses(self, f: Array) -> Mask:
        low, high = self.loss.domain
        return (f < low) | (f > high) | (self.logged & (f <= 0))

    def __call__(self, f: Array) -> tuple[Array, Array]:
        """η and dη/df."""
        positive = np.where(self.logged, f, 1.0)
        eta, slope = self.loss.link(np.where(self.logged, np.log(positive), f))
        return eta, slope / positive

    def outputs(self, eta: Array) -> Array:
        f = self.loss.unlink(eta)
        return np.where(self.logged, np.exp(f * self.logged), f) if self.logged.any() else f


@dataclass(frozen=True)
class Measured:
    """Some rows' outputs, transformed."""

    y: Array  # (k, q); 0 where not measured
    root: Array  # (k, q): 1 / sigma, and 0 where not measured

    def take(self, rows: Indices | slice) -> "Measured":
        return Measured(self.y[rows], self.root[rows])

    def typical(self) -> Array:
        """(2, q): the outputs' standard deviations, and the root mean square of 1 / sigma."""
        columns = [(y[root > 0], root[root > 0]) for y, root in zip(self.y.T, self.root.T, strict=True)]
        return np.array([(y.std(), np.sqrt(np.mean(root**2))) if len(y) else (0, 0) for y, root in columns]).T

    @classmethod
    def of(cls, problem: Problem, link: Link) -> "Measured":
        assert problem.y is not None
        present = ~np.isnan(problem.y)
        y = np.where(present, problem.y, 1.0)
        y[:, link.logged] = np.log(y[:, link.logged])
        return cls(y * present, present / (1.0 if problem.sigma is None else problem.sigma))


@dataclass(frozen=True)
class Tally:
    """Sums over rows, each (q,)."""

    count: Array
    loss: Array
    weight: Array
    curvature: Array
    pull: Array  # of the squared slope, for a unit of sigma × scale
    bent: Array  # rows within Huber's bend
    sizes: tuple[Array, ...] = ()  # Huber's |residuals| in blocks, NaN where not measured

    @classmethod
    def total(cls, parts: Sequence["Tally"]) -> "Tally":
        sums = np.sum([[t.count, t.loss, t.weight, t.curvature, t.pull, t.bent] for t in parts], axis=0)
        return cls(*sums, sizes=tuple(block for part in parts for block in part.sizes))  # type: ignore[misc]


@dataclass(frozen=True)
class Sums:
    """The summed loss's gradient in z, and a root of the matrix that turns it into standard errors.

    rootᵀroot is the information for a simulator. For a gradient oracle it is the sum of the rows' g gᵀ, or None if
    there are too many parameters for that.
    """

    gradient: Array
    root: Array | None
    tally: Tally | None = None  # None for a gradient oracle
    moments: Any = None  # whatever the nodes need to estimate their error

    @property
    def loss(self) -> float:
        return float(self.tally.loss.sum()) if self.tally else np.nan

    @classmethod
    def of(cls, jacobian: Array, slope: Array, weight: Array, tally: Tally) -> "Sums":
        """From a (k, q, p) Jacobian and the (k, q) slopes and weights."""
        flat = jacobian.reshape(-1, jacobian.shape[-1])
        return cls(slope.ravel() @ flat, upper_root(np.sqrt(weight).reshape(-1, 1) * flat), tally)

    @classmethod
    def total(cls, parts: Sequence["Sums"]) -> "Sums":
        tally = Tally.total([part.tally for part in parts if part.tally])
        root = upper_root(np.vstack([part.root for part in parts if part.root is not None]))
        # Huber's weights are safe row by row, but overstate the curvature of the sum.
        flatter = np.sqrt(np.clip(tally.curvature.sum() / tally.weight.sum(), 0.3, 1.0))
        return cls(np.sum([part.gradient for part in parts], axis=0), root * flatter, tally)


@dataclass(frozen=True)
class Reducer:
    link: Link
    scale: Array  # (q,), of the residuals after sigma
    sharing: str  # "none": the scale is known. "all": the outputs share one. "each": each has its own

    @classmethod
    def of(cls, problem: Problem, method: Method) -> "Reducer":
        assert problem.y is not None
        q, loss = problem.y.shape[1], LOSSES[method.loss]
        link = Link(loss, np.array([name == "log" for name in problem.transform or ["none"] * q]))
        if problem.absolute_sigma or not loss.scaled:
            return cls(link, np.ones(q), "none")
        return cls(link, np.ones(q), "each" if problem.sigma is None and q > 1 else "all")

    def rows(self, measured: Measured, eta: Array) -> tuple[Terms, Tally]:
        """The terms of these rows at their (k, q) interpolated values."""
        root = measured.root / self.scale
        terms = self.link.loss.terms(eta, measured.y, root)
        count = np.count_nonzero(root, axis=0)
        loss, weight = terms.loss.sum(axis=0), terms.weight.sum(axis=0)
        if not isinstance(self.link.loss, Huber):
            return terms, Tally(count, loss, weight, weight, 2 * loss, count)
        sizes = np.where(root > 0, np.abs(eta - measured.y) * root, np.nan)
        pull = np.nansum(terms.slope**2 / np.where(root > 0, root**2, np.nan), axis=0)
        bent = np.count_nonzero(terms.curvature, axis=0)
        return terms, Tally(count, loss, weight, terms.curvature.sum(axis=0), pull, bent, (sizes,))

    def spread(self, tally: Tally, parameters: int) -> Array:
        """(q,): the residuals' scale, as this tally shows it."""
        if self.sharing == "none":
            return self.scale
        if tally.sizes:
            sizes = np.concatenate(tally.sizes) * self.scale
            return (
                MAD_TO_SD * np.nanmedian(sizes, axis=0 if self.sharing == "each" else None) * np.ones(len(self.scale))
            )
        squares, total = 2 * tally.loss * self.scale**2, tally.count.sum()
        mean = squares / np.maximum(tally.count, 1) if self.sharing == "each" else squares.sum() / total
        return np.sqrt(mean * total / max(total - parameters, 1)) * np.ones(len(self.scale))

    def dispersion(self, tally: Tally, parameters: int, decrease: float) -> float:
        """What multiplies the inverse information, after a last step that lowers the loss by `decrease`."""
        if not self.link.loss.scaled or (self.sharing == "none" and not tally.sizes):
            return 1.0
        freedom = tally.count.sum() - parameters
        if freedom <= 0:
            return np.nan
        return float(max(tally.pull.sum() - 2 * decrease, 0.0) / freedom * tally.count.sum() / max(tally.bent.sum(), 1))

    def mean_loss(self, tally: Tally) -> float:
        """Twice the loss, without the estimated scale: the mean squared residual, or the mean deviance."""
        return float(2 * tally.loss @ self.scale**2 / max(tally.count.sum(), 1))
