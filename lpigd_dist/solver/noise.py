"""The oracle's noise, from a few calls along a very short line in theta.

What a parabola leaves of those values is noise, as in Moré and Wild's ECnoise. Values that were printed or stored
with few digits show a second floor, which a short line could miss. So could the stairs in which a solver that bisects
answers: two calls further along the line show if the parabola was one of their treads.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from lpigd_dist.calls import Array, Indices
from lpigd_dist.interpolation.sites import Sites
from lpigd_dist.interpolation.table import Table
from lpigd_dist.solver.caller import Answer, Asking, Caller, CallFailed, Wish
from lpigd_dist.solver.space import Space

# Of each parameter's size: long enough to stir a solver's noise, too short for a third derivative to show, and no
# round number, which would make a linear model's values look printed.
LINE = np.pi * 1e-6
STATIONS = np.array([0.0, 1.0, 0.29, 0.62, 0.81, 0.13, 0.47])  # uneven, so that rounding cannot keep step with them
STRETCHES = (30.0, 900.0)  # of the line, to look for stairs
OFF_SLOPE, OFF_CURVE = 0.02, 10.0  # a miss there that shows one, as multiples of a parabola's two terms
FEW_DIGITS = 12  # a value that needs no more was rounded
EPSILON = float(np.finfo(float).eps)


@dataclass(frozen=True)
class NoiseProbe:
    ids: Indices
    points: list[Array]  # the first is the z that the line starts from

    @classmethod
    def at(
        cls, space: Space, z: Array, ids: Indices, stations: int = len(STATIONS), stretch: float = 1.0
    ) -> "NoiseProbe":
        length = stretch * np.maximum(LINE * space.sizes(z), 8 * space.quanta(z)) * np.linspace(1.0, 0.6, len(z))
        line = np.where(z + length > space.high, -length, length)
        return cls(ids, [z, *(space.snapped(z + station * line) for station in STATIONS[1:stations])])

    @property
    def wishes(self) -> list[Wish]:
        return [(self.ids, point) for point in self.points[1:]]

    def beyond(self, space: Space) -> list[Wish]:
        """Further along the line, as far as the bounds allow."""
        start, line = self.points[0], self.points[1] - self.points[0]
        ends = takewhile(lambda z: ((z >= space.low) & (z <= space.high)).all(), (start + s * line for s in STRETCHES))
        rounded = (space.quanta(start) > 1e-6 * np.abs(line)).any()  # such parameters leave the line
        return [] if rounded else [(self.ids, z) for z in ends]

    def stretch_for_stairs(self, base: Array, answers: list[Answer], beyond: list[Answer]) -> float | None:
        """The least stretch at which half the lines have left their parabola, by more than a smooth oracle would."""
        moved = np.array([answer.values.data - base for answer in answers]).reshape(len(answers), -1)
        slope, curve = np.linalg.lstsq(STATIONS[1 : len(self.points), None] ** [1, 2], moved, rcond=None)[0]
        for stretch, answer in zip(STRETCHES, beyond, strict=False):
            miss = np.abs((answer.values.data - base).ravel() - slope * stretch - curve * stretch**2)
            unsure = 100 * EPSILON * np.abs(base).ravel() + OFF_CURVE * np.abs(curve)
            stairs = miss > OFF_SLOPE * np.abs(slope) * stretch + unsure * stretch**2
            if stairs.reshape(base.shape).any(axis=1).mean() >= 0.5:
                return stretch
        return None

    def noise(self, base: Array, answers: list[Answer]) -> Array:
        """(columns,) standard deviations, from the values at the line's start and the answers to `wishes`."""
        values = np.array([base, *(answer.values.data for answer in answers)])
        moves = np.array(self.points) - self.points[0]
        moves /= np.abs(moves).max(axis=0) + 1e-300
        # Rounded parameters leave the line, and their own effect is no noise.
        along = moves.mean(axis=1)
        off = np.linalg.svd(moves - along[:, None], full_matrices=False)
        strayed = off.U[:, off.S > 1e-4]
        smooth = np.column_stack([np.vander(along, 3), strayed])
        rest = np.linalg.svd(smooth).U[:, smooth.shape[1] :]
        left = np.tensordot(rest.T, values - values[0], 1)
        measured = np.sqrt(np.mean(left**2, axis=(0, 1))) if rest.size else 0.0
        return np.maximum(measured, EPSILON * np.sqrt(np.mean(values**2, axis=(0, 1))))


def printed_noise(raw: Array) -> Array:
    """(lines, columns) rounding error of values that all have few decimal digits, or fit single precision."""
    noise = np.zeros(raw.shape)
    for column, values in enumerate(raw.T):
        sample = np.unique(values[:200])
        sample = sample[sample != 0]
        if len(sample) < 3:
            continue
        written = [np.format_float_scientific(value, trim="-").split("e") for value in np.abs(sample)]
        digits = np.array([len(mantissa.replace(".", "")) for mantissa, _ in written])
        if digits.max() <= FEW_DIGITS:
            last_place = (np.array([int(exponent) for _, exponent in written]) - digits).min() + 1
            leading = np.floor(np.log10(np.maximum(np.abs(values), 1e-300)))
            noise[:, column] = 10.0 ** np.maximum(last_place, leading - digits.max() + 1) / np.sqrt(12)
        elif np.abs(sample).max() < 1e38 and (sample.astype(np.float32) == sample).all():
            noise[:, column] = np.abs(np.spacing(values.astype(np.float32))) / np.sqrt(12)
    return noise


def measure_noise(
    caller: Caller,
    sites: Sites,
    ids: Indices,
    z: Array,
    stations: int,
    also: Sequence[Wish] = (),
    known: Table | None = None,
) -> Asking[tuple[Array, list[Answer]]]:
    """(columns,): the noise at these sites, and the answers to `also`, which share its first round.

    The values at z are those `known`, or else the first of `also` has to ask for them.
    """
    probe = NoiseProbe.at(caller.space, z, ids, stations)
    wishes, beyond = [*also, *probe.wishes], probe.beyond(caller.space)
    try:
        answers = yield from caller.ask(sites, [*wishes, *beyond])
    except CallFailed as failure:
        if not any(failure.z is point for _, point in beyond):
            raise
        answers = yield from caller.ask(sites, wishes)
    others, near, far = answers[: len(also)], answers[len(also) : len(wishes)], answers[len(wishes) :]
    base = (known or others[0].values)[near[0].values.lines]
    noise = np.maximum(probe.noise(base, near), rounding_noise(caller, [*near, *others[:1]]))
    if stretch := probe.stretch_for_stairs(base, near, far):
        probe = NoiseProbe.at(caller.space, z, ids, stations, stretch)
        with suppress(CallFailed):
            noise = np.maximum(noise, probe.noise(base, (yield from caller.ask(sites, probe.wishes))))
    return noise, others


def rounding_noise(caller: Caller, answers: list[Answer]) -> Array:
    """(columns,): the floor that few digits set, in the units of the linked values.

    Put answers at perturbed thetas first: round starts and round inputs make round values without any rounding.
    """
    raw = np.concatenate([answer.raw for answer in answers if answer.raw.size])
    if caller.problem.y is None:
        raw = raw[:, caller.space.moving]
        return np.zeros(raw.shape[1]) if raw.shape[1] > 200 else np.sqrt(np.mean(printed_noise(raw) ** 2, axis=0))
    rate = np.minimum(caller.link(raw)[1], 1e3 / (np.abs(raw) + 1e-300)) if caller.link else 1.0
    return np.median(printed_noise(raw) * rate, axis=0)
