"""An interpolant that grows: it asks for nodes where its error costs most, and learns from their values."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from lpigd_dist.calls import Array, Indices
from lpigd_dist.interpolation.cell import Cell, Stake, first_cell, least_nodes, relearned
from lpigd_dist.interpolation.patchwork import Moments, Patchwork
from lpigd_dist.interpolation.region import SAMPLE, Region
from lpigd_dist.interpolation.sites import Sites
from lpigd_dist.interpolation.table import Table

NEARLY_ALL = 0.6  # a cell that needs this share of its sites takes them all, and is exact
FEW_SITES = 3  # a family with no more than this many times its first nodes is exact from the start
FAILED_AUDIT = 3.0  # a miss of this many predicted standard deviations voids a cell's audit
AUDIT_SHARE = 0.12  # of a cell's nodes
OUTRUN = 8.0  # no node is bought that gains this much less than one that has to wait for the next round

Scale = Callable[[Array], Array]  # (nodes, lines, ...) values to (nodes, lines, q, a), in units where all matter alike


@dataclass
class _Entry:
    cell: Cell
    pending: list[int] = field(default_factory=list)
    audited: bool = False

    @property
    def nearly_all(self) -> bool:
        return len(self.cell.nodes) + len(self.pending) >= NEARLY_ALL * len(self.cell.region)

    def add(self, ids: Sequence[int] | Indices) -> None:
        self.pending = np.setdiff1d(np.r_[self.pending, ids].astype(np.intp), self.cell.nodes).tolist()


class Interpolant:
    """`patchwork` changes only in `learn`, so values at two thetas can be compared while nodes are pending."""

    def __init__(self, sites: Sites, first_nodes: int, rng: np.random.Generator) -> None:
        """Ask for `first_nodes` in each family, or as many as a plane needs."""
        self.sites, self._rng, self._entries = sites, rng, []
        order = np.argsort(sites.family, kind="stable")
        families = np.split(order, np.flatnonzero(np.diff(sites.family[order])) + 1)
        exact = [np.zeros(0, np.intp)]
        for members in families:
            region = Region(sites, members)
            count = first_nodes if len(members) <= FEW_SITES * first_nodes else max(first_nodes, least_nodes(region))
            if len(members) <= FEW_SITES * count:
                exact.append(members)
                continue
            entry = _Entry(first_cell(region, count))
            entry.add(_spread(entry.cell, count - 1, rng))
            self._entries.append(entry)
        self.patchwork = Patchwork(sites, (), np.sort(np.concatenate(exact)))

    @property
    def wanted(self) -> Indices:
        """The nodes, pending ones included."""
        parts = [self.patchwork.exact]
        for entry in self._entries:
            parts += [entry.cell.region.members] if entry.nearly_all else [entry.cell.nodes, entry.pending]
        return np.unique(np.concatenate(parts).astype(np.intp))

    def include(self, ids: Indices) -> None:
        """Take as nodes sites whose values are paid for anyway."""
        for entry in self._entries:
            members = entry.cell.region.members
            entry.add(ids[members[np.minimum(np.searchsorted(members, ids), len(members) - 1)] == ids])

    def learn(self, table: Table, scale: Scale, noise: float) -> Indices:
        """Fit the cells to the values of `wanted`, and return the new nodes that were far from their prediction."""
        entries, exact, strays = [], [self.patchwork.exact], [np.zeros(0, np.intp)]
        for entry in self._entries:
            cell, new = entry.cell, np.array(entry.pending, np.intp)
            if entry.nearly_all:
                exact.append(cell.region.members)
                continue
            nodes = np.r_[cell.nodes, new]
            scaled = scale(self.patchwork.at_nodes(table, nodes))
            values, surprise = _narrowed(scaled.reshape(len(nodes), -1)), cell.surprise
            if len(new) and len(cell.nodes) > 1:
                missed, expected = cell.misses(new, values)
                surprise = float(max(np.sqrt(np.mean(missed / expected)), 1.0))
                if surprise > 10 * FAILED_AUDIT:
                    strays.append(new[[np.argmax(missed / expected)]])
            cells = relearned(cell, nodes, values, noise * np.sqrt(scaled.shape[1]), surprise)
            audited = entry.audited and len(cells) == 1 and (surprise < FAILED_AUDIT or not len(new))
            entries += [_Entry(part, [], audited) for part in cells]
        self._entries = entries
        self.patchwork = Patchwork(self.sites, tuple(e.cell for e in entries), np.sort(np.concatenate(exact)))
        return np.concatenate(strays)

    def stakes(self, table: Table, scale: Scale, moments: Moments, whiten: Array) -> list[Stake]:
        """What each cell's error costs. `whiten` (b, any) brings the sensitivity to the tolerance's unit."""
        stakes = []
        for cell, first, second in zip(self.patchwork.cells, moments.first, moments.second, strict=False):
            scaled = scale(self.patchwork.at_nodes(table, cell.nodes))
            nodes, lines, q, _ = scaled.shape
            if not isinstance(first, np.ndarray):
                stakes.append(Stake.pointwise(cell, 0.0))
                continue
            amplitudes = cell.amplitudes(scaled.reshape(nodes, -1)).reshape(nodes, lines * q, -1)
            by_output = np.sum(amplitudes**2, axis=(0, 2)).reshape(lines, q).mean(axis=0)
            mixed = _narrowed(amplitudes.transpose(1, 0, 2).reshape(lines * q, -1))
            goal = (first.reshape(len(first), lines * q, -1) @ whiten).transpose(0, 2, 1) @ mixed
            stakes.append(Stake(cell, goal.reshape(len(first), -1), float(exposure(second, whiten) @ by_output)))
        return stakes

    def offers(self, stakes: Sequence[Stake], price: float, paid: Indices, growth: float) -> list["Offer"]:
        """Each cell's further nodes. One costs `price` calls, and one call less if it is among the `paid`."""
        offers = []
        for entry, stake in zip(self._entries, stakes, strict=True):
            if stake.cost > 0 and not entry.nearly_all:
                bonus = np.where(np.isin(entry.cell.region.candidates, paid), price / max(price - 1, 0.5), 1.0)
                picks = stake.picks(np.array(entry.pending), bonus, self._rng)
                offers.append(Offer(entry, picks, stake.cost, price, max(int(growth * len(entry.cell.nodes)), 2)))
        return offers

    def audit(self, least: int, suspects: Indices) -> bool:
        """Ask, in each cell not yet audited, for sites that were not nodes: the least known, and some at random."""
        waiting = [entry for entry in self._entries if not entry.audited]
        for entry in waiting:
            cell, entry.audited = entry.cell, True
            count = max(int(AUDIT_SHARE * len(cell.nodes)), -(-least // len(self._entries)), 1)
            entry.add(_spread(cell, -(-count // 2), self._rng))
            others = np.setdiff1d(cell.region.candidates[:SAMPLE], np.r_[cell.nodes, entry.pending])
            entry.add(self._rng.permutation(others)[: count // 2])
        if waiting:
            self.include(suspects)
        return bool(waiting)

    def forget_audits(self) -> None:
        for entry in self._entries:
            entry.audited = False


@dataclass
class Offer:
    entry: _Entry
    picks: Iterator[tuple[float, int]]
    cost: float
    price: float
    room: int  # a cell grows by no more before it learns again, since its picks rest on what it has learnt


def buy(offers: Sequence[Offer], excess: float) -> bool:
    """Take the nodes that remove most cost for their price, until `excess` is removed."""
    # A cell's whole cost bounds its first gain, so most cells never start to pick.
    queue = [(-offer.cost / offer.price, index, -1) for index, offer in enumerate(offers)]
    heapq.heapify(queue)
    least, bought = 0.0, False
    while queue and excess > 0:
        rate, index, site = heapq.heappop(queue)
        offer = offers[index]
        if -rate < least:
            break
        if site >= 0 and offer.room == 0:
            least = max(least, -rate / OUTRUN)
            continue
        if site >= 0:
            offer.entry.pending.append(site)
            offer.room, bought = offer.room - 1, True
            removed = offer.cost if offer.entry.nearly_all else min(-rate * offer.price, offer.cost)
            offer.cost, excess = offer.cost - removed, excess - removed
        if not offer.entry.nearly_all and (pick := next(offer.picks, None)):
            heapq.heappush(queue, (-pick[0] / offer.price, index, pick[1]))
    return bought


def exposure(second: Array | float, whiten: Array) -> Array:
    """(q,): the squared, whitened sensitivity to each output, summed over lines."""
    return np.sum((second @ whiten) * whiten, axis=(1, 2)) if isinstance(second, np.ndarray) else np.zeros(1)


def _spread(cell: Cell, count: int, rng: np.random.Generator) -> list[int]:
    """Sites where the cell is least sure of itself, which reach into its corners."""
    picks = Stake.pointwise(cell, 0.0).picks(cell.nodes[:0], 1.0, rng)
    return [site for _, (_, site) in zip(range(count), picks, strict=False)]


def _narrowed(values: Array) -> Array:
    """No more columns than lines, with the same products between lines."""
    return np.linalg.qr(values.T, mode="r").T if values.shape[1] > len(values) else values
