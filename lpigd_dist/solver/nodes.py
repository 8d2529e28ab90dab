"""What the search needs from any kind of nodes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import hypot
from typing import Protocol

import numpy as np

from lpigd_dist.calls import Array, Indices
from lpigd_dist.interpolation.sites import Sites
from lpigd_dist.interpolation.table import Table
from lpigd_dist.solver.reducer import Reducer, Sums

MOST_COVARIED = 200  # a gradient oracle with more parameters gets no p × p matrix, and so no covariance


def has_covariance(parameters: int, rows: int) -> bool:
    """Whether a gradient oracle's rows are summed into a p × p matrix."""
    return parameters <= MOST_COVARIED and parameters < rows


@dataclass(frozen=True)
class Known:
    """The oracle's answers at nodes, and how to weigh an error in them. A gradient oracle has q = p and no slopes."""

    values: Table  # (lines, q)
    slopes: Table  # (lines, q, p)
    whiten: Array  # np.dot(error of the summed gradient, whiten) is in standard errors
    importance: Array  # (q,): one over a typical residual
    noise: Array  # (q,) of one value
    slope_noise: Array  # (any, p): an output's slopes carry its noise times a white vector times this
    heading: Array  # (p,): a move in z
    changes: Table  # (lines, q): what that move did to the values at the `tested` nodes

    def scaled(self, values: Array) -> Array:
        """(..., q) values to (..., q, 1), or a gradient to (..., 1, r), in units where all numbers matter alike."""
        if len(self.slopes.lines):
            return (values * self.importance)[..., None]
        return np.dot(values, self.whiten)[..., None, :]

    @property
    def scaled_noise(self) -> float:
        """The norm of the noise in one scaled line."""
        if len(self.slopes.lines):
            return float(np.linalg.norm(self.noise * self.importance))
        return float(np.linalg.norm(self.whiten.T * self.noise))


@dataclass(frozen=True)
class Doubt:
    """How far interpolation may have moved the answer, in standard errors."""

    error: float
    floor: float = 0.0  # the part that the oracle's noise would leave if every row were a node
    blur: float = 0.0  # the root mean square of the whitened Jacobian's relative error
    from_slopes: float = 0.0  # the part that makes the gradient disagree with the loss
    sharp: bool = False  # the oracle has a kink or a jump
    share: float = 1.0  # of the sites that were summed; the standard errors above are that sample's
    pull: float = np.inf  # how far the residuals move the answer through a smooth error of norm 1 in that Jacobian
    carried: float = 0.0  # the part of `error` that differences at every node would remove
    loss: float = 0.0  # how far the summed loss may be off, in units of log-likelihood

    def with_carried(self, blur: float) -> "Doubt":
        """For slopes that have this much more error, since they were carried and not differenced."""
        carried = blur * self.pull
        return replace(
            self, error=hypot(self.error, carried), from_slopes=hypot(self.from_slopes, carried), carried=carried
        )


NO_DOUBT = Doubt(0.0)


class Weights(Protocol):
    """What carries values at nodes to every row. It never changes, so two thetas can be compared through it."""

    @property
    def nodes(self) -> Indices: ...

    @property
    def exact(self) -> bool:
        """Whether every row is a node."""

    def reduce(self, values: Table, slopes: Table, reducer: Reducer | None) -> Sums:
        """One pass over the rows. A gradient oracle has no reducer."""

    def gradient(self, values: Table) -> Array:
        """A gradient oracle's summed gradient alone, without a pass."""

    def rows(self, values: Table, slopes: Table) -> Iterator[tuple[Indices, Array, Array | None]]:
        """Shard by shard: the rows, their (k, q) values, and their (k, q, p) slopes if there are any."""


class Nodes(Protocol):
    """Built as `Nodes(setting)`. The search fills `wanted`, then calls `learn`, `weights.reduce` and `doubt`."""

    @property
    def sites(self) -> Sites:
        """What the ids of nodes index. It may grow, but an id keeps its meaning."""

    @property
    def weights(self) -> Weights:
        """As of the last `learn`."""

    def wanted(self) -> tuple[Indices, Indices]:
        """The nodes that need values, and those among them that need slopes."""

    def tested(self) -> Indices:
        """Nodes whose slope is wanted along one direction only, for one more call, to audit the interpolated slopes."""

    def learn(self, known: Known) -> None: ...

    def weights_for(self, known: Known) -> Weights:
        """For the values at a trial step: the last weights, unless these values would make them blow up."""

    def doubt(self, known: Known, sums: Sums) -> Doubt: ...

    def refine(self, goal: float, blur: float) -> bool:
        """Want more nodes, toward this error and blur from the last `doubt`. False if there are none to be had."""

    def refine_loss(self, share: float) -> Indices:
        """Want more values, to leave this share of their error at all rows, even where theta does not feel it.

        Returns the sites that have or want one, if other searches can `adopt` them.
        """

    def adopt(self, ids: Indices) -> None:
        """Want values at these sites too."""

    def audit(self, thorough: bool) -> bool:
        """Want rows that were not nodes, to test the estimate. False if that has been done since `forget_audits`."""

    def forget_audits(self) -> None:
        """Theta has moved far."""

    def widen(self) -> bool:
        """Go from a sample of the rows to all of them. False if the weights already reach them all."""
