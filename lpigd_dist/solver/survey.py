"""How the fit stands at one theta: the sums over rows, the local model, and the doubt that interpolation leaves."""

from dataclasses import dataclass, field, replace

import numpy as np

from lpigd_dist.calls import Array, Indices
from lpigd_dist.interpolation.table import Table
from lpigd_dist.solver.differences import Stencil
from lpigd_dist.solver.metric import Quadratic, Scatter
from lpigd_dist.solver.nodes import NO_DOUBT, Doubt, Weights
from lpigd_dist.solver.reducer import Reducer, Sums
from lpigd_dist.solver.space import Space


@dataclass(frozen=True)
class Carried:
    """Slopes that were carried from an earlier point, and not differenced."""

    lines: Indices
    blur: float  # the norm over all rows of the whitened Jacobian's error


@dataclass(eq=False)
class Point:
    """The oracle's answers at one z. The tables grow with the nodes."""

    z: Array
    values: Table = field(default_factory=Table)
    slopes: Table = field(default_factory=Table)
    changes: Table = field(default_factory=Table)  # of the values, along the stencil's heading
    stencil: Stencil | None = None  # that the slopes were differenced with
    carried: Carried | None = None


@dataclass(frozen=True)
class Trial:
    """A point that a step has reached, summed with the weights of the survey that the step started from."""

    point: Point
    sums: Sums
    steps: int = 1  # that the optimiser took to get there


@dataclass(frozen=True)
class Survey:
    z: Array
    values: Table
    slopes: Table  # perhaps from an earlier z
    weights: Weights
    reducer: Reducer | None
    prior_weight: float  # below 1 only for data without noise, whose scale is inflated
    sums: Sums  # of the rows and the prior
    loss: float  # likewise; NaN for a gradient oracle
    model: Quadratic | Scatter
    doubt: Doubt = NO_DOUBT

    def over_all_rows(self, distance: float) -> float:
        """A distance from the optimum of the rows that were summed, as one from the optimum over all rows."""
        share = self.doubt.share
        return float(np.sqrt((distance**2 + len(self.z) * (1 - share)) / share))

    @property
    def importance(self) -> Array:
        """(q,): one over a typical residual."""
        tally = self.sums.tally
        return np.sqrt(tally.weight / np.maximum(tally.count, 1)) if tally else np.ones(self.values.data.shape[1])

    @property
    def quadratic(self) -> Quadratic:
        assert isinstance(self.model, Quadratic)
        return self.model


def with_prior(sums: Sums, space: Space, z: Array, weight: float) -> Sums:
    if not space.prior_root.any():
        return sums
    root = weight * space.prior_root
    stacked = None if sums.root is None else np.vstack([sums.root, np.diag(root)])
    return replace(sums, gradient=sums.gradient + root**2 * (z - space.prior_mean), root=stacked)


def prior_loss(space: Space, z: Array, weight: float) -> float:
    return float(np.sum((weight * space.prior_root * (z - space.prior_mean)) ** 2) / 2)
