"""The table of evaluations: every call of a fit, at every theta. No call is made twice, and none but through it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from lpigd_dist.calls import Array, Calls, Failure, Indices, Replies
from lpigd_dist.errors import OracleError
from lpigd_dist.solver.asking import Asking
from lpigd_dist.solver.derivatives.rounding import Rounding
from lpigd_dist.solver.losses.link import Reading
from lpigd_dist.solver.problem import Problem
from lpigd_dist.solver.space import Space
from lpigd_dist.solver.surrogate.sites import Sites
from lpigd_dist.solver.surrogate.table import NodeTable

Need = tuple[Indices, Array]  # These are some sites, and a z.

LARGEST = 1e100  # Sums of squares of larger numbers overflow.
NAMED_VALUES = 40  # A message lists no more parameters or inputs.
KEPT_NUMBERS = 2**24  # Beyond this many, the values that were used longest ago are left to the journal.


class EvaluationFailed(OracleError):
    """A call has failed for good. The fit may still get round it with another step."""

    site: int
    z: Array
    theta: Array


@dataclass(frozen=True)
class Evaluation:
    """What the oracle has answered at one z."""

    z: Array
    values: NodeTable = field(default_factory=NodeTable)  # (lines, q), as `Reading` makes them.
    jacobians: NodeTable = field(default_factory=NodeTable)  # (lines, q, all parameters), as a simulator returns them.


class Evaluations:
    def __init__(self, problem: Problem, space: Space, reading: Reading, sites: Sites) -> None:
        self.problem, self.space, self.reading, self.sites = problem, space, reading, sites
        self.rounding = Rounding()
        self.reason = ""  # The next rounds carry this to the progress display.
        self._table: dict[bytes, Evaluation] = {}  # The last one was used last.

    def __getitem__(self, z: Array) -> Evaluation:
        return self._table.get(z.tobytes()) or Evaluation(z)

    def __iter__(self) -> Iterator[Evaluation]:
        return iter(self._table.values())

    def values(self, ids: Indices, z: Array) -> Array:
        return self[z].values[self.sites.lines(ids)]

    def called(self, z: Array) -> Indices:
        """The sites that have values at z."""
        return np.unique(self.sites.owners(self[z].values.lines))

    def fetch(self, needs: Sequence[Need]) -> Asking[None]:
        """Make in one round those of these calls that are new. Raises EvaluationFailed."""
        by_z: dict[bytes, Need] = {}
        for ids, z in needs:
            key = z.tobytes()
            self._table[key] = self._table.pop(key, Evaluation(z))
            new = ids[~self._table[key].values.holds(self.sites.line_start[ids])]
            if len(new):
                by_z[key] = np.union1d(new, by_z.get(key, (new,))[0]), z
        if by_z:
            ids = np.concatenate([ids for ids, _ in by_z.values()])
            index = np.repeat(np.arange(len(by_z)), [len(ids) for ids, _ in by_z.values()])
            points = [z for _, z in by_z.values()]
            along = (
                None if self.sites.along is None else tuple(self.sites.along[each] for each in self.sites.family[ids])
            )
            thetas = np.array([self.space.theta(z) for z in points])
            calls = Calls(self.sites.x[ids], thetas, index, along, needs_all=True, reason=self.reason)
            if failures := self._store(calls, (yield calls), ids, points):
                call = min(failures, key=lambda call: (failures[call].kind == "skipped", call))
                theta = thetas[index[call]]
                error = EvaluationFailed(describe_failure(self.problem, self.sites, ids[call], theta, failures[call]))
                error.site, error.z, error.theta = ids[call], points[index[call]], theta
                raise error

    def succeeds(self, needs: Sequence[Need]) -> Asking[bool]:
        """As `fetch`, for calls that the fit can do without."""
        try:
            yield from self.fetch(needs)
        except EvaluationFailed:
            return False
        return True

    def adopt(self, earlier: Iterable[tuple[Calls, Replies]]) -> None:
        """Take in the calls of earlier fits, as far as they lie at this fit's sites and within its space."""
        known: dict[bytes, int] = {}
        for calls, replies in earlier:
            steps = self.sites.along
            known = known or {
                x.tobytes() + (b"" if steps is None else steps[family].tobytes()): site
                for site, (x, family) in enumerate(zip(self.sites.x, self.sites.family, strict=True))
            }
            keys = (x.tobytes() + (calls.along[i].tobytes() if calls.along else b"") for i, x in enumerate(calls.x))
            ids, points = np.array([known.get(key, -1) for key in keys]), list(map(self.space.find, calls.thetas))
            self._store(calls, replies, ids, points)
            self.trim()

    def trim(self, kept: int = KEPT_NUMBERS) -> None:
        """Bound the memory. What is dropped is fetched again if it is ever needed."""
        sizes = np.cumsum(
            [each.values.data.size + each.jacobians.data.size + 100 for each in reversed(self._table.values())]
        )
        for key in list(self._table)[: np.count_nonzero(sizes[2:] > kept)]:
            del self._table[key]

    def _store(
        self, calls: Calls, replies: Replies, ids: Indices, points: Sequence[Array | None]
    ) -> dict[int, Failure]:
        """Keep the calls that succeeded, and return the failures of the others."""
        owner = np.repeat(np.arange(len(calls)), np.diff(calls.offsets))
        failures = failures_in(self.problem, self.reading, calls, replies)
        good = ids >= 0
        good[list(failures)] = False
        order = np.flatnonzero(good[owner])
        order = order[np.argsort(calls.theta_index[owner[order]], kind="stable")]
        for lines in (
            np.split(order, np.flatnonzero(np.diff(calls.theta_index[owner[order]])) + 1) if len(order) else ()
        ):
            if (z := points[calls.theta_index[owner[lines[0]]]]) is not None:
                before, at = (
                    self._table.pop(z.tobytes(), Evaluation(z)),
                    self.sites.lines(ids[np.unique(owner[lines])]),
                )
                jacobians = (
                    before.jacobians
                    if replies.jacobians is None
                    else before.jacobians.plus(at, replies.jacobians[lines])
                )
                values = before.values.plus(at, self.reading.read(replies.values[lines], z))
                self._table[z.tobytes()] = Evaluation(z, values, jacobians)
        self.rounding = self.rounding if failures else self.rounding.after(replies.values)
        return failures


