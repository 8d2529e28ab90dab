"""What the shortcuts choose for each input: plain or logarithmic, and the degree of its polynomials.

A shortcut may study the model at the optimum for this, free of charge, as a user who knows the model well has done.
"""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
from numpy.polynomial.chebyshev import chebpts1
from scipy.fft import dct
from scipy.stats import skew

from lpigd_dist.calls import Array, Indices

Model = Callable[[Array], Array]  # x (k, d) to (k, q) values at the optimum, on one scale

# The model is studied on this many lines along each input, with more points than any affordable degree.
LINES, LINE_POINTS = 16, 512
# An input with no more values than this is discrete: the model need not exist between them.
FEW_LEVELS = 16
# A relative error of interpolation below this is rounding or a solver's noise.
NEGLIGIBLE = 1e-7


class UnitBox:
    """Maps the inputs (n, d) onto [-1, 1], the `logged` ones in logarithms."""

    def __init__(self, x: Array, logged: np.ndarray) -> None:
        self.x, self.logged = x, logged
        straight = x.copy()
        straight[:, logged] = np.log(x[:, logged])
        half = np.ptp(straight, axis=0) / 2
        self.centre, self.half = straight.min(axis=0) + half, np.where(half > 0, half, 1.0)
        self.rows = (straight - self.centre) / self.half

    @cached_property
    def levels(self) -> list[Array]:
        return [np.unique(column) for column in self.rows.T]

    @cached_property
    def highest_degrees(self) -> Indices:
        """(d,): the degree that is exact at all of an input's values."""
        return np.array([len(values) - 1 for values in self.levels])

    def inputs(self, points: Array) -> Array:
        x = self.centre + self.half * points
        x[:, self.logged] = np.exp(x[:, self.logged])
        return x


def boxes(x: Array, model: Model) -> list[UnitBox]:
    """The distinct ones of four choices: logarithms where the model is smoother in them, where they take away an
    input's skew, nowhere, and wherever they exist."""
    positive = np.array([column.min() > 0 and len(np.unique(column)) > FEW_LEVELS for column in x.T])
    nowhere = np.zeros_like(positive)
    errors = np.array([truncation_errors(UnitBox(x, each), model) for each in (nowhere, positive)])
    # A common floor keeps the degrees that neither choice needs from deciding between them.
    plain, logged = np.log(np.maximum(errors, errors[:, :, -1:].max(axis=0))).sum(axis=2)
    choices = positive & (logged < plain), [_is_skewed(column) for column in x.T], nowhere, positive
    return [UnitBox(x, np.array(choice)) for choice in dict.fromkeys(map(tuple, choices))]


def truncation_errors(box: UnitBox, model: Model) -> Array:
    """(d, LINE_POINTS): what a Chebyshev series of each degree leaves of the model along each input."""
    through = np.random.default_rng(0).permutation(len(box.x))[:LINES]
    errors = []
    for j, levels in enumerate(box.levels):
        along, x = chebpts1(LINE_POINTS), np.repeat(box.x[through], LINE_POINTS, axis=0)
        if len(levels) <= FEW_LEVELS:
            values = np.unique(box.x[:, j])[abs(along[:, None] - levels).argmin(axis=1)]
        else:
            values = box.inputs(np.outer(along, np.ones(x.shape[1])))[:, j]
        x[:, j] = np.tile(values, len(through))
        lines = model(x).reshape(len(through), LINE_POINTS, -1)
        lines = lines[np.isfinite(lines).all(axis=(1, 2))]
        energy = (dct(lines, axis=1, norm="ortho") ** 2).sum(axis=(0, 2))
        beyond = np.append(np.cumsum(energy[:0:-1])[::-1], 0)
        floor = NEGLIGIBLE**2 * energy.sum() + np.finfo(float).tiny
        errors.append(np.sqrt((beyond + floor) / max(len(lines), 1)))
    return np.array(errors)


def degree_sequences(box: UnitBox, model: Model) -> list[Iterator[Indices]]:
    """Rising degrees (d,): graded by the model's needs, and the same for all inputs."""
    highest = box.highest_degrees
    even = (np.minimum(degree, highest) for degree in range(1, max(highest.max(), 1) + 1))
    return [even] if len(highest) == 1 else [_graded(truncation_errors(box, model), highest), even]


def _graded(errors: Array, highest: Indices) -> Iterator[Indices]:
    """Each step raises the degree of the input that has the largest error left."""
    axes, degrees = np.arange(len(highest)), np.zeros_like(highest)
    while (degrees < highest).any() and degrees.max() < LINE_POINTS - 1:
        degrees = degrees + (axes == np.argmax(errors[axes, degrees] * (degrees < highest)))
        yield degrees


def _is_skewed(column: Array) -> bool:
    return bool(0 < column.min() < column.max() and abs(skew(np.log(column))) + 0.5 < skew(column))
