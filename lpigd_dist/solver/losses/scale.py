"""The scale of the residuals, which is the unit of every standard error.

One scale is s² = SSE / (n - h). The leverage h is the effective number of parameters: p, less what priors determine.
Where each output has its own scale, one with few degrees of freedom is shrunk toward the others, for it could
otherwise be fitted exactly and then outweigh them all.
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy

from lpigd_dist.calls import Array, Mask
from lpigd_dist.solver.losses.likelihood import Measured, Tally
from lpigd_dist.solver.losses.link import OutputLink
from lpigd_dist.solver.problem import Problem
from lpigd_dist.solver.tuning import TUNING

MAD_TO_SD = 1.482602218505602  # This holds for Gaussian noise.
SAMPLE_NUMBERS = 2**20  # The outputs' typical sizes come from no more measurements.


@dataclass(frozen=True)
class OutputSizes:
    """The typical sizes of each output, which no outlier can set. Each is (q,)."""

    centre: Array
    root: Array  # This is a typical 1 / sigma.
    level: Array  # This is a typical value, in units of sigma.
    signal: Array  # This is a typical variation, in units of sigma.

    @classmethod
    def of(cls, measured: Measured, link: OutputLink) -> "OutputSizes":
        count = np.count_nonzero(measured.root, axis=0)
        sample = measured.take(
            slice(None, None, max(int(count.min()) // max(SAMPLE_NUMBERS // len(count), 500), 1))
        ).linked(link)
        root = np.where(sample.root > 0, sample.root, np.nan)
        eta = np.where(sample.root > 0, sample.y, np.nan)
        sizes = cls(_median(eta, 0.0), _median(root, 1.0), np.zeros(0), np.zeros(0))
        level, signal = (
            _median(np.where(each > 0, each, np.nan), np.nan)
            for each in (np.abs(eta) * root, sizes.variation(eta) * root)
        )
        return replace(
            sizes,
            level=np.nan_to_num(level, nan=1.0),
            signal=np.nan_to_num(np.where(signal > 0, signal, level), nan=1.0),
        )

    def variation(self, eta: Array) -> Array:
        """The distance from the centre, or from zero if that is less, as it is for small values with small sigmas."""
        return np.minimum(np.abs(eta), np.abs(eta - self.centre))


@dataclass(frozen=True)
class ScaleRule:
    """How a job's scale is estimated."""

    known: bool
    shared: bool  # All outputs have the same one.
    level: Array  # (q,)

    @classmethod
    def of(cls, problem: Problem, link: OutputLink, sizes: OutputSizes) -> "ScaleRule":
        known = problem.absolute_sigma or link.loss.scale_from == "nothing"
        return cls(known, problem.sigma is not None or len(sizes.level) == 1, sizes.level)

    def estimate(self, tally: Tally, scale: Array, leverage: Array) -> Array:
        """(q,) from a tally that was made with this `scale`. `leverage` is each output's part of h."""
        freedom = np.maximum(self.pooled(tally.count - leverage), 1.0 if self.shared else 1e-3)
        if tally.residuals:
            sizes = np.abs(np.where(_uninformative(tally), np.nan, np.hstack(tally.residuals)[0])) * scale
            own = MAD_TO_SD * _median(sizes.reshape(-1, 1) if self.shared else sizes, 0.0) * np.ones(len(scale))
        else:
            own = np.sqrt(np.maximum(self.pooled(tally.squares * scale**2), 0.0) / freedom)
        return own if self.shared or not own.any() else shrunk(own, freedom, self.level)

    def pooled(self, sums: Array) -> Array:
        return np.full(len(sums), sums.sum()) if self.shared else sums

    def typical(self, sizes: Array) -> Array:
        """Each output's own size, or their root mean square if they share a scale."""
        return np.sqrt(self.pooled(sizes**2) / self.pooled(np.ones(len(sizes))))

    def dispersion(self, tally: Tally, leverage: float, decrease: float) -> float:
        """What multiplies the inverse information, after a last step that lowers the loss by `decrease`."""
        if self.known and not tally.residuals:
            return 1.0
        ignored = np.count_nonzero(_uninformative(tally)) if tally.residuals else 0
        count, inliers = tally.count.sum() - ignored, tally.inliers.sum() - ignored
        if count - leverage < 1e-3:
            return np.nan
        return float(max(tally.slopes.sum() - 2 * decrease, 0.0) / (count - leverage) * count / max(inliers, 1))


def shrunk(own: Array, freedom: Array, level: Array) -> Array:
    """Empirical Bayes on the logarithms of the variances, with DerSimonian and Laird's estimate of their spread.

    The outputs are taken to have a like noise, or a like noise relative to their `level`, whichever fits better.
    """
    if freedom.min() >= TUNING.own_scale_freedom:
        return own
    half = np.maximum(freedom, 0.1) / 2
    logs = 2 * np.log(np.maximum(own, 1e-150)) - np.minimum(scipy.special.digamma(half) - np.log(half), 0) * (
        freedom >= 1
    )
    precision = (own > 0) / scipy.special.polygamma(1, half)
    centres = [offset + np.average(logs - offset, weights=precision) for offset in (0 * level, 2 * np.log(level))]
    misfit, best = min((precision @ (logs - centre) ** 2, index) for index, centre in enumerate(centres))
    spread = max(misfit - (len(own) - 1), 0.0) / (precision.sum() - precision @ precision / precision.sum() + 1e-300)
    kept = np.maximum(
        spread * precision / (spread * precision + 1), np.clip(freedom / TUNING.own_scale_freedom, 0, 1) ** 2
    )
    return np.where(freedom >= TUNING.own_scale_freedom, own, np.exp((kept * logs + (1 - kept) * centres[best]) / 2))


def _uninformative(tally: Tally) -> Mask:
    """Measurements of one same value that the model gives exactly, as a solar plant's at night, show no noise."""
    residuals, y = np.hstack(tally.residuals)
    y = np.where(np.isnan(residuals), np.nan, y)
    ordered = np.sort(y, axis=0)
    # A value that fills a tenth of a column is met again a tenth further on.
    lag = len(y) // 10 + 1
    repeats = ordered[lag:] == ordered[:-lag]
    repeated = (
        y == _median(np.where(repeats, ordered[lag:], np.nan), np.nan) if repeats.any() else np.zeros(y.shape, bool)
    )
    theirs, others = (_median(np.where(side, np.abs(residuals), np.nan), 0.0) for side in (repeated, ~repeated))
    return repeated & (theirs < others / TUNING.beyond_noise)


def _median(values: Array, default: float) -> Array:
    """Of each column, without its NaNs."""
    ordered, count = np.sort(values, axis=0), np.count_nonzero(~np.isnan(values), axis=0)
    middle = np.take_along_axis(ordered, np.maximum([(count - 1) // 2, count // 2 - (count == 0)], 0), axis=0)
    return np.where(count > 0, middle.mean(axis=0), default)
