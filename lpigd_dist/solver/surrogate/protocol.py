"""What a fit needs from a surrogate, be it adaptive cells or the paper's grid.

An objective calls the oracle at the `wanted` nodes, lets the surrogate `learn`, sums over the rows through its
`weights`, and asks for its `error`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import numpy as np

from lpigd_dist.calls import Array, Indices
from lpigd_dist.solver.losses.likelihood import Likelihood, Sums
from lpigd_dist.solver.surrogate.sites import EMPTY, Sites
from lpigd_dist.solver.surrogate.table import NodeTable


@dataclass(frozen=True)
class WantedNodes:
    values: Indices
    jacobians: Indices = field(default_factory=lambda: EMPTY)  # These are among the `values`.
    tested: Indices = field(
        default_factory=lambda: EMPTY
    )  # These need only one difference, to validate the interpolated Jacobian.


@dataclass(frozen=True)
class GradientData:
    """A gradient oracle's answers at the nodes."""

    values: NodeTable  # (lines, p)
    whiten: Array  # np.dot(error of the summed gradient, whiten) is in standard errors.
    noise: Array  # (p,): the oracle's noise in one line.
    near: bool  # Theta is so near the answer that shortcuts over the rows have to end.

    def scaled(self, values: Array) -> Array:
        return np.dot(values, self.whiten)[..., None, :]

    @property
    def scaled_noise(self) -> float:
        return float(np.linalg.norm(self.whiten.T * self.noise))


@dataclass(frozen=True)
class SimulatorData:
    """A simulator's answers at the nodes."""

    values: NodeTable  # (lines, q)
    jacobians: NodeTable  # (lines, q, p)
    changes: NodeTable  # (lines, q): one difference of the values, at the Jacobian's nodes and the tested ones.
    whiten: Array  # (p, r)
    importance: Array  # (q,): one over a typical residual.
    noise: Callable[[Indices], Array]  # This gives the oracle's (lines, q) noise at some lines.
    relative_noise: float  # This is that noise over the residuals', as a root mean square, counting replicates.
    jacobian_noise: float  # The whitened Jacobian of one line carries this many times its noise.
    near: bool

    def scaled(self, values: Array) -> Array:
        return (values * self.importance)[..., None]


@dataclass(frozen=True)
class SurrogateError:
    """How far interpolation may have moved the answer, in standard errors."""

    total: float
    floor: float = 0.0  # The oracle's noise would leave this part even if every row were a node.
    relative_jacobian: float = 0.0  # This is the root mean square of the whitened Jacobian's relative error.
    from_jacobian: float = 0.0  # This part makes the gradient disagree with the loss.
    sharp: bool = False  # The oracle has a kink or a jump in its inputs.


class Weights(Protocol):
    """What carries values at nodes to every row. It never changes, so two thetas can be compared through it."""

    @property
    def nodes(self) -> Indices: ...

    @property
    def exact(self) -> bool:
        """Whether every row is a node."""

    @property
    def share(self) -> float:
        """Sums cover this share of the sites, so distances are in the standard errors of that sample."""


class SimulatorWeights(Weights, Protocol):
    def reduce(self, values: NodeTable, columns: NodeTable, likelihood: Likelihood, move: Array | None = None) -> Sums:
        """One pass over the rows, after a `move` along the (lines, q, any) `columns`, the Jacobian's first."""

    def rows(self, values: NodeTable, jacobians: NodeTable) -> Iterator[tuple[Indices, Array, Array]]:
        """Shard by shard: the rows, their (k, q) values and their (k, q, p) Jacobians."""

    def for_trial(self, data: SimulatorData) -> "SimulatorWeights":
        """Weights for the values at a trial step, whose error nobody will ask for."""


class GradientWeights(Weights, Protocol):
    def gradient(self, values: NodeTable) -> Array:
        """The sum of the rows' gradients, without a pass."""

    def scatter(self, values: NodeTable) -> Array:
        """R with RᵀR = Σ g gᵀ over the rows' gradients."""

    def rows(self, values: NodeTable) -> Iterator[tuple[Indices, Array]]:
        """Shard by shard: the rows and their gradients."""

    def for_trial(self, data: GradientData) -> "GradientWeights":
        """Weights for the gradients at a trial step."""


Data = TypeVar("Data", contravariant=True)
Summed = TypeVar("Summed", contravariant=True)
Learnt = TypeVar("Learnt", covariant=True)


class Surrogate(Protocol[Data, Summed, Learnt]):
    @property
    def sites(self) -> Sites:
        """What the ids of nodes index. It may grow, but an id keeps its meaning."""

    def wanted(self) -> WantedNodes: ...

    def learn(self, data: Data) -> Learnt:
        """The weights for the nodes that were wanted."""

    def error(self, data: Data, sums: Summed) -> SurrogateError: ...

    def refine(self, goal: float, relative_jacobian: float) -> bool:
        """Want more nodes, to bring the last error down to these. False if there are none to be had."""

    def validate(self) -> bool:
        """Want rows that were not nodes, to test the estimate. False if that is done, until `forget_validation`."""

    def forget_validation(self) -> None: ...

    def include(self, nodes: WantedNodes) -> None:
        """The oracle is known to do something of note at these rows, or their calls are paid for already."""


SimulatorSurrogate = Surrogate[SimulatorData, Sums, SimulatorWeights]
GradientSurrogate = Surrogate[GradientData, Array, GradientWeights]
