"""An interpolant that grows: it asks for nodes where its error costs most, and learns from their values."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from lpigd_dist.calls import Array, Indices
from lpigd_dist.solver.surrogate.cell import Cell, first_cell, least_nodes, relearned
from lpigd_dist.solver.surrogate.piecewise import Moments, NoiseAt, Piecewise, Scaling
from lpigd_dist.solver.surrogate.refinement import Candidates, Indicator, PendingCell
from lpigd_dist.solver.surrogate.region import Region
from lpigd_dist.solver.surrogate.regression import narrowed
from lpigd_dist.solver.surrogate.sites import EMPTY, Sites
from lpigd_dist.solver.surrogate.table import NodeTable
from lpigd_dist.solver.tuning import TUNING


class Interpolant:
    """`piecewise` changes only in `learn`, so values at two thetas can be compared while nodes are pending."""

    def __init__(self, sites: Sites, first_nodes: int, eagerness: float, rng: np.random.Generator) -> None:
        """Ask for `first_nodes` in each family, or as many as a plane needs. A small family is exact from the start."""
        self.sites, self._eagerness, self._rng = sites, eagerness, rng
        self._cells: list[PendingCell] = []
        self.rough = False  # A cell has been cut.
        self.sharp = False  # A kink or a jump has been seen.
        order, exact = np.argsort(sites.family, kind="stable"), [EMPTY]
        for members in np.split(order, np.flatnonzero(np.diff(sites.family[order])) + 1):
            region, few = Region(sites, members), TUNING.nearly_all / 2 * len(members)
            count = first_nodes if few <= first_nodes else max(first_nodes, least_nodes(region))
            if few <= count:
                exact.append(members)
            else:
                self._cells.append(each := PendingCell(first_cell(region, count)))
                each.add(self._least_known(each.cell, count - 1))
        self.piecewise = Piecewise(sites, (), np.sort(np.concatenate(exact)))

    @property
    def wanted(self) -> Indices:
        """The nodes, pending ones included."""
        parts = [self.piecewise.exact]
        for each in self._cells:
            parts += [each.cell.region.members] if each.nearly_all else [each.cell.nodes, each.pending]
        return np.unique(np.concatenate(parts))

    @property
    def pending(self) -> bool:
        return any(len(each.pending) or each.nearly_all for each in self._cells)

    def include(self, ids: Indices, replacing: bool = False) -> None:
        """Take these sites as nodes. With `replacing`, enough of them stand in for a new cell's first nodes."""
        for index, each in enumerate(self._cells if replacing else ()):
            if len(given := each.cell.region.among(ids)) > len(each.pending):
                self._cells[index] = PendingCell(replace(each.cell, nodes=given[:1]))
        for each in self._cells:
            each.add(each.cell.region.among(ids))

    def learn(self, table: NodeTable, scale: Scaling, noise: NoiseAt) -> None:
        """Fit the cells to the values of `wanted`."""
        learnt, exact = [], [self.piecewise.exact]
        for each in self._cells:
            cell, new = each.cell, each.pending
            if each.nearly_all:
                exact.append(cell.region.members)
                continue
            nodes = np.r_[cell.nodes, new]
            values, surprise = narrowed(self._scaled(table, nodes, scale)), cell.surprise
            if len(new) and len(cell.nodes) > 1:
                missed, expected = cell.misses(new, values)
                surprise = float(max(np.sqrt(np.mean(missed / expected)), 1.0))
            # Nodes that come all at once are learnt in stages, since each stage starts from the last one's shape.
            for count in (len(nodes) // 4, len(nodes) // 2) if len(cell.nodes) == 1 else ():
                if (
                    count > least_nodes(cell.region)
                    and len(staged := relearned(cell, nodes[:count], values[:count], noise(nodes), 1.0)) == 1
                ):
                    (cell,) = staged
            parts = relearned(cell, nodes, values, noise(nodes), surprise)
            self.rough |= len(parts) > 1
            validated = each.validated and len(parts) == 1 and (surprise < TUNING.surprising or not len(new))
            learnt += [PendingCell(part, validated, self.sharp and len(parts) == 1) for part in parts]
        self._cells = learnt
        for each in learnt:  # A cell that was split off by a discrete value has too few nodes to judge itself.
            if (lacking := least_nodes(each.cell.region) - len(each.cell.nodes)) > 1:
                each.add(self._least_known(each.cell, lacking))
        self.piecewise = Piecewise(self.sites, tuple(each.cell for each in learnt), np.sort(np.concatenate(exact)))

    def indicators(self, table: NodeTable, scale: Scaling, moments: Moments, whiten: Array) -> list[Indicator]:
        """What each cell's error does to a sum over rows. `whiten` (b, any) brings that sum to standard errors."""
        indicators = []
        for cell, first, second in zip(self.piecewise.cells, moments.first, moments.second, strict=False):
            scaled = scale(self.piecewise.at_nodes(table, cell.nodes))
            nodes, lines, q, columns = scaled.shape
            if not isinstance(first, np.ndarray) or not columns:
                indicators.append(Indicator.pointwise(cell, 0.0))
                continue
            amplitudes = cell.amplitudes(scaled.reshape(nodes, -1)).reshape(nodes, lines * q, -1)
            by_output = np.sum(amplitudes**2, axis=(0, 2)).reshape(lines, q).mean(axis=0)
            mixed = narrowed(amplitudes.transpose(1, 0, 2).reshape(lines * q, -1))
            goal = (first.reshape(len(first), lines * q, -1) @ whiten).transpose(0, 2, 1) @ mixed
            indicators.append(
                Indicator(cell, goal.reshape(len(first), -1), float(exposure(second, whiten) @ by_output))
            )
        return indicators

    def pointwise_indicators(self, table: NodeTable, scale: Scaling) -> list[Indicator]:
        """Each cell's squared error, summed over its lines."""
        cells = self.piecewise.cells
        sizes = (np.sum(cell.amplitudes(self._scaled(table, cell.nodes, scale)) ** 2) for cell in cells)
        return [Indicator.pointwise(cell, size * len(cell.region)) for cell, size in zip(cells, sizes, strict=True)]

    def candidates(
        self, indicators: Sequence[Indicator], calls: float, paid: Indices, growth: float
    ) -> list[Candidates]:
        """Each cell's further nodes. One costs `calls`, and one call less if it is among the `paid`."""
        found = []
        for each, indicator in zip(self._cells, indicators, strict=True):
            if indicator.variance > 0 and not each.nearly_all:
                bonus = np.where(np.isin(each.cell.region.candidates, paid), calls / max(calls - 1, 0.5), 1.0)
                room = max(min(int(growth * len(each.cell.nodes)), TUNING.most_cell_nodes * 3 // 4), 2)
                picks = indicator.picks(each.pending, bonus, self._rng)
                found.append(Candidates(each, picks, indicator.variance, calls, room))
        return found

    @property
    def validated(self) -> bool:
        return all(each.validated for each in self._cells)

    def add_validation_nodes(self, least: int) -> None:
        """Each cell that is not yet validated asks for its least known sites, and for some at random."""
        for each in (each for each in self._cells if not each.validated):
            cell = each.cell
            count = max(int(TUNING.validated_share * len(cell.nodes)) * (not self.sharp), -(-least // len(self._cells)))
            each.add(self._least_known(cell, count // 2))
            others = np.setdiff1d(cell.region.candidates[: cell.region.sampled], np.r_[cell.nodes, each.pending])
            each.add(self._rng.permutation(others)[: count - count // 2])

    def validation_points(self, rough: bool) -> Indices:
        """Sites to `check` in the cells that are not yet validated, which then count as validated.

        If the oracle is rough these are the corners of each cell's hull, because a straight kink that enters a cell
        cuts a corner off, however thin the sliver.
        """
        most, found = TUNING.sharp_corners if self.sharp else TUNING.corners, [EMPTY]
        for each in (each for each in self._cells if not each.validated):
            found.append(each.cell.region.corners(most) if rough else self._least_known(each.cell, 1))
            each.validated = True
        return np.setdiff1d(np.concatenate(found), self.wanted)

    def check(self, table: NodeTable, scale: Scaling, least_miss: float) -> Array:
        """Compare with the table's values at sites that are not nodes, and ask for the worst of those as nodes.

        Returns by how many predicted standard deviations each cell misses. A miss below `least_miss` does not count.
        """
        ids, ratios = np.setdiff1d(self.sites.owners(table.lines), self.piecewise.nodes), np.ones(len(self._cells))
        for index, each in enumerate(self._cells if len(ids) else ()):
            if len(others := each.cell.region.among(ids)):
                values = self._scaled(table, np.r_[each.cell.nodes, others], scale)
                missed, expected = each.cell.misses(others, values)
                lines = len(self.sites.lines(others[:1]))
                misses = np.sqrt(missed / (expected + lines * (least_miss / TUNING.stray_miss) ** 2))
                ratios[index] = np.sqrt(np.mean(misses**2))
                worst = np.argsort(-misses)[: round(TUNING.validation_nodes ** (1 + self._eagerness))]
                each.add(others[worst][misses[worst] > TUNING.stray_miss])
                if np.any((missed > TUNING.sharp_miss**2 * expected) & (misses > TUNING.stray_miss)):
                    self.sharpen()
        return np.clip(ratios, 1.0, TUNING.surprising)

    def sharpen(self) -> None:
        if not self.sharp:
            self.rough = self.sharp = True
            self.forget_validation()

    def forget_validation(self) -> None:
        for each in self._cells:
            each.validated = False

    def _scaled(self, table: NodeTable, ids: Indices, scale: Scaling) -> Array:
        return scale(self.piecewise.at_nodes(table, ids)).reshape(len(ids), -1)

    def _least_known(self, cell: Cell, count: int) -> Indices:
        """Sites where the cell is least sure of itself, which reach into its corners."""
        picks = Indicator.pointwise(cell, 0.0).picks(EMPTY, 1.0, self._rng)
        return np.array([site for _, site in islice(picks, count)], np.intp)


def exposure(second: Array | float, whiten: Array) -> Array:
    """(q,): the squared, whitened sensitivity to each output, summed over lines."""
    return np.sum((second @ whiten) * whiten, axis=(1, 2)) if isinstance(second, np.ndarray) else np.zeros(1)
