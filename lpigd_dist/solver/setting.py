"""What nodes and optimisers are built from."""

from dataclasses import dataclass
from math import sqrt

from lpigd_dist.interpolation.sites import Sites
from lpigd_dist.shards import ShardRunner
from lpigd_dist.solver.problem import Method, Problem
from lpigd_dist.solver.reducer import Measured
from lpigd_dist.solver.space import Space

FINE = 1.5  # jolts: a coarser tolerance is out of a few rows' reach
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

    @property
    def jolt(self) -> float:
        """How far a typical row moves the answer, in standard errors."""
        return sqrt(len(self.space) / len(self.problem.x))

    @property
    def fine(self) -> bool:
        """Whether a few rows beside a kink can decide if the tolerance is met."""
        return self.method.tolerance < FINE * self.jolt
