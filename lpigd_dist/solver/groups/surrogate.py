"""One polynomial in the inputs and the parameters, from which every group reads its values and derivatives."""

from dataclasses import dataclass

import numpy as np
import scipy

from lpigd_dist.calls import Array, Indices
from lpigd_dist.solver.groups.simulator import Simulator
from lpigd_dist.solver.surrogate.basis import MAX_DEGREE, Basis, input_frame, useful_degrees
from lpigd_dist.solver.surrogate.regression import Regression, regress, usual_decay
from lpigd_dist.solver.tuning import TUNING

MOST_NUMBERS = 2**24  # No array of the terms at rows or cells is larger, or the fit calls every row instead.


@dataclass(frozen=True)
class Nodes:
    points: Array  # (k, d + p): the inputs and z.
    values: Array  # (k, lines × q)

    def __len__(self) -> int:
        return len(self.points)

    def plus(self, other: "Nodes") -> "Nodes":
        return Nodes(np.vstack([self.points, other.points]), np.vstack([self.values, other.values]))

    def take(self, chosen: np.ndarray) -> "Nodes":
        return Nodes(self.points[chosen], self.values[chosen])


@dataclass(frozen=True)
class GroupSurrogate:
    regression: Regression
    coefficients: Array  # (terms, columns)
    sizes: Array  # (nodes, columns): the innovations over the root of their count, which give the error's size.

    @classmethod
    def of(
        cls, nodes: Nodes, x: Array, box: Array, importance: Array, noise: float, before: "GroupSurrogate | None"
    ) -> "GroupSurrogate":
        """It holds for all inputs `x` and within the (2, p) `box`. `importance` weighs the columns of the values."""
        corners = np.vstack([np.hstack([[x.min(axis=0), x.max(axis=0)], box]), nodes.points])
        degrees, values = (
            np.r_[useful_degrees(x), np.full(box.shape[1], MAX_DEGREE)].astype(np.intp),
            nodes.values * importance,
        )

        def fitted(logged: Indices) -> Regression:
            frame = input_frame(corners, degrees, logged)
            decay = before.regression.decay if before else usual_decay(frame)
            steps = TUNING.scoring_steps if len(nodes) <= TUNING.most_cell_nodes else 1
            return regress(frame, nodes.points, values, noise, decay, steps)

        best = fitted(before.regression.basis.frame.logged if before else np.zeros(0, np.intp))
        skewed = (x.min(axis=0) > 0) & (x.max(axis=0) > TUNING.skewed_ratio * x.min(axis=0))
        for column in np.flatnonzero(skewed) if len(nodes) <= TUNING.most_cell_nodes / 2 else ():
            other = fitted(np.setxor1d(best.basis.frame.logged, [column]))
            best = other if other.misfit < best.misfit - TUNING.shape_price else best
        return cls(best, best.coefficients(nodes.values), best.innovations(nodes.values) / np.sqrt(len(nodes) - 1))

    def at(self, points: Array) -> Array:
        return self.regression.basis(points).T @ self.coefficients

    def unit_errors(self, count: int, rng: np.random.Generator) -> Array:
        """(terms, count): draws of the coefficients' error, for innovations of size 1."""
        q, scales = self.regression.q, self.regression.scales
        white = rng.normal(size=(len(q), count))
        return scales[:, None] * (white[: len(scales)] - q[: len(scales)] @ (q.T @ white))

    def error(self, rng: np.random.Generator) -> Array:
        """(terms, columns): a draw of the coefficients' error, whose columns go together as their values do."""
        sizes = np.linalg.qr(self.sizes, mode="r")
        return self.unit_errors(len(sizes), rng) @ sizes


class AtRows:
    """A polynomial at every row. Each term is one in the inputs times one in z, which a cell's rows share."""

    def __init__(self, simulator: Simulator, basis: Basis, coefficients: Array) -> None:
        x, layout = simulator.evaluations.sites.x, simulator.layout
        d = x.shape[1]
        (in_x, self._x_term), (in_z, self._z_term) = (
            np.unique(basis.powers * side, axis=0, return_inverse=True)
            for side in (np.arange(basis.powers.shape[1]) < d, np.arange(basis.powers.shape[1]) >= d)
        )
        self._basis, self._x, self._shape = Basis(basis.frame, in_z), x[0], (len(in_z), -1, len(in_x))
        self._outputs, self.coefficients = len(simulator.evaluations.problem.outputs), coefficients
        lines, cells, rows = coefficients.shape[1] // self._outputs, len(layout.index), len(layout.row_cell)
        self.fits = max(rows, cells * coefficients.shape[1]) * len(in_x) <= MOST_NUMBERS
        if self.fits:
            terms = Basis(basis.frame, in_x)(np.hstack([x, np.zeros((len(x), basis.powers.shape[1] - d))])).T
            columns = (layout.row_cell * lines + simulator.row_step)[:, None] * len(in_x) + np.arange(len(in_x))
            self._summing = scipy.sparse.csr_array(
                (terms[simulator.row_site].ravel(), columns.ravel(), np.arange(rows + 1) * len(in_x)),
                (rows, cells * lines * len(in_x)),
            )

    def __call__(self, z: Array) -> Array:
        """(cells, p) to (n, q)."""
        coefficients = self.coefficients.reshape(len(self.coefficients), -1, self._outputs)
        table = np.zeros((self._shape[0], coefficients.shape[1], self._shape[2], self._outputs))
        table[self._z_term.ravel(), :, self._x_term.ravel()] = coefficients
        points = np.hstack([np.tile(self._x, (len(z), 1)), z])
        # Blocks of cells keep the terms in the processor's cache.
        own = [
            self._basis(block).T @ table.reshape(len(table), -1) for block in np.array_split(points, len(z) // 500 + 1)
        ]
        return self._summing @ np.concatenate(own).reshape(-1, self._outputs)
