"""The oracle's own noise at the answer. Interpolation would otherwise take it for detail, and chase it with nodes."""

from dataclasses import dataclass

import numpy as np

from lpigd_dist.calls import Array, Indices
from lpigd_dist.solver.asking import Asking
from lpigd_dist.solver.derivatives.noise import measure_noise
from lpigd_dist.solver.evaluations import Evaluations
from lpigd_dist.solver.tuning import TUNING


@dataclass(frozen=True)
class OracleNoise:
    lines: Indices
    noise: Array  # (lines, q)
    change: Array  # (lines, q): of the values, over the move along which the noise was measured.

    @classmethod
    def measure(cls, evaluations: Evaluations, nodes: Indices, move: Array) -> Asking["OracleNoise"]:
        """At the first few nodes, along this move from the start. Where a call fails, none is found."""
        sites, z, nodes = evaluations.sites, evaluations.space.start, np.sort(nodes)
        nodes = nodes[: np.searchsorted(np.cumsum(np.diff(sites.line_start)[nodes]), TUNING.noise_nodes) + 1]
        evaluations.reason = "start: the oracle's noise"
        found = yield from measure_noise(evaluations, nodes, z, move)
        lines, start = sites.lines(nodes), evaluations.values(nodes, z)
        if found is None:
            return cls(lines, 0 * start, 0 * start)
        *_, end = evaluations  # The table has the last point last.
        return cls(lines, found[1], end.values[lines] - start)

    @property
    def share(self) -> float:
        """The noise over the change, for the output where that is worst."""
        noise, change = np.linalg.norm([self.noise, self.change], axis=1)
        return float(np.max(noise / (np.maximum(change, noise) + 1e-300)))

    def typical(self, weights: Array | float = 1.0) -> Array:
        """(q,)"""
        return np.sqrt(np.mean((self.noise * weights) ** 2, axis=0))
