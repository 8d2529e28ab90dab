"""The rounding of values that were printed with few digits, or kept in single precision."""

from dataclasses import dataclass, field

import numpy as np

from lpigd_dist.calls import Array, Mask

EPSILON = float(np.finfo(float).eps)
FEW_DIGITS = 11  # A double that was never rounded needs more, all but one time in a thousand.
SAMPLE_NUMBERS = 2**12  # A round is judged by no more of its values, but by four lines at the least.


@dataclass(frozen=True)
class Rounding:
    """The coarsest rounding that explains every value so far. Each field has one entry for each column, or for all."""

    digits: Array = field(default_factory=lambda: np.zeros(1))  # These are the most significant digits of any value.
    place: Array = field(default_factory=lambda: np.full(1, np.inf))  # This is the finest decimal place of any.
    single: Mask = field(default_factory=lambda: np.ones(1, bool))
    distinct: Array = field(default_factory=lambda: np.zeros(1))  # This counts values that told something new.
    last: Array = field(default_factory=lambda: np.full(1, np.nan))

    def after(self, raw: Array) -> "Rounding":
        """With these (lines, columns) values too."""
        if (self.digits > FEW_DIGITS).all() and not self.single.any():
            return self
        sample = np.sort(np.abs(raw[:: -max(min(raw.size // SAMPLE_NUMBERS, len(raw) // 4), 1)]), axis=0)
        seen = sample > 1e-290
        leading = np.floor(np.log10(np.where(seen, sample, 1.0)))
        shifted = sample / 10.0**leading * 10.0 ** np.arange(FEW_DIGITS)[:, None, None]
        digits = 1 + np.sum(np.abs(shifted - np.rint(shifted)) > 8 * EPSILON * shifted, axis=0)
        new = np.count_nonzero(
            seen
            & (np.diff(sample, axis=0, prepend=-1.0) > 1e-12 * sample)
            & ~(np.abs(sample - self.last) < 1e-12 * sample),
            axis=0,
        )
        return Rounding(
            np.maximum(self.digits, (digits * seen).max(axis=0)),
            np.minimum(self.place, np.where(seen, leading - digits + 1, np.inf).min(axis=0)),
            self.single & (np.minimum(sample, 1e38).astype(np.float32) == sample).all(axis=0),
            self.distinct + new,
            sample[-1],
        )

    def noise(self, raw: Array) -> Array:
        """The standard deviation of each value's rounding error."""
        leading = np.floor(np.log10(np.maximum(np.abs(raw), 1e-300)))
        printed = np.where(
            self.digits <= FEW_DIGITS, 10.0 ** np.maximum(np.minimum(self.place, 300), leading - self.digits + 1), 0.0
        )
        # A value with few digits may also fit single precision by chance, and then the coarser rounding holds.
        unit = np.maximum(printed, self.single * np.abs(raw) * 2.0**-23.5) * (self.distinct >= 3)
        return np.maximum(unit / np.sqrt(12), EPSILON * np.abs(raw))
