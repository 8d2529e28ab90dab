"""Numbers that agencies and instruments write for no value, such as -999."""

import numpy as np
import polars as pl

from lpigd_dist.calls import Array
from lpigd_dist.job.numbers import in_both_precisions

NINES = (99, 99.9, 99.99, 999, 999.9, 999.99, 9999, 9999.9, 9999.99, 99999, 99999.9, 999999, 9999999)
USUAL_CODES = (
    *NINES,
    *(-code for code in NINES),
    *(-999.25, -6999, -7777, -7999, -8888, -9900, -32767, -32768, 32767, 65535),
    *(1e20, 1e30, -1e30, 9.96921e36, 9.9e37, 9.91e37),
)
SPACINGS = 10  # a gap this many times the mean spacing of the other values does not come by chance


def find_code(values: Array) -> tuple[int, float, float] | None:
    """The first row with a usual code far outside the other values, and the range of those."""
    usual = in_both_precisions(pl.Series(USUAL_CODES, dtype=pl.Float64, strict=False))
    coded = pl.Series(values).is_in(usual).to_numpy()
    if not coded.any():
        return None
    others = np.unique(values[~coded & ~np.isnan(values)])
    if not len(others):
        return None
    low, high, codes = others[0], others[-1], values[coded]
    gap = np.maximum(low - codes, codes - high)
    # Values often have a long tail upwards, so only below them is a gap shorter than their range telling.
    needed = np.where(codes < 0, min(1, SPACINGS / len(others)), 1) * (high - low)
    # An input of two levels, such as 0 and 99, has no range to compare with.
    far = (gap > np.abs(codes) / 2) & (gap > needed) & ((len(others) > 1) | (np.abs(codes) >= 999))
    return (int(np.flatnonzero(coded)[far.argmax()]), low, high) if far.any() else None
