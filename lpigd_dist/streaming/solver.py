"""A solver that streams its table, and begins again on all rows at once where a sample cannot stand for them."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import psutil

from lpigd_dist.calls import Array, Calls, Replies
from lpigd_dist.errors import WorkerError
from lpigd_dist.failed_rows.solver import RowDroppingSolver
from lpigd_dist.shards import ShardRunner
from lpigd_dist.solver.asking import Asking
from lpigd_dist.solver.driver import Solver, Steps
from lpigd_dist.solver.evaluations import EvaluationFailed
from lpigd_dist.solver.fit.least_squares import LeastSquares
from lpigd_dist.solver.fit.objective import Iterate, Objective
from lpigd_dist.solver.inference.solution import Evidence
from lpigd_dist.solver.optimize.models import Quadratic
from lpigd_dist.solver.optimize.protocol import Optimizer
from lpigd_dist.solver.problem import FittedShards, Method, Problem, Solution
from lpigd_dist.streaming.surrogate import StreamedSimulator
from lpigd_dist.streaming.survey import held_table
from lpigd_dist.streaming.table import NeedsEveryRow, Table, held_shards, joined
from lpigd_dist.streaming.weights import StreamedEvidence

ROW_BYTES, COLUMN_BYTES = 120, 24  # A fit with every row as a site takes about this much for a row, and for a number.


class StreamedLeastSquares(LeastSquares):
    _has_widened = False

    def look(self) -> Asking[Iterate[Quadratic]]:
        """Fresh derivatives come before the first pass over all rows, since stale ones take several more steps."""
        if self.near and not self._has_widened:
            self._has_widened = True
            yield from self.relinearise(self.tolerance() * np.sqrt(self.iterate.weights.share))
        return (yield from super().look())


class SampleSolver(Solver):
    """Its problem is the table's sample."""

    def __init__(self, table: Table, *arguments: Any) -> None:
        self._table = table
        self._concluded: StreamedEvidence | None = None
        super().__init__(*arguments)

    def steps(self) -> Steps:
        try:
            yield from super().steps()
            if not self._conclude():
                self._surrogate.passes.updates, self._ending, self._concluded = False, None, None
                self._ending = yield from self._reporting(self._leader.search.run())
                self._conclude()
        except EvaluationFailed as error:
            if (row := self._surrogate.row_numbers.get(error.site)) is not None:  # Such a site has no row of its own.
                error.args = (f"The oracle failed at row {row}.\n" + str(error).partition("\n")[2],)
            raise

    def solution(self) -> Solution:
        return replace(super().solution(), fitted_shards=self._concluded.fitted_shards if self._concluded else None)

    def _conclude(self) -> bool:
        """Make the last pass. False if it shows that updates have led to an answer beyond the tolerance."""
        search = self._leader.search
        evidence, iterate = search.objective.evidence(), search.objective.iterate
        assert isinstance(evidence, StreamedEvidence) and self._ending
        self._concluded = evidence
        search.iterate = replace(
            iterate, remaining=np.hypot(iterate.remaining, iterate.flatness * evidence.update_error)
        )
        if self._ending.status != "converged":
            return not evidence.update_error > search.objective.tolerance()
        return search.iterate.estimate <= max(search.objective.tolerance(), iterate.estimate)

    def _objective(self, start: Array, optimizer: Optimizer) -> Objective:
        assert self._outputs
        objective = StreamedLeastSquares(self._setting, self._outputs, start, optimizer.quadratic)
        objective.surrogate = self._surrogate = StreamedSimulator(self._setting, self._outputs.measured, self._table)
        return objective

    def _evidence(self, objective: Objective) -> Evidence:
        """A fit that is stopped does not wait for a pass over files, which may take minutes."""
        if self._concluded:
            return self._concluded
        with suppress(NeedsEveryRow):
            if self._table.whole:
                return objective.evidence()
        iterate = objective.iterate
        return Evidence(iterate.answer, self._surrogate.sites.x[iterate.weights.nodes], loss=iterate.mean_loss)


class StreamedSolver(RowDroppingSolver):
    def __init__(
        self,
        problem: Problem,
        method: Method,
        width: int = 1,
        shards: ShardRunner | None = None,
        earlier: Iterable[tuple[Calls, Replies]] = (),
        paths: Iterable[tuple[Array, Array]] = (),
        table: Table | None = None,
    ) -> None:
        """With a `table`, the problem holds its sample. Without one it holds all rows."""
        self._table = table or held_table(problem, method.seed)
        super().__init__(problem if table else self._table.sample, method, width, shards, earlier, paths)

    def steps(self) -> Steps:
        try:
            yield from super().steps()
            return
        except NeedsEveryRow as need:
            whole = self._table.whole or self._read_whole(str(need))
        earlier, theta = chain(self._earlier, self._history.for_solver), self._theta
        super().__init__(whole.started_at(theta), self._method, self._width, self._shards, earlier, [(theta, theta)])
        yield from super().steps()

    def solution(self) -> Solution:
        solution, problem = super().solution(), self._problem
        if problem.population or self._table.whole or solution.fitted is None:
            return solution
        assert problem.row_numbers is not None and self._table.sample.row_numbers is not None
        sample = solution.fitted[np.searchsorted(problem.row_numbers, self._table.sample.row_numbers)]
        return replace(solution, fitted_shards=FittedShards(sample, partial(_in_shards, problem, solution.fitted)))

    def _new_solver(
        self, problem: Problem, earlier: Iterable[tuple[Calls, Replies]], paths: Iterable[tuple[Array, Array]]
    ) -> Solver:
        if problem.population is None:
            return super()._new_solver(problem, earlier, paths)
        return SampleSolver(self._table, problem, self._method, self._width, self._shards, earlier, paths)

    def _read_whole(self, reason: str) -> Problem:
        table, columns = self._table, len(self._problem.inputs) + len(self._problem.outputs)
        needed, free = table.population.rows * (ROW_BYTES + COLUMN_BYTES * columns), psutil.virtual_memory().available
        if needed > free:
            raise WorkerError(
                f"This fit cannot stream its rows, because {reason}. It needs them all in memory, which takes about "
                f"{needed / 2**30:.0f} GiB where {free / 2**30:.0f} are free. Use a larger machine, or fewer rows "
                "(where in [data])."
            )
        return replace(self._problem, population=None, **joined([shard.read() for shard in table.shards]).by_row)


def _in_shards(problem: Problem, fitted: Array) -> Iterator[tuple[Problem, Array]]:
    start = 0
    for shard in held_shards(problem):
        yield shard.problem, fitted[start : (start := start + len(shard.problem.x))]
