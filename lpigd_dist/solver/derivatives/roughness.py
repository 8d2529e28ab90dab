"""How rough the simulator is in theta, as the newest points have shown it.

Each new point of a stencil is predicted from the others. The miss, summed over all rows, measures the roughness of the
Jacobian. Only a part of it shifts the optimum: the part outside the Jacobian's span, as far as it meets the residuals.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lpigd_dist.calls import Array
from lpigd_dist.solver.derivatives.stencil import contrast_variance
from lpigd_dist.solver.tuning import TUNING


@dataclass(frozen=True)
class Miss:
    """A contrast of the changes over some moves, and its squared sizes."""

    moves: Array  # (m, p)
    contrast: Array  # (m,)
    whole: float
    shifting: float

    @property
    def per_noise(self) -> float:
        """Its variance if every value has a noise of 1."""
        return float(self.contrast @ self.contrast + self.contrast.sum() ** 2)

    def as_noise(self, metric: Array, roughness: float, noise: float) -> float:
        """The noise that would explain it, or 0 if the known roughness and noise can."""
        curved = roughness * contrast_variance(self.moves @ metric, self.contrast)
        unexplained = self.whole > TUNING.noise_surprise * curved + TUNING.sharp_miss * noise**2 * self.per_noise
        return float(np.sqrt(self.whole / self.per_noise)) * unexplained


@dataclass(frozen=True)
class Roughness:
    """Variances that multiply the stencil's K, in the squared unit of the misses."""

    whole: float
    shifting: float
    noise_share: float  # This share of the noise's variance shifts the optimum. A solver's error often has little.

    @classmethod
    def of(
        cls, misses: Sequence[Miss], metric: Array, noise: float, is_rounding: bool, usual: float, earlier: float
    ) -> "Roughness":
        """A mean that soon forgets older misses. One that noise can explain counts little, and `usual` the least.

        Noise can hide curvature, so the `earlier` roughness fades only slowly while a miss leaves room for it. The
        size of rounding is known far better than that of other noise, so it is allowed to explain less.
        """
        sums, total, noisy = 1e-6 * np.array([usual, usual]), 1e-6, np.full(2, 0.01)
        for age, miss in enumerate(reversed(misses)):
            expected, from_noise = contrast_variance(miss.moves @ metric, miss.contrast), noise**2 * miss.per_noise
            beyond = max(miss.whole - TUNING.surprising ** (1 if is_rounding else 2) * from_noise, 0.0)
            signal = max(beyond, usual * expected)
            weight = TUNING.roughness_memory**age * (signal / (signal + from_noise + 1e-300)) ** 2
            hidden = min(TUNING.roughness_memory * earlier, TUNING.hidden_curvature * miss.whole / expected)
            shown = max(beyond / expected, hidden)
            sums = sums + weight * np.array([1.0, miss.shifting / (miss.whole + 1e-300)]) * shown
            total += weight
            both = miss.whole + from_noise + 1e-300
            noisy += np.array([miss.shifting, miss.whole]) / both * (from_noise / both) * 4
        return cls(sums[0] / total, sums[1] / total, min(noisy[0] / noisy[1], 1.0))


def split_misses(root: Array, gradient: Array, whiten: Array, step: Array) -> tuple[Array, Array]:
    """The whole and the shifting part of each contrast.

    `root` and `gradient` are summed over the Jacobian's p columns, and then over the contrasts. The residuals are taken
    as they will be after the `step`.
    """
    p = len(step)
    overlap, whole = root[:, :p].T @ root[:, p:], np.sum(root[:, p:] ** 2, axis=0)
    outside = np.maximum(whole - np.sum((whiten.T @ overlap) ** 2, axis=0), 0.0)
    return whole, np.maximum(outside, (gradient[p:] + step @ overlap) ** 2)
