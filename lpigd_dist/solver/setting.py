"""What every part of one fit is built from."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lpigd_dist.shards import ShardRunner
from lpigd_dist.solver.problem import MOST_COVARIED, Method, Problem
from lpigd_dist.solver.space import Space
from lpigd_dist.solver.surrogate.sites import Sites
from lpigd_dist.solver.tuning import TUNING


@dataclass
class FitSetting:
    problem: Problem
    method: Method  # This is replaced when a resumed fit is given another tolerance.
    width: int  # This is the number of workers.
    shards: ShardRunner
    space: Space
    sites: Sites

    @property
    def eagerness(self) -> float:
        return eagerness(self.width)

    @cached_property
    def replicates(self) -> float:
        """How many rows share a typical row's value from the oracle. The sites may hold only a sample of the rows."""
        counts, sampled = np.bincount(self.sites.row_line), len(self.sites.rows)
        return float(1 + counts @ (counts - 1.0) / sampled * self.problem.rows / sampled)

    @property
    def has_covariance(self) -> bool:
        """Whether a gradient oracle's rows are summed into a p × p matrix."""
        return len(self.space) <= MOST_COVARIED and len(self.space) < len(self.problem.x)


def eagerness(width: int) -> float:
    """How readily calls are spent to save rounds: 0 for two workers, rising to 1 with the log of their number."""
    return float(np.clip(np.log(width / 2) / np.log(TUNING.eager_workers / 2), 0.0, 1.0))
