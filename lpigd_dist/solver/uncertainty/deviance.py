"""All the rows, reduced to a few numbers for each point in the parameters.

Every loss is half a sum of squares of deviance residuals r. From the answer to a point they change by Δ, and

    the change of the loss = g + |Δ|² / 2,        g = r·Δ.

Both g and Δ are as smooth in z as the simulator is, while the loss is of twice its degree. The Δs of m points span
only m dimensions, however many rows there are. Outputs that share a scale are reduced together.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lpigd_dist.calls import Array, Indices
from lpigd_dist.solver.losses.likelihood import Likelihood, Measured
from lpigd_dist.solver.surrogate.regression import upper_root
from lpigd_dist.solver.uncertainty.tuning import NEGLIGIBLE


@dataclass(frozen=True)
class Deviance:
    """The columns are each scale's g, then what censoring adds to each scale's sum of squares, then the Δs."""

    columns: Array  # (points, any)
    owners: Array  # (Δ columns, scales): 1 where a column belongs to a scale.
    count: Array  # (scales,): the measurements.
    squares: Array  # (scales,): their sum of squares at the answer.

    @classmethod
    def of(
        cls, likelihood: Likelihood, measured: Measured, pooling: Array, shards: Iterable[tuple[Indices, Array, Array]]
    ) -> "Deviance":
        """`shards` gives rows, their (k, q) values and their (k, q, points) changes. `pooling` is (q, scales)."""
        roots: list[Array] = []
        totals: Array | float = 0.0
        for rows, eta, changes in shards:
            here = measured.take(rows)
            least = 0.0  # A share of outcomes has a loss even where the model meets it.
            if likelihood.link.loss.scale_from == "nothing":
                least = likelihood.rows(here, here.linked(likelihood.link).y)[0].loss  # type: ignore[assignment]
            residuals, sums = np.empty((changes.shape[2], *eta.shape)), []
            for index in range(len(residuals)):
                terms, tally = likelihood.rows(here, eta + changes[..., index])
                residuals[index] = np.copysign(np.sqrt(2 * np.maximum(terms.loss - least, 0.0)), terms.slope)
                sums.append([tally.loss, tally.squares - tally.count, tally.count])
            totals += np.array(sums) @ pooling
            blocks = [(residuals - residuals[0])[..., own > 0].reshape(len(residuals), -1).T for own in pooling.T]
            roots = [upper_root(np.vstack([*roots[index : index + 1], block])) for index, block in enumerate(blocks)]
        loss, excess, count = np.moveaxis(np.asarray(totals), 1, 0)
        parts = [_leading(root) for root in roots]
        owners = np.repeat(np.eye(len(parts)), [part.shape[1] for part in parts], axis=0)
        delta, rise = np.hstack(parts), loss - loss[0]
        censored = (excess - excess[0]) / 2 - rise if measured.side is not None else 0 * rise
        return cls(np.hstack([rise - delta**2 @ owners / 2, censored, delta]), owners, count[0], excess[0] + count[0])

    @cached_property
    def lengths(self) -> Array:
        """(points,): |Δ|."""
        return np.linalg.norm(self.split(self.columns)[2], axis=1)

    def split(self, columns: Array) -> tuple[Array, Array, Array]:
        scales = len(self.count)
        return columns[:, :scales], columns[:, scales : 2 * scales], columns[:, 2 * scales :]

    def changes(self, columns: Array) -> tuple[Array, Array]:
        """The (k, scales) changes of the loss, and of the sums of squares."""
        linear, censored, delta = self.split(columns)
        loss = linear + delta**2 @ self.owners / 2
        return loss, 2 * (loss + censored)


def _leading(root: Array) -> Array:
    _, sizes, directions = np.linalg.svd(root, full_matrices=False)
    return directions[sizes > NEGLIGIBLE].T * sizes[sizes > NEGLIGIBLE]
