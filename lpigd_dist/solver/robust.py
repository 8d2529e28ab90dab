"""The covariance of the summed gradient when errors are unequal, or go together in a group or in neighbouring rows."""

import numpy as np

from lpigd_dist.calls import Array, Indices

MOST_BLOCKS = 2**16  # longer files are summed in blocks of neighbouring rows
LEAST_WINDOWS = 20  # a window longer than this share of the file gives too rough an estimate
REAL_GROWTH = 0.1  # a longer window has to add this share of variance, beyond its own scatter


class Scores:
    """Collects each row's whitened gradient, shard by shard."""

    def __init__(self, rows: int, group: Indices | None, columns: int) -> None:
        self._group, self._rows = group, rows
        self._sums = np.zeros((min(rows, MOST_BLOCKS) if group is None else group.max() + 1, columns))

    def add(self, rows: Indices, scores: Array) -> None:
        blocks = rows * len(self._sums) // self._rows if self._group is None else self._group[rows]
        for total, column in zip(self._sums.T, scores.T, strict=True):
            np.add.at(total, blocks, column)

    def covariance(self) -> Array:
        count, columns = self._sums.shape
        if count <= columns:
            return np.full((columns, columns), np.nan)
        sums = self._sums - self._sums.mean(axis=0)
        if self._group is not None:
            return sums.T @ sums * count / (count - 1)
        return _long_run(sums) * self._rows / (self._rows - columns)


def _long_run(series: Array) -> Array:
    """Newey and West's estimate, with the window doubled until a window four times as long finds no more variance."""
    count = len(series)
    windows = 2 ** np.arange(int(np.log2(max(count / LEAST_WINDOWS, 1))) + 1)
    estimates = [_bartlett(series, int(window)) for window in windows]
    for index, estimate in enumerate(estimates[:-2]):
        growth = np.linalg.eigvals(np.linalg.pinv(estimate) @ estimates[index + 2]).real.max(initial=1.0) - 1
        if growth < REAL_GROWTH + 2.5 * np.sqrt(len(estimate) * windows[index + 2] / count):
            return estimates[index + 2 if index else 0]
    return estimates[-1]


def _bartlett(series: Array, window: int) -> Array:
    edge = np.zeros((window, series.shape[1]))
    running = np.cumsum(np.vstack([edge, series, edge[1:]]), axis=0)
    moving = running[window:] - running[:-window]
    return moving.T @ moving / window
