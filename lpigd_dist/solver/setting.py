"""What nodes and optimisers are built from."""

from dataclasses import dataclass

from lpigd_dist.interpolation.shards import ShardRunner
from lpigd_dist.interpolation.sites import Sites
from lpigd_dist.solver.problem import Method, Problem
from lpigd_dist.solver.reducer import Measured
from lpigd_dist.solver.space import Space

WIDE = 8  # with this many workers, rounds cost more than calls


@dataclass
class Setting:
    problem: Problem
    method: Method  # replaced when a resumed fit is given another tolerance
    width: int
    shards: ShardRunner
    space: Space
    sites: Sites  # the rows, merged
    measured: Measured | None  # in the file's order; None for a gradient oracle

    @property
    def wide(self) -> bool:
        return self.width >= WIDE
