"""What a fit minimises, written out on all rows as a sum of squares. Nothing here uses our solver.

The sum is twice the negative log posterior, so the root of its excess over a minimum is a distance in standard errors.
Huber's, Poisson's and Bernoulli's terms enter by their signed roots, which are the deviance residuals.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from lpigd_dist.bench.calls.case import Case, Counter
from lpigd_dist.calls import Array, Indices, Mask

# Huber's bend in standard deviations, and the standard deviation of normal errors over their median size.
BEND, MEDIAN_TO_SD = 1.345, 1.4826


@dataclass
class ExactDeviance:
    """`scales` holds the noise's size for each set of readings that shares one."""

    case: Case
    counter: Counter = field(init=False)
    scales: Array = field(init=False)

    def __post_init__(self) -> None:
        self.counter, self.scales = Counter(self.case), np.ones(self._scale_index.max() + 1)

    def residuals(self, z: Array) -> Array:
        """One for each reading and then one for each prior; NaN or infinite where the model has no likelihood."""
        roots = self._misfits(z) / self.scales[self._scale_index]
        if self.case.method.loss == "huber":
            beyond = np.sqrt(np.maximum(2 * BEND * abs(roots) - BEND**2, 0))
            roots = np.where(abs(roots) > BEND, np.sign(roots) * beyond, roots)
        which, means, sds = self._priors
        return np.concatenate([roots, (z[which] - means) / sds])

    def __call__(self, z: Array) -> float:
        residuals = self.residuals(z)
        return float(np.nan_to_num(residuals @ residuals, nan=np.inf, posinf=np.inf))

    def estimated_scales(self, z: Array, leverages: Array | None = None) -> Array:
        """s² = SSE / (readings - effective parameters), or from the median for Huber's loss.

        `leverages` has each residual's share of the information. Their sum over readings is the effective parameters.
        """
        loss, index = self.case.method.loss, self._scale_index
        if loss in ("poisson", "bernoulli") or self.case.problem.absolute_sigma:
            return self.scales
        misfits = self._misfits(z)
        if loss == "huber":
            sizes = (abs(misfits[(index == k) & (misfits != 0)]) for k in range(len(self.scales)))
            return MEDIAN_TO_SD * np.array([np.median(each) for each in sizes])
        freedom = np.bincount(index, None if leverages is None else 1 - leverages[: len(index)])
        return np.sqrt(np.bincount(index, misfits**2) / freedom)

    def _misfits(self, z: Array) -> Array:
        case, y = self.case, self._readings
        mean = case.transformed(self.counter(case.lines, case.natural(z)))[self._measured]
        if case.method.loss == "poisson":
            excess = (mean - y) / np.maximum(y, 1)
            half = np.where(y > 0, y * (excess - np.where(excess > -0.5, np.log1p(excess), np.log(mean / y))), mean)
            return np.sign(mean - y) * np.sqrt(2 * half)
        if case.method.loss == "bernoulli":
            return (1 - 2 * y) * np.sqrt(-2 * np.where(y > 0, np.log(mean), np.log1p(-mean)))
        return (mean - y) / self._sigma

    @cached_property
    def _measured(self) -> Mask:
        assert self.case.problem.y is not None
        return np.isfinite(self.case.problem.y)

    @cached_property
    def _readings(self) -> Array:
        assert self.case.problem.y is not None
        return self.case.transformed(self.case.problem.y)[self._measured]

    @cached_property
    def _sigma(self) -> Array:
        sigma = self.case.problem.sigma
        return np.broadcast_to(1.0 if sigma is None else sigma, self._measured.shape)[self._measured]

    @cached_property
    def _scale_index(self) -> Indices:
        """Each output has its own scale, unless `sigma` says how they compare."""
        return np.nonzero(self._measured)[1] * (self.case.problem.sigma is None)

    @cached_property
    def _priors(self) -> tuple[Indices, Array, Array]:
        free = [self.case.problem.parameters[j] for j in self.case.free]
        given = [(j, each.log, each.prior) for j, each in enumerate(free) if each.prior]
        means = [np.log(prior.mean) if log else prior.mean for _, log, prior in given]
        which = np.array([j for j, _, _ in given], dtype=np.intp)
        return which, np.array(means), np.array([prior.sd for _, _, prior in given])
