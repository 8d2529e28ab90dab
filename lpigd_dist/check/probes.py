"""The few calls that look for what would spoil a fit, as a generator of rounds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lpigd_dist.calls import Array, Calls, Indices
from lpigd_dist.interpolation.sites import Sites
from lpigd_dist.solver.caller import Asking, Caller
from lpigd_dist.solver.noise import STATIONS, NoiseProbe, measure_noise, rounding_noise
from lpigd_dist.solver.problem import Problem
from lpigd_dist.solver.space import Space

# Rows that are tried: some at random, then each input's extremes and each category, where models tend to fail.
RANDOM_SITES, MOST_SITES = 2, 16
# Distinct values from which the printed digits are counted.
PRINTED_SITES = 4
# Steps, as shares of a parameter's size: one like a difference step, and one like an optimiser's.
NEAR, FAR = 1e-3, 0.2
# A change counts if it is this many times the noise.
CLEAR = 6.0
# A Jacobian that is off by more than this share slows a fit and spoils its standard errors.
JACOBIAN_ERROR = 0.05


@dataclass(frozen=True)
class Point:
    """One call."""

    x: Array
    theta: Array
    along: Array | None


@dataclass(frozen=True)
class Findings:
    rows_tried: int
    noise: Array  # (q,) standard deviations; for a gradient oracle, one for each free parameter
    size: Array  # the root mean square of the same values
    repeats_differ: bool
    has_jacobian: bool
    wrong_jacobian: list[str]
    idle_parameters: list[str]
    flat_parameters: list[str]  # with an effect only away from the start
    idle_inputs: list[str]
    nearby_failure: str | None  # at parameters or inputs other than the start and the rows


class Prober:
    def __init__(self, problem: Problem, sites: Sites, signals: Sequence[str]) -> None:
        self.problem, self.sites, self.signals = problem, sites, signals
        self.space = Space(problem.parameters)
        self.ids = _telling_sites(sites, problem.categorical)
        start = self.space.theta(self.space.start)
        self.rows = [Point(sites.x[i], start, sites.along and sites.along[sites.family[i]]) for i in self.ids]  # type: ignore[arg-type]
        self.answers: dict[bytes, tuple[Array, Array | None] | None] = {}  # None for a failed call
        self.floor: Array | float = 0.0
        self.failure: str | None = None

    def rounds(self) -> Asking[Findings]:
        """Raises OracleError if the oracle fails at a row with the starting parameters."""
        caller, z = Caller(self.problem, self.space), self.space.start
        firsts = yield from caller.ask(self.sites, [(self.ids[[i]], z) for i in range(len(self.ids))])
        self.answers = {_key(row): (answer.raw, None) for row, answer in zip(self.rows, firsts, strict=True)}
        del self.answers[_key(self.rows[0])]
        yield from self._ask(self.rows[:1], repeat=1)  # after other calls, so that state which they leave shows
        again = self.answers[_key(self.rows[0])]
        noise = yield from self._noise(caller)
        is_simulator = self.problem.y is not None
        self.floor = CLEAR * noise if is_simulator else 0.0
        idle, flat = yield from (self._idle_parameters() if is_simulator else self._idle_components())
        idle_inputs = yield from self._idle_inputs()
        has_jacobian = again is not None and again[1] is not None
        return Findings(
            rows_tried=len(self.rows),
            noise=noise,
            size=np.sqrt(np.mean(np.concatenate([answer.values.data for answer in firsts]) ** 2, axis=0)),
            repeats_differ=again is None or not np.array_equal(again[0], firsts[0].raw),
            has_jacobian=has_jacobian,
            wrong_jacobian=[name for j, name in enumerate(self.space.names) if has_jacobian and self._slope_is_off(j)],
            idle_parameters=[self.space.names[j] for j in idle],
            flat_parameters=[self.space.names[j] for j in flat],
            idle_inputs=idle_inputs,
            nearby_failure=self.failure,
        )

    def _noise(self, caller: Caller) -> Asking[Array]:
        """A short line may not move a printed value at all, so the digits are also counted in other rows."""
        first = self.ids[:1], self.space.start
        stirred, _ = yield from measure_noise(caller, self.sites, *first, len(STATIONS), [first])
        line = NoiseProbe.at(self.space, self.space.start, self.ids[1 : 1 + PRINTED_SITES], 2)
        if not len(line.ids):
            return stirred
        return np.maximum(stirred, rounding_noise(caller, (yield from caller.ask(self.sites, line.wishes))))

    def _ask(self, points: Sequence[Point], repeat: int = 0) -> Asking[None]:
        new = {key: point for point in points if (key := _key(point)) not in self.answers}
        if not new:
            return
        thetas, index = np.unique([point.theta for point in new.values()], axis=0, return_inverse=True)
        along = tuple(point.along for point in new.values() if point.along is not None) or None
        calls = Calls(np.array([point.x for point in new.values()]), thetas, index.ravel(), along, repeat)
        replies = yield calls
        for i, (key, lines) in enumerate(zip(new, map(slice, calls.offsets, calls.offsets[1:]), strict=True)):
            jacobian = None if replies.jacobians is None else replies.jacobians[lines]
            self.answers[key] = None if i in replies.failures else (replies.values[lines], jacobian)
            if i in replies.failures and self.failure is None:
                self.failure = (
                    f"x = {new[key].x.tolist()}, theta = {new[key].theta.tolist()}:\n{replies.failures[i].message}"
                )

    def _unchanged(
        self, suspects: Sequence[int], rows: Sequence[Point], change: Callable[[int, Point], Point]
    ) -> Asking[list[int]]:
        """The suspects whose change makes no difference in any of these rows. To make a call fail is a difference."""
        pairs = {j: [(row, change(j, row)) for row in rows] for j in suspects}
        yield from self._ask([point for some in pairs.values() for pair in some for point in pair])
        return [j for j in suspects if all(self._alike(*pair) for pair in pairs[j])]

    def _alike(self, first: Point, second: Point) -> bool:
        one, other = self.answers[_key(first)], self.answers[_key(second)]
        return one is not None and other is not None and bool((np.abs(one[0] - other[0]) <= self.floor).all())

    def _moved(self, share: float) -> Array:
        """Theta with every free parameter moved towards its farther bound."""
        space, z = self.space, self.space.start
        step = np.maximum(share * space.sizes(z), 8 * space.quanta(z))
        return space.theta(space.snapped(np.where(space.high - z >= z - space.low, z + step, z - step)))

    def _with(self, j: int, row: Point, source: Array) -> Point:
        theta = row.theta.copy()
        theta[self.space.moving[j]] = source[self.space.moving[j]]
        return replace(row, theta=theta)

    def _far_rows(self) -> list[Point]:
        """A start of zero for one parameter can hide everything that it multiplies."""
        far = self._moved(FAR)
        return [replace(row, theta=far) for row in self.rows]

    def _idle_parameters(self) -> Asking[tuple[list[int], list[int]]]:
        near, start = self._moved(NEAR), self.rows[0].theta
        flat = list(range(len(self.space)))
        for rows in self.rows[:1], self.rows[1:]:
            flat = yield from self._unchanged(flat, rows, lambda j, row: self._with(j, row, near))
        idle = yield from self._unchanged(flat, self._far_rows(), lambda j, row: self._with(j, row, start))
        return idle, [j for j in flat if j not in idle]

    def _idle_components(self) -> Asking[tuple[list[int], list[int]]]:
        """A gradient shows by itself which parameters the loss ignores."""
        idle = np.ones(len(self.space), bool)
        for rows in self.rows, self._far_rows():
            if idle.any():
                yield from self._ask(rows)
                for answer in filter(None, (self.answers[_key(row)] for row in rows)):
                    idle &= answer[0][0, self.space.moving] == 0
        return np.flatnonzero(idle).tolist(), []

    def _idle_inputs(self) -> Asking[list[str]]:
        """Each input is moved to its farther extreme in the data, and each signal is turned upside down."""
        x, names = self.sites.x, [*self.problem.inputs, *self.signals]
        ranges = np.column_stack([x.min(axis=0), x.max(axis=0)]).tolist()
        if self.problem.along is not None:
            ranges += [[signal.min(), signal.max()] for signal in self.problem.along.T[1:]]

        def change(j: int, row: Point) -> Point:
            low, high = ranges[j]
            if j < len(row.x):
                moved = row.x.copy()
                moved[j] = low if row.x[j] - low > high - row.x[j] else high
                return replace(row, x=moved)
            assert row.along is not None
            along = row.along.copy()
            along[:, 1 + j - len(row.x)] = low + high - along[:, 1 + j - len(row.x)]
            return replace(row, along=along)

        idle = [j for j, (low, high) in enumerate(ranges) if low < high]
        for rows in self.rows[:1], self._far_rows():
            idle = yield from self._unchanged(idle, rows, change)
        return [names[j] for j in idle]

    def _slope_is_off(self, j: int) -> bool:
        """Whether the change over the near step lies outside what the Jacobians at its two ends allow."""
        first, second = self.rows[0], self._with(j, self.rows[0], self._moved(NEAR))
        one, other = self.answers[_key(first)], self.answers[_key(second)]
        if one is None or other is None or one[1] is None or other[1] is None:
            return False
        step, change = second.theta - first.theta, other[0] - one[0]
        before, after = one[1] @ step, other[1] @ step
        allowed = JACOBIAN_ERROR * np.abs(change).max(axis=0) + np.abs(after - before).max(axis=0) + self.floor
        return bool((np.abs(change - (before + after) / 2) > allowed).any())


def _key(point: Point) -> bytes:
    return point.x.tobytes() + point.theta.tobytes() + (b"" if point.along is None else point.along.tobytes())


def _telling_sites(sites: Sites, categorical: tuple[int, ...]) -> Indices:
    ids = list(range(min(RANDOM_SITES, len(sites))))  # sites come shuffled
    for column in sites.x.T:
        ids += [int(column.argmin()), int(column.argmax())]
    for j in categorical:
        ids += np.unique(sites.x[:, j], return_index=True)[1].tolist()
    return np.array(list(dict.fromkeys(ids))[:MOST_SITES])
