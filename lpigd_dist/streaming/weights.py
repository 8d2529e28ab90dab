"""Weights that sum over the sample while a fit finds its way, and then over every shard."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from lpigd_dist.calls import Array
from lpigd_dist.solver.inference.log_likelihood import squared_error
from lpigd_dist.solver.inference.robust import Influences
from lpigd_dist.solver.inference.simulator import FinalSums, Summed, final_axes, summed_evidence
from lpigd_dist.solver.inference.solution import Evidence, influence_targets
from lpigd_dist.solver.losses.likelihood import Likelihood, Sums
from lpigd_dist.solver.losses.scale import ScaleRule
from lpigd_dist.solver.problem import FittedShards, Problem
from lpigd_dist.solver.setting import FitSetting
from lpigd_dist.solver.surrogate.protocol import SimulatorData
from lpigd_dist.solver.surrogate.table import NodeTable
from lpigd_dist.solver.surrogate.weights import Sensitivities, SimulatorCellWeights
from lpigd_dist.streaming.passes import Coverage, Linearised, conclude_shard, sum_shard
from lpigd_dist.streaming.routing import Interpolated, Routes
from lpigd_dist.streaming.table import Table
from lpigd_dist.streaming.update import Pass

MOST_FITTED = 2**25  # More fitted values of a table that is not in memory go only to their file.
UPDATE_SHARE = 0.25  # An update may err by this share of the tolerance.


@dataclass(frozen=True)
class StreamedSensitivities(Sensitivities):
    """Its residuals are those of the sample."""

    found: Pass


@dataclass(frozen=True)
class StreamedEvidence(Evidence):
    fitted_shards: FittedShards | None = None
    update_error: float = 0.0  # The last sums, if they were an update, have missed by this many standard errors.


class Passes:
    """A fit's sums over all rows. It makes a pass only where an update of the last one would not do."""

    def __init__(self, table: Table, setting: FitSetting) -> None:
        self.table, self.runner, self._setting = table, setting.shards, setting
        self.last: Pass | None = None
        self.updates = True

    def summed(self, model: Linearised, is_trial: bool) -> Pass:
        """A trial step only steers, and has to be summed in the same way as the point that it is compared with."""
        p = len(self._setting.space)
        if self.updates and self.last and self.last.can_update(model):
            found = self.last.updated(model, self.table, p)
            if is_trial or found.error < UPDATE_SHARE * self._setting.method.tolerance:
                return found
        parts, *covered = zip(*self.table.map(self.runner, partial(sum_shard, model, p * (not is_trial))), strict=True)
        of_values, of_columns = map(Coverage.total, covered)
        found = Pass(model, Sums.total(parts), of_values, of_columns)
        self.last = self.last if is_trial else found
        return found


@dataclass(frozen=True)
class StreamedWeights(SimulatorCellWeights):
    passes: Passes
    is_wide: bool  # Sums are over all rows.

    @property
    def share(self) -> float:
        return 1.0 if self.is_wide else len(self.measured.y) / self.passes.table.population.rows

    def reduce(self, values: NodeTable, columns: NodeTable, likelihood: Likelihood, move: Array | None = None) -> Sums:
        if not self.is_wide:
            return super().reduce(values, columns, likelihood, move)
        model = self._linearised(values, columns, likelihood, move)
        if move is not None or not self.parameters:
            return self.passes.summed(model, is_trial=True).sums
        found = self.passes.summed(model, is_trial=False)
        residuals = super().reduce(values, columns, likelihood).detail.residuals
        detail = StreamedSensitivities(found.of_values.moments, found.of_columns.moments, residuals, found)
        return replace(found.sums, detail=detail)

    def evidence(
        self, setting: FitSetting, summed: Summed, rule: ScaleRule, data: SimulatorData, z: Array, nodes: Array
    ) -> Evidence:
        """The last pass, which is over all rows even if the fit has ended on the sample."""
        table, axes, move = self.passes.table, final_axes(setting, summed, z), z - summed.model.z
        rows = table.population.rows
        model = self._linearised(data.values, data.jacobians, summed.likelihood, move)
        targets, outputs = influence_targets(setting.space.free(z), *axes), len(summed.likelihood.scale)
        fitted = np.empty((rows, outputs)) if table.whole or rows * outputs <= MOST_FITTED else None
        work = partial(conclude_shard, model, rows, axes[1].whiten, targets, fitted is not None)
        influences, sums = Influences(rows, None, targets), []
        misses, counts, gradient = np.zeros((2, outputs)), np.zeros(len(self.cells.cells)), np.zeros(len(targets))
        for start, part in zip(table.starts, table.map(self.passes.runner, work), strict=True):
            influences.absorb(part.influences)
            sums.append(part.sums)
            misses, counts, gradient = misses + part.misses, counts + part.counts, gradient + part.gradient
            if fitted is not None and part.fitted is not None:
                fitted[start : start + len(part.fitted)] = part.fitted
        squared = squared_error(self.cells, data.values, summed.importance, counts)
        found = summed_evidence(setting, summed, rule, z, nodes, axes, FinalSums.total(sums), squared)
        shards = (
            None if table.whole else FittedShards(model.fitted(table.sample), partial(_fitted_shards, table, model))
        )
        update_error = 0.0
        if self.is_wide and (last := summed.sums.detail.found) is not self.passes.last:
            root = last.sums.root[:, : len(z)]
            expected = (last.sums.gradient[: len(z)] + root @ move @ root) @ axes[1].whiten
            update_error = float(np.linalg.norm(gradient - expected))
        return StreamedEvidence(
            **vars(replace(found, fitted=fitted, influences=influences, misses=misses)),
            fitted_shards=shards,
            update_error=update_error,
        )

    @cached_property
    def routes(self) -> tuple[Routes, Routes]:
        return Routes.of(self.cells), Routes.of(self.jacobian_cells)

    def _linearised(
        self, values: NodeTable, columns: NodeTable, likelihood: Likelihood, move: Array | None
    ) -> Linearised:
        functions = map(Interpolated.of, (self.cells, self.jacobian_cells), self.routes, (values, columns))
        return Linearised(next(functions), next(functions), likelihood, move)


def _fitted_shards(table: Table, model: Linearised) -> Iterator[tuple[Problem, Array]]:
    for shard in table.shards:
        yield (rows := shard.read()), model.fitted(rows)
