"""Plots as SVG paths. Rows are counted into a fixed grid, so a plot's size does not depend on their number."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lpigd_dist.calls import Array

# The grid's size. Paths are in its cells, with y pointing down; a cell is about as wide as a dot of a scatter plot.
COLUMNS, LINES = 120, 80
SHADES = 6
# It takes at least this many rows to make a cell the darkest, so that chance overlaps stay faint.
DARKEST = 100
# A positive quantity gets a logarithmic axis if it spans this ratio and its mean lies in this share of its range.
WIDE_RATIO, LOW_MEAN = 100.0, 0.15
# Room beyond the outermost values, as a share of their range.
MARGIN = 0.03
MOST_TICKS = 6
# A trend is the mean over this many columns of the grid, where they hold that many rows.
TREND_COLUMNS, TREND_ROWS = 5, 10


@dataclass(frozen=True)
class Mark:
    style: str  # a class of the page's style sheet
    path: str
    opacity: float = 1.0


@dataclass(frozen=True)
class Axis:
    name: str
    ticks: list[tuple[float, str]]  # a place between 0 and 1, and its label


@dataclass(frozen=True)
class Plot:
    x: Axis
    y: Axis
    marks: list[Mark]


@dataclass(frozen=True)
class Scale:
    """Maps values to places between 0 and 1. The ends of a logarithmic one are powers of ten."""

    low: float
    high: float
    log: bool = False

    @classmethod
    def around(cls, *arrays: Array, log: bool | None = None) -> "Scale":
        """The scale that holds every finite value. Without `log`, skewed positive values get a logarithmic one."""
        arrays = tuple(finite for finite in map(_finite, arrays) if finite.size) or (np.ones(1),)
        low, high = float(min(each.min() for each in arrays)), float(max(each.max() for each in arrays))
        if log is None:
            log = low > 0 and high > WIDE_RATIO * low and bool(arrays[0].mean() < LOW_MEAN * high)
        if log:
            low, high = math.log10(low), math.log10(high)
        margin = MARGIN * (high - low or abs(high) or 1)
        return cls(low - margin, high + margin, log)

    def place(self, values: Array | float) -> Array:
        with np.errstate(invalid="ignore", divide="ignore"):
            return (np.asarray(np.log10(values) if self.log else values) - self.low) / (self.high - self.low)

    def cells(self, values: Array, count: int) -> NDArray[np.uint8]:
        """Which of `count` cells holds each value; `count` itself for one that is missing or off the scale."""
        places = self.place(values)
        places *= count
        places[~((places >= 0) & (places < count))] = count
        return places.astype(np.uint8)

    def axis(self, name: str, labels: Sequence[str] = ()) -> Axis:
        """With `labels`, the values are their indices."""
        if labels:
            ticks = list(enumerate(labels))[:: math.ceil(len(labels) / MOST_TICKS)]
            return self._axis(name, ticks)
        if self.log:
            return self._axis(name, [(value, _label(value)) for value in _log_ticks(self.low, self.high)])
        return self._axis(name, [(value, _label(value)) for value in _round_ticks(self.low, self.high)])

    def _axis(self, name: str, ticks: Sequence[tuple[float, str]]) -> Axis:
        places = ((round(float(self.place(value)), 4), label) for value, label in ticks)
        return Axis(name, [(place, label) for place, label in places if 0 <= place <= 1])


def _finite(values: Array) -> Array:
    finite = np.isfinite(values)
    return values if finite.all() else values[finite]


def _round_ticks(low: float, high: float) -> list[float]:
    """Multiples of 1, 2 or 5 times a power of ten, fewer of them where their labels are long."""
    if not high > low:
        return []
    power = 10.0 ** math.floor(math.log10((high - low) / MOST_TICKS))
    for step in (power * factor for factor in (1, 2, 5, 10, 20, 50)):
        ticks = [step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1)]
        if len(ticks) <= MOST_TICKS and (len(ticks) <= 3 or max(len(_label(tick)) for tick in ticks) <= 7):
            break
    return ticks


def _log_ticks(low: float, high: float) -> list[float]:
    powers = range(math.ceil(low), math.floor(high) + 1)
    if len(powers) < 2:
        return [tick for tick in _round_ticks(10**low, 10**high) if tick > 0]
    return [10.0**power for power in powers[:: math.ceil(len(powers) / MOST_TICKS)]]


def _label(value: float) -> str:
    text = f"{value:.12g}"
    if value and not 1e-3 <= abs(value) < 1e6:
        text = min(text, np.format_float_scientific(float(text), trim="-", exp_digits=1).replace("+", ""), key=len)
    return text.replace("-", "−")


def counts(columns: NDArray[np.uint8], lines: NDArray[np.uint8]) -> NDArray[np.intp]:
    """(LINES, COLUMNS): the rows in each cell, with the top line first."""
    flat = np.bincount(lines.astype(np.uint16) * (COLUMNS + 1) + columns, minlength=(LINES + 1) * (COLUMNS + 1))
    return flat.reshape(LINES + 1, COLUMNS + 1)[LINES - 1 :: -1, :COLUMNS]


def density(style: str, rows: NDArray[np.intp]) -> list[Mark]:
    """Darker with the logarithm of the count. A single row always shows."""
    shades = np.where(
        rows > 0, 1 + np.round((SHADES - 1) * np.log(np.maximum(rows, 1)) / np.log(max(rows.max(), DARKEST))), 0
    )
    # Each shade is painted over the lighter ones, so dense regions have no seams.
    return [
        Mark(style, runs(shades >= shade), 0.38 if shade == 1 else 0.16 + 0.04 * shade)
        for shade in range(1, int(shades.max()) + 1)
    ]


def runs(filled: NDArray[np.bool_], cap: float = 0.5) -> str:
    """A horizontal stroke through each run of filled cells, whose own caps reach `cap` beyond its ends."""
    lines, edges = np.nonzero(np.diff(filled, axis=1, prepend=False, append=False))
    found = zip(lines[::2].tolist(), edges[::2].tolist(), edges[1::2].tolist(), strict=True)
    return "".join(f"M{start + cap:g} {line}.5h{end - start - 2 * cap:g}" for line, start, end in found)


def dots(filled: NDArray[np.bool_]) -> str:
    return "".join(f"M{column}.5 {line}.5h0" for line, column in np.argwhere(filled).tolist())


def line(x: Sequence[float] | Array, y: Sequence[float] | Array, joined: bool = True) -> str:
    """A path through places between 0 and 1, or a dot at each."""
    points = [f"{COLUMNS * a:.1f} {LINES * (1 - b):.1f}" for a, b in zip(x, y, strict=True)]
    return "M" + "L".join(points) if joined and points else "".join(f"M{point}h0" for point in points)


def trend(columns: NDArray[np.uint8], values: Array, scale: Scale) -> str:
    """The mean of the values along the grid's columns."""
    known, size = np.isfinite(values), COLUMNS + 1
    rows = np.bincount(columns, known, size)[:COLUMNS]
    sums = np.bincount(columns, np.where(known, values, 0), size)[:COLUMNS]
    moments = rows * (np.arange(COLUMNS) + 0.5) / COLUMNS
    rows, sums, moments = (each.reshape(-1, TREND_COLUMNS).sum(axis=1) for each in (rows, sums, moments))
    enough = rows >= TREND_ROWS
    return line(moments[enough] / rows[enough], scale.place(sums[enough] / rows[enough]))
