"""Where a simulator's Jacobians come from: from the simulator itself, or from differences."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from lpigd_dist.calls import Array, Indices
from lpigd_dist.solver.asking import Asking
from lpigd_dist.solver.derivatives.outputs import OracleOutputs
from lpigd_dist.solver.losses.likelihood import Sums
from lpigd_dist.solver.optimize.models import Quadratic
from lpigd_dist.solver.space import ParameterSizes
from lpigd_dist.solver.surrogate.protocol import WantedNodes
from lpigd_dist.solver.surrogate.table import NodeTable


@dataclass(frozen=True)
class Linearisation:
    """The Jacobians at the nodes, for one z."""

    columns: NodeTable  # (lines, q, p + k): after the Jacobian come k contrasts, which measure its error.
    changes: NodeTable  # (lines, q): one directional derivative or difference, at the tested sites too.
    noise_root: Array  # (any, p): what carries a noise of 1 in each value to the Jacobian.


@dataclass(frozen=True)
class JacobianError:
    """In standard errors."""

    now: float = 0.0  # The answer may be this far off because the Jacobians are not exact.
    after_step: float = np.inf  # The model's own step may miss by this much, because the simulator bends.
    surprised: bool = False  # The last miss was far larger than curvature explains.
    noise: float = 0.0  # A miss has shown this much noise over all rows.
    missed: float = 0.0  # The last misses would show this much, if they were all noise.


class Jacobians(Protocol):
    sizes: ParameterSizes

    def fetch(self, z: Array, wanted: WantedNodes) -> Asking[None]:
        """The values and whatever else `linearise` needs. Raises EvaluationFailed if a call at z fails."""

    def linearise(self, z: Array, nodes: Indices) -> Linearisation: ...

    def assess(self, model: Quadratic, sums: Sums, unit: float, reach: float, harmless: float) -> JacobianError:
        """Learn from the sums of the last linearisation.

        A standard error is `unit` in the data's own terms. The Jacobians have to hold over `reach` standard errors.
        A surprise is taken for noise if that noise would be `harmless`.
        """

    def improve(self, z: Array, goal: float, most: int) -> bool:
        """Plan up to `most` calls a node that bring the error at z down to `goal`. False if none would help."""

    def validate(self, z: Array) -> bool:
        """Plan a test of the Jacobians at z. False if it has been made."""

    def forget(self, z: Array) -> None:
        """The values at z are too far off to tell anything."""

    def restart(self, sizes: ParameterSizes) -> None:
        """Theta has jumped to where nothing that was learnt holds."""


class SuppliedJacobians:
    """They come with the values, so they are exact and there is never anything to plan."""

    def __init__(self, outputs: OracleOutputs, sizes: ParameterSizes) -> None:
        self._outputs, self._evaluations, self.sizes = outputs, outputs.evaluations, sizes
        self._unknown = sizes.space.start == 0

    def fetch(self, z: Array, wanted: WantedNodes) -> Asking[None]:
        yield from self._evaluations.fetch([(wanted.values, z)])

    def linearise(self, z: Array, nodes: Indices) -> Linearisation:
        space, link, found = self._evaluations.space, self._outputs.link, self._evaluations[z]
        rate = link.rate(link.outputs(found.values.data))[:, :, None]
        columns = NodeTable(found.jacobians.lines, found.jacobians.data[:, :, space.moving] * space.stretch(z) * rate)
        responses = np.sqrt(
            np.mean((columns.data * self._outputs.per_variation(found.values.lines, z)[:, :, None]) ** 2, axis=(0, 1))
        )
        self.sizes = self.sizes.measured(self._unknown & (responses > 0), 1 / np.maximum(responses, 1e-300), z)
        self._unknown &= responses == 0
        return Linearisation(
            columns,
            NodeTable(columns.lines, columns.data @ (1 / (responses + 1e-300) * (responses > 0))),
            np.zeros((1, len(z))),
        )

    def assess(self, model: Quadratic, sums: Sums, unit: float, reach: float, harmless: float) -> JacobianError:
        return JacobianError()

    def improve(self, z: Array, goal: float, most: int) -> bool:
        return False

    def validate(self, z: Array) -> bool:
        return False

    def forget(self, z: Array) -> None:
        """An exact Jacobian rests on no other point."""

    def restart(self, sizes: ParameterSizes) -> None:
        self.sizes = sizes
