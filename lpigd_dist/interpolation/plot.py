"""A cell, with the nodes that it has asked for and not yet learnt from."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from lpigd_dist.calls import Indices
from lpigd_dist.interpolation.cell import Cell
from lpigd_dist.interpolation.sites import EMPTY

NEARLY_ALL = 0.6  # a cell that needs this share of its sites takes them all, and is exact
SHARP_ALL = 0.3  # beside a kink every row may matter, and finding out which takes many rounds


@dataclass
class Plot:
    cell: Cell
    audited: bool = False
    sharp: bool = False  # the oracle has kinks
    pending: Indices = field(default_factory=lambda: EMPTY)

    @property
    def nearly_all(self) -> bool:
        share = SHARP_ALL if self.sharp else NEARLY_ALL
        return len(self.cell.nodes) + len(self.pending) >= share * len(self.cell.region)

    def add(self, ids: Sequence[int] | Indices) -> None:
        new = {*self.pending.tolist(), *map(int, ids)}.difference(self.cell.nodes.tolist())
        self.pending = np.array(sorted(new), np.intp)
