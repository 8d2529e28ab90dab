"""The few calls that look for what would spoil a fit, as a generator of rounds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from lpigd_dist.calls import Array, Calls, Indices
from lpigd_dist.solver.asking import Asking
from lpigd_dist.solver.derivatives.calibration import Calibration
from lpigd_dist.solver.derivatives.noise import measure_noise
from lpigd_dist.solver.derivatives.outputs import OracleOutputs
from lpigd_dist.solver.derivatives.step_sizes import StepRange, find_step
from lpigd_dist.solver.evaluations import EvaluationFailed, Evaluations
from lpigd_dist.solver.losses import LOSSES
from lpigd_dist.solver.losses.likelihood import Measured
from lpigd_dist.solver.losses.link import GradientReading, OutputLink
from lpigd_dist.solver.problem import Problem
from lpigd_dist.solver.space import ParameterSizes, Space
from lpigd_dist.solver.surrogate.sites import Sites
from lpigd_dist.solver.tuning import TUNING

# Rows that are tried: some at random, then each input's extremes and each category, where models tend to fail.
RANDOM_SITES, MOST_SITES = 2, 16
# Steps, as shares of a parameter's size: one like a difference step, and one like an optimiser's.
NEAR, FAR = TUNING.first_step, 0.2
# A change counts if it is this many times the noise.
CLEAR = 6.0
# A Jacobian that is off by more than this share slows a fit and spoils its standard errors.
JACOBIAN_ERROR = 0.05


@dataclass(frozen=True)
class ProbeCall:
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
    nearby_failure: str | None  # at a row, with parameters other than the start
    row_failure: str | None  # the first at the start, under failed_rows = "drop"


class Prober:
    def __init__(self, problem: Problem, sites: Sites, signals: Sequence[str]) -> None:
        self.problem, self.sites, self.signals = problem, sites, signals
        self.space = Space(problem.parameters)
        self.link = OutputLink.of(LOSSES["squared"], (), len(problem.outputs))
        self.evaluations = Evaluations(
            problem, self.space, GradientReading(self.space) if problem.y is None else self.link, sites
        )
        self.sizes = ParameterSizes.of(self.space, self.space.start).at(self.space.start)
        self.ids = _telling_sites(sites, problem.categorical)
        start = self.space.theta(self.space.start)
        self.rows = [ProbeCall(sites.x[i], start, sites.along and sites.along[sites.family[i]]) for i in self.ids]  # type: ignore[arg-type]
        self.answers: dict[bytes, tuple[Array, Array | None] | None] = {}  # None for a failed call
        self.floor: Array | float = 0.0
        self.failure: str | None = None

    def rounds(self) -> Asking[Findings]:
        """Raises OracleError if the oracle fails at a row with the starting parameters."""
        z = self.space.start
        row_failure = yield from self._call_rows()
        firsts = [self.evaluations.values(self.ids[[i]], z) for i in range(len(self.ids))]
        self.answers = {_key(row): (values, None) for row, values in zip(self.rows[1:], firsts[1:], strict=True)}
        yield from self._ask(self.rows[:1], repeat=1)  # after other calls, so that state which they leave shows
        again = self.answers[_key(self.rows[0])]
        is_simulator = self.problem.y is not None
        yield from self._measure_sizes() if is_simulator else self._measure_common_size()
        noise = yield from self._noise()
        self.floor = CLEAR * noise if is_simulator else 0.0
        idle, flat = yield from (self._idle_parameters() if is_simulator else self._idle_components())
        idle_inputs = yield from self._idle_inputs()
        has_jacobian = again is not None and again[1] is not None
        return Findings(
            rows_tried=len(self.rows),
            noise=noise,
            size=np.sqrt(np.mean(np.concatenate(firsts) ** 2, axis=0)),
            repeats_differ=again is None or not np.array_equal(again[0], firsts[0]),
            has_jacobian=has_jacobian,
            wrong_jacobian=[name for j, name in enumerate(self.space.names) if has_jacobian and self._slope_is_off(j)],
            idle_parameters=[self.space.names[j] for j in idle],
            flat_parameters=[self.space.names[j] for j in flat],
            idle_inputs=idle_inputs,
            nearby_failure=self.failure,
            row_failure=row_failure,
        )

    def _call_rows(self) -> Asking[str | None]:
        """Where the job drops failing rows, the check goes on with the others, and returns the first failure."""
        first = None
        while True:
            try:
                yield from self.evaluations.fetch([(self.ids, self.space.start)])
                return first
            except EvaluationFailed as failure:
                if not self.problem.drops_failed_rows or len(self.ids) == 1:
                    raise
                first, kept = first or str(failure), self.ids != failure.site
                self.ids, self.rows = self.ids[kept], list(compress(self.rows, kept))

    def _measure_sizes(self) -> Asking[None]:
        """As the fit will, so that a date or a start of 0 is not probed over many times its true size."""
        assert self.problem.y is not None
        outputs = OracleOutputs(self.evaluations, self.link, Measured.of(self.problem, self.problem.y, self.link))
        z, every = self.space.start, np.ones(len(self.space), bool)
        calibration = Calibration(outputs, ParameterSizes.of(self.space, z), self.ids[:1], z)
        yield from calibration.run(every, ~every)
        self.sizes = calibration.sizes.at(z)

    def _measure_common_size(self) -> Asking[None]:
        """A gradient oracle may have very many parameters, so their sizes shrink together."""
        z, ids, evaluations = self.space.start, self.ids[:RANDOM_SITES], self.evaluations
        typical = np.abs(evaluations.values(self.ids, z)).max(axis=0) + 1e-300

        def respond(share: float) -> Asking[float]:
            worked = yield from evaluations.succeeds([(ids, moved := self._moved_z(share))])
            return (
                float(np.max(np.abs(evaluations.values(ids, moved) - evaluations.values(ids, z)) / typical))
                if worked
                else np.inf
            )

        share = yield from find_step(respond, NEAR, StepRange(1e-100, NEAR, 0.0, NEAR, 30 * NEAR))
        self.sizes = self.sizes * (share or NEAR) / NEAR

    def _noise(self) -> Asking[Array]:
        """What a line in theta shows, or else the rounding of the digits."""
        z, values = self.space.start, self.evaluations.values(self.ids[:1], self.space.start)
        found = yield from measure_noise(self.evaluations, self.ids[:1], z, self._moved_z(NEAR) - z)
        raw, stretch = np.zeros((len(values), len(self.problem.parameters))), self.space.stretch(z)
        if self.problem.y is None:
            raw[:, self.space.moving] = values / stretch
            rounding = self.evaluations.rounding.noise(raw)[:, self.space.moving] * stretch
        else:
            rounding = self.evaluations.rounding.noise(values)
        return np.sqrt(np.mean(np.maximum(rounding, found[1] if found else 0.0) ** 2, axis=0))

    def _ask(self, points: Sequence[ProbeCall], repeat: int = 0) -> Asking[None]:
        new = {key: point for point in points if (key := _key(point)) not in self.answers}
        if not new:
            return
        thetas, index = np.unique([point.theta for point in new.values()], axis=0, return_inverse=True)
        along = tuple(point.along for point in new.values() if point.along is not None) or None
        calls = Calls(np.array([point.x for point in new.values()]), thetas, index.ravel(), along, repeat)
        replies = yield calls
        for i, (key, lines) in enumerate(zip(new, map(slice, calls.offsets, calls.offsets[1:]), strict=True)):
            jacobian = None if replies.jacobians is None else replies.jacobians[lines]
            self.answers[key] = (
                None if i in replies.failures else (self._read(new[key], replies.values[lines]), jacobian)
            )
            # A fit calls only at rows, so a failure at inputs that no row has is no fault.
            at_a_row = any(_key(replace(new[key], theta=row.theta)) == _key(row) for row in self.rows)
            if i in replies.failures and self.failure is None and at_a_row:
                self.failure = (
                    f"x = {new[key].x.tolist()}, theta = {new[key].theta.tolist()}:\n{replies.failures[i].message}"
                )

    def _read(self, call: ProbeCall, raw: Array) -> Array:
        z = self.space.find(call.theta)
        return self.evaluations.reading.read(raw, self.space.start if z is None else z)

    def _unchanged(
        self, suspects: Sequence[int], rows: Sequence[ProbeCall], change: Callable[[int, ProbeCall], ProbeCall]
    ) -> Asking[list[int]]:
        """The suspects whose change makes no difference in any of these rows. To make a call fail is a difference."""
        pairs = {j: [(row, change(j, row)) for row in rows] for j in suspects}
        yield from self._ask([point for some in pairs.values() for pair in some for point in pair])
        return [j for j in suspects if all(self._alike(*pair) for pair in pairs[j])]

    def _alike(self, first: ProbeCall, second: ProbeCall) -> bool:
        one, other = self.answers[_key(first)], self.answers[_key(second)]
        return one is not None and other is not None and bool((np.abs(one[0] - other[0]) <= self.floor).all())

    def _moved_z(self, share: float) -> Array:
        """Every free parameter moves towards its farther bound."""
        space, z = self.space, self.space.start
        return space.snapped(z + np.sign(space.room(z)) * np.maximum(share * self.sizes, 8 * space.quanta(z)))

    def _moved(self, share: float) -> Array:
        return self.space.theta(self._moved_z(share))

    def _with(self, j: int, row: ProbeCall, source: Array) -> ProbeCall:
        theta = row.theta.copy()
        theta[self.space.moving[j]] = source[self.space.moving[j]]
        return replace(row, theta=theta)

    def _far_rows(self) -> list[ProbeCall]:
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
                    idle &= answer[0][0] == 0
        return np.flatnonzero(idle).tolist(), []

    def _idle_inputs(self) -> Asking[list[str]]:
        """Each input is moved to its farther extreme in the data, and each signal is turned upside down."""
        x, names = self.sites.x, [*self.problem.inputs, *self.signals]
        ranges = np.column_stack([x.min(axis=0), x.max(axis=0)]).tolist()
        if self.problem.along is not None and self.signals:
            ranges += [[signal.min(), signal.max()] for signal in self.problem.along.T[1:]]

        def change(j: int, row: ProbeCall) -> ProbeCall:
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


def _key(point: ProbeCall) -> bytes:
    return point.x.tobytes() + point.theta.tobytes() + (b"" if point.along is None else point.along.tobytes())


def _telling_sites(sites: Sites, categorical: tuple[int, ...]) -> Indices:
    ids = list(range(min(RANDOM_SITES, len(sites))))  # sites come shuffled
    for column in sites.x.T:
        ids += [int(column.argmin()), int(column.argmax())]
    for j in categorical:
        ids += np.unique(sites.x[:, j], return_index=True)[1].tolist()
    return np.array(list(dict.fromkeys(ids))[:MOST_SITES])
