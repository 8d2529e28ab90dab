"""Turns wishes for values at nodes into one round of calls, and the replies into tables."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from lpigd_dist.calls import Array, Calls, Failure, Indices, Replies
from lpigd_dist.errors import OracleError
from lpigd_dist.interpolation.sites import Sites
from lpigd_dist.interpolation.table import Table
from lpigd_dist.solver.problem import Problem
from lpigd_dist.solver.reducer import Link
from lpigd_dist.solver.space import Space

Outcome = TypeVar("Outcome")
Asking = Generator[Calls, Replies, Outcome]
Wish = tuple[Indices, Array]  # some sites, and a z

LARGEST = 1e100  # sums of squares of larger numbers overflow
NAMED_VALUES = 40  # a message lists no more parameters or inputs


class CallFailed(OracleError):
    """A call has failed for good. The solver may still get round it with a shorter step."""

    z: Array | None = None


@dataclass(frozen=True)
class Answer:
    values: Table  # (lines, q), linked
    slopes: Table | None  # (lines, q, p) in z, from a simulator that has them
    raw: Array  # the values as the oracle gave them


@dataclass
class Caller:
    problem: Problem
    space: Space
    link: Link | None = None  # None leaves the values as they are
    calls: int = 0

    def ask(self, sites: Sites, wishes: Sequence[Wish]) -> Asking[list[Answer]]:
        """One round. Raises CallFailed."""
        ids = np.concatenate([ids for ids, _ in wishes])
        if not len(ids):
            return [Answer(Table(), None, np.zeros(0)) for _ in wishes]
        points = [z for wished, z in wishes if len(wished)]
        thetas = np.array([self.space.theta(z) for z in points])
        index = np.repeat(np.arange(len(points)), [len(wished) for wished, _ in wishes if len(wished)])
        along = None if sites.along is None else tuple(sites.along[family] for family in sites.family[ids])
        calls = Calls(sites.x[ids], thetas, index, along, needs_all=True)
        self.calls += len(calls)
        replies = yield calls
        if found := self._failure(calls, replies):
            call, failure = found
            error = CallFailed(self._describe(sites, ids[call], calls, call, failure))
            error.z = points[index[call]]
            raise error
        answers, start = [], 0
        for wished, z in wishes:
            lines = sites.lines(wished)
            answers.append(self._answer(lines, z, replies, slice(start, start + len(lines))))
            start += len(lines)
        return answers

    def _answer(self, lines: Indices, z: Array, replies: Replies, part: slice) -> Answer:
        raw, slopes = replies.values[part], None
        if self.problem.y is None:
            return Answer(Table().plus(lines, raw[:, self.space.moving] * self.space.stretch(z)), None, raw)
        values, rate = self.link(raw) if self.link else (raw, np.ones_like(raw))
        if replies.jacobians is not None:
            jacobians = replies.jacobians[part][:, :, self.space.moving]
            slopes = Table().plus(lines, jacobians * self.space.stretch(z) * rate[:, :, None])
        return Answer(Table().plus(lines, values), slopes, raw)

    def _failure(self, calls: Calls, replies: Replies) -> tuple[int, Failure] | None:
        if replies.failures:
            return min(replies.failures.items(), key=lambda found: (found[1].kind == "skipped", found[0]))
        refused = ~(np.abs(replies.values) < LARGEST) | (self.link.refuses(replies.values) if self.link else False)
        if not refused.any():
            return None
        line, column = np.argwhere(refused)[0]
        name = self.problem.outputs[column] if self.problem.outputs else f"number {column}"
        value = replies.values[line, column]
        why = "the loss or the transform cannot take" if abs(value) < LARGEST else f"is not below {LARGEST:g} in size"
        reason = f"It returned {value} for {name}, which {why}."
        return int(np.searchsorted(calls.offsets, line, "right")) - 1, Failure("invalid", reason)

    def _describe(self, sites: Sites, site: int, calls: Calls, call: int, failure: Failure) -> str:
        x = _listed(self.problem.inputs, calls.x[call])
        theta = _listed([entry.name for entry in self.problem.parameters], calls.thetas[calls.theta_index[call]])
        return f"The oracle failed at {self._place(sites, site)}.\n  x: {x}\n  theta: {theta}\n{failure.message}"

    def _place(self, sites: Sites, site: int) -> str:
        rows = sites.rows[sites.row_span(site, site + 1)]
        if not len(rows):
            return "a node of the grid"
        return f"row {rows.min() if self.problem.row_numbers is None else self.problem.row_numbers[rows.min()]}"


def _listed(names: Sequence[str], values: Array) -> str:
    pairs = [f"{name} = {value!r}" for name, value in zip(names[:NAMED_VALUES], values.tolist(), strict=False)]
    return ", ".join(pairs) + (", ..." if len(names) > NAMED_VALUES else "")