def failures_in(problem: Problem, reading: Reading, calls: Calls, replies: Replies) -> dict[int, Failure]:
    """By their positions, the calls that failed or gave a value that the fit cannot take."""
    values, offsets = replies.values, calls.offsets
    refused, failures = ~(np.abs(values) < LARGEST) | reading.refuses(values), {}
    for line in np.flatnonzero(refused.any(axis=1)):
        column = refused[line].argmax()
        name, value = problem.outputs[column] if problem.outputs else f"number {column}", values[line, column]
        why = "the loss or the transform cannot take" if abs(value) < LARGEST else f"is not below {LARGEST:g} in size"
        call = int(np.searchsorted(offsets, line, "right")) - 1
        failures[call] = Failure("invalid", f"It returned {value} for {name}, which {why}.")
    return failures | dict(replies.failures)


def describe_failure(problem: Problem, sites: Sites, site: int, theta: Array, failure: Failure) -> str:
    rows, numbers = sites.rows[sites.row_span(site, site + 1)], problem.row_numbers
    place = f"row {rows.min() if numbers is None else numbers[rows.min()]}" if len(rows) else "a node of the grid"
    x, values = _listed(problem.inputs, sites.x[site]), _listed([entry.name for entry in problem.parameters], theta)
    return f"The oracle failed at {place}.\n  x: {x}\n  theta: {values}\n{failure.message}"


def _listed(names: Sequence[str], values: Array) -> str:
    pairs = [f"{name} = {value!r}" for name, value in zip(names[:NAMED_VALUES], values.tolist(), strict=False)]
    return ", ".join(pairs) + (", ..." if len(names) > NAMED_VALUES else "")
