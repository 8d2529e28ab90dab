"""An interpolant that grows: it asks for nodes where its error costs most, and learns from their values."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from lpigd_dist.calls import Array, Indices
from lpigd_dist.interpolation.cell import Cell, Stake, first_cell, least_nodes, relearned
from lpigd_dist.interpolation.market import Offer, Pace
from lpigd_dist.interpolation.patchwork import Moments, Patchwork, Scale
from lpigd_dist.interpolation.plot import Plot
from lpigd_dist.interpolation.region import Region
from lpigd_dist.interpolation.regression import narrowed
from lpigd_dist.interpolation.sites import EMPTY, Sites
from lpigd_dist.interpolation.table import Table

FEW_SITES = 3  # a family with no more than this many times its first nodes is exact from the start
MOST_NEW = 300  # nodes of a cell in one round, as its regression costs nodes³
CORNERED = 30  # sites
AUDIT_SHARE = 0.12  # of a cell's nodes
# Misses, in predicted standard deviations:
FAILED_AUDIT = 3.0  # of new nodes on average, that voids a cell's audit
STRAY = 4.0  # at one site, that makes it a node
SHARP = 100.0  # at one site, that only a kink or a jump explains
CORNERS, SHARP_CORNERS = 24, 120  # of one cell in an audit, before and after a kink has been seen
FINE_LAYERS = 3


class Interpolant:
    """`patchwork` changes only in `learn`, so values at two thetas can be compared while nodes are pending."""

    def __init__(self, sites: Sites, first_nodes: int, pace: Pace, rng: np.random.Generator) -> None:
        """Ask for `first_nodes` in each family, or as many as a plane needs."""
        self.sites, self._pace, self._rng = sites, pace, rng
        self._plots: list[Plot] = []
        self.rough = False  # a cell has been cut
        self.sharp = False  # a kink or a jump has been seen
        self.cornered = False  # cuts have closed in on a few sites, as they do on a kink that no audit has met
        order, exact = np.argsort(sites.family, kind="stable"), [EMPTY]
        for members in np.split(order, np.flatnonzero(np.diff(sites.family[order])) + 1):
            region = Region(sites, members)
            count = first_nodes if len(members) <= FEW_SITES * first_nodes else max(first_nodes, least_nodes(region))
            if len(members) <= FEW_SITES * count:
                exact.append(members)
            else:
                self._plots.append(plot := Plot(first_cell(region, count)))
                plot.add(self._least_known(plot.cell, count - 1))
        self.patchwork = Patchwork(sites, (), np.sort(np.concatenate(exact)))

    @property
    def wanted(self) -> Indices:
        """The nodes, pending ones included."""
        parts = [self.patchwork.exact]
        for plot in self._plots:
            parts += [plot.cell.region.members] if plot.nearly_all else [plot.cell.nodes, plot.pending]
        return np.unique(np.concatenate(parts))

    @property
    def pending(self) -> bool:
        return any(len(plot.pending) or plot.nearly_all for plot in self._plots)

    def include(self, ids: Indices) -> None:
        """Take as nodes sites whose values are paid for anyway."""
        for plot in self._plots:
            plot.add(plot.cell.region.among(ids))

    def learn(self, table: Table, scale: Scale, noise: float) -> None:
        """Fit the cells to the values of `wanted`. `noise` is the norm of the noise in one scaled line."""
        plots, exact = [], [self.patchwork.exact]
        for plot in self._plots:
            cell, new = plot.cell, plot.pending
            if plot.nearly_all:
                exact.append(cell.region.members)
                self.cornered |= self.rough and len(cell.region) <= CORNERED
                continue
            nodes = np.r_[cell.nodes, new]
            scaled = scale(self.patchwork.at_nodes(table, nodes))
            values, surprise = narrowed(scaled.reshape(len(nodes), -1)), cell.surprise
            if len(new) and len(cell.nodes) > 1:
                missed, expected = cell.misses(new, values)
                surprise = float(max(np.sqrt(np.mean(missed / expected)), 1.0))
            cells = relearned(cell, nodes, values, noise * np.sqrt(scaled.shape[1]), surprise)
            self.rough |= len(cells) > 1
            audited = plot.audited and len(cells) == 1 and (surprise < FAILED_AUDIT or not len(new))
            plots += [Plot(part, audited, self.sharp and len(cells) == 1) for part in cells]
        self._plots = plots
        self.patchwork = Patchwork(self.sites, tuple(plot.cell for plot in plots), np.sort(np.concatenate(exact)))

    def stakes(self, table: Table, scale: Scale, moments: Moments, whiten: Array) -> list[Stake]:
        """What each cell's error costs. `whiten` (b, any) brings the sensitivity to the tolerance's unit."""
        stakes = []
        for cell, first, second in zip(self.patchwork.cells, moments.first, moments.second, strict=False):
            scaled = scale(self.patchwork.at_nodes(table, cell.nodes))
            nodes, lines, q, columns = scaled.shape
            if not isinstance(first, np.ndarray) or not columns:
                stakes.append(Stake.pointwise(cell, 0.0))
                continue
            amplitudes = cell.amplitudes(scaled.reshape(nodes, -1)).reshape(nodes, lines * q, -1)
            by_output = np.sum(amplitudes**2, axis=(0, 2)).reshape(lines, q).mean(axis=0)
            mixed = narrowed(amplitudes.transpose(1, 0, 2).reshape(lines * q, -1))
            goal = (first.reshape(len(first), lines * q, -1) @ whiten).transpose(0, 2, 1) @ mixed
            stakes.append(Stake(cell, goal.reshape(len(first), -1), float(exposure(second, whiten) @ by_output)))
        return stakes

    def plain_stakes(self, table: Table, scale: Scale) -> list[Stake]:
        """Each cell's squared error, summed over its lines."""
        stakes = []
        for cell in self.patchwork.cells:
            values = scale(self.patchwork.at_nodes(table, cell.nodes)).reshape(len(cell.nodes), -1)
            stakes.append(Stake.pointwise(cell, float(np.sum(cell.amplitudes(values) ** 2)) * len(cell.region)))
        return stakes

    def offers(self, stakes: Sequence[Stake], price: float, paid: Indices, growth: float) -> list[Offer]:
        """Each cell's further nodes. One costs `price` calls, and one call less if it is among the `paid`."""
        offers = []
        for plot, stake in zip(self._plots, stakes, strict=True):
            if stake.cost > 0 and not plot.nearly_all:
                bonus = np.where(np.isin(plot.cell.region.candidates, paid), price / max(price - 1, 0.5), 1.0)
                room = max(min(int(growth * len(plot.cell.nodes)), MOST_NEW), 2)
                offers.append(Offer(plot, stake.picks(plot.pending, bonus, self._rng), stake.cost, price, room))
        return offers

    def audit(self, least: int, suspects: Indices, rough: bool, fine: bool = False) -> tuple[Indices, Indices]:
        """Ask, in each cell not yet audited, for new nodes: the least known sites, and some at random.

        Returns them, and the `witnesses`.
        """
        waiting, before = [plot for plot in self._plots if not plot.audited], self.wanted
        for plot in waiting:
            cell = plot.cell
            count = max(0 if self.sharp else int(AUDIT_SHARE * len(cell.nodes)), -(-least // len(self._plots)))
            plot.add(self._least_known(cell, count // 2))
            others = np.setdiff1d(cell.region.candidates[: cell.region.sampled], np.r_[cell.nodes, plot.pending])
            plot.add(self._rng.permutation(others)[: count - count // 2])
        if waiting:
            self.include(suspects)
        return np.setdiff1d(self.wanted, before), self.witnesses(rough, fine)

    def witnesses(self, rough: bool, fine: bool) -> Indices:
        """Sites to `check` in the cells not yet audited, which then count as audited.

        If the oracle is rough these are the corners of each cell's hull: a kink that enters a cell cuts one off,
        however thin the sliver. A curved one can pass between corners, so a `fine` audit goes some layers deeper.
        """
        waiting = [plot for plot in self._plots if not plot.audited]
        for plot in waiting:
            plot.audited = True
        most, layers = SHARP_CORNERS if self.sharp else CORNERS, FINE_LAYERS if self.sharp and fine else 1
        found = [
            plot.cell.region.corners(most, layers) if rough else self._least_known(plot.cell, 1) for plot in waiting
        ]
        return np.setdiff1d(np.concatenate([EMPTY, *found]).astype(np.intp), self.wanted)

    def check(self, table: Table, found: Table, scale: Scale, least_miss: float) -> Array:
        """Compare with values `found` at sites that are not nodes, and ask for the worst of them as nodes.

        Returns by how many predicted standard deviations each cell misses. One below `least_miss` is no miss.
        """
        cells, ids = self.patchwork, np.unique(self.sites.owners(found.lines))
        ids, ratios = np.setdiff1d(ids, cells.nodes), np.ones(len(cells.cells))
        for index, plot in enumerate(self._plots if len(ids) else ()):
            if len(others := plot.cell.region.among(ids)):
                values = scale(np.concatenate([cells.at_nodes(table, plot.cell.nodes), cells.at_nodes(found, others)]))
                missed, expected = plot.cell.misses(others, values.reshape(len(values), -1))
                least = least_miss**2 * values.shape[1]
                misses = np.sqrt(missed / (expected + least / STRAY**2))
                ratios[index] = np.sqrt(np.mean(misses**2))
                worst = np.argsort(-misses)[: self._pace.strays]
                plot.add(others[worst][misses[worst] > STRAY])
                if np.any((missed > SHARP**2 * expected) & (misses > STRAY)):
                    self.sharpen()
        return np.clip(ratios, 1.0, FAILED_AUDIT)

    def sharpen(self) -> None:
        if not self.sharp:
            self.rough = self.sharp = True
            self.forget_audits()

    def forget_audits(self) -> None:
        for plot in self._plots:
            plot.audited = False

    def _least_known(self, cell: Cell, count: int) -> list[int]:
        """Sites where the cell is least sure of itself, which reach into its corners."""
        return [site for _, site in islice(Stake.pointwise(cell, 0.0).picks(EMPTY, 1.0, self._rng), count)]


def exposure(second: Array | float, whiten: Array) -> Array:
    """(q,): the squared, whitened sensitivity to each output, summed over lines."""
    return np.sum((second @ whiten) * whiten, axis=(1, 2)) if isinstance(second, np.ndarray) else np.zeros(1)
