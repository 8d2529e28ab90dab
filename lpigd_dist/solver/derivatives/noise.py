"""The oracle's noise, from five more calls along a line in theta.

Two of them lie very near the start, and what they leave of a straight line is noise, as in Moré and Wild's ECnoise.
A solver that bisects or adapts its steps is smooth over so short a way, and jumps over a longer one. So two others
give the slope at the line's far end. The chord of a curved or kinked function has a slope between those at its ends,
and whatever the chord has beyond that is made of jumps. A staircase is flat at both ends, and its jumps are mostly
the true slope, so they count only as far as the line's middle lies off the cubic through its ends.
"""

import numpy as np

from lpigd_dist.calls import Array, Indices
from lpigd_dist.solver.asking import Asking
from lpigd_dist.solver.evaluations import Evaluations

NEAR = 1 / 256  # This share of the line lies between the calls that give a slope.
STATIONS = np.array([NEAR, 2.5 * NEAR, 0.5, 1 - NEAR, 1.0])


def measure_noise(evaluations: Evaluations, ids: Indices, z: Array, move: Array) -> Asking[tuple[Array, Array] | None]:
    """The (lines, q) noise at these sites over a very short way, and over the whole move. None if a call fails."""
    space = evaluations.space
    move = np.where((z + move < space.low) | (z + move > space.high), -move, move)
    # Parameters that the oracle sees rounded stay on the line only if they move by whole quanta.
    quanta = space.quanta(z) / NEAR * 2
    points = [z, *(space.snapped(z + station * quanta * np.rint(move / quanta)) for station in STATIONS)]
    if not (yield from evaluations.succeeds([(ids, point) for point in points])):
        return None
    start, *others = (evaluations.values(ids, point) for point in points)
    return line_noise(np.array(others) - start)


def line_noise(changes: Array) -> tuple[Array, Array]:
    """From the (5, ...) changes of the values between the line's start and its STATIONS."""
    first, second, middle, before_end, end = changes
    slopes = second / STATIONS[1], (end - before_end) / NEAR
    bend = (slopes[1] - slopes[0]) / (1 - 1.75 * NEAR)
    curvature = bend * (2.5**2 - 2.5) * NEAR**2 / 2
    short = np.abs(second - 2.5 * first - curvature) / np.sqrt(1 + 2.5**2 + 1.5**2)
    short *= short > NEAR**2 * np.abs(slopes[1] - slopes[0]) / 10  # Less may be a third derivative's.
    beyond = np.maximum(end - np.maximum(*slopes), np.minimum(*slopes) - end)
    jumps = np.maximum(beyond - 4 * np.sqrt(np.mean(short**2, axis=0)) / NEAR - 4 * short / NEAR, 0.0) / np.sqrt(2)
    return short, np.maximum(short, np.minimum(jumps, np.abs(middle - end / 2 + bend / 8)))
