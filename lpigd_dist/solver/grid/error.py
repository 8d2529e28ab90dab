"""How far one grid's interpolation may have moved the answer.

The estimate starts from the change in the summed gradient when a rival degree takes the degree's place, which costs
no calls. Validation then calls the oracle at rows. It scales that change by the size of the true misses over the
predicted ones, and adds, with no credit for cancelling, whatever both degrees missed alike.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lpigd_dist.calls import Array, Indices
from lpigd_dist.solver.grid.weights import GridWeights
from lpigd_dist.solver.losses.likelihood import Likelihood, Measured
from lpigd_dist.solver.surrogate.protocol import GradientData, SimulatorData, SurrogateError, WantedNodes
from lpigd_dist.solver.surrogate.sites import EMPTY
from lpigd_dist.solver.surrogate.table import NodeTable
from lpigd_dist.solver.tuning import TUNING

SAMPLE, SAMPLE_NUMBERS = 2000, 2**21  # This many rows stand for all, if their values and Jacobians are no more numbers.


@dataclass(frozen=True)
class GridValidation:
    trust: float = 1.0  # This is the size of the true misses over that of the predicted ones.
    unexplained: float = 0.0  # This is in standard errors.
    higher_degree_gain: float = 1.0  # This is the miss of the lower of the two degrees over that of the higher.
    sharp: bool = False


@dataclass(frozen=True)
class ErrorResponse:
    """What errors at the sample's rows do to the answer, in standard errors."""

    shift: Callable[[Array], Array]  # This turns (k, q) errors in the values into (k,) shifts.
    noise: float  # This is the shift from the oracle's noise in one row's values.
    relative_jacobian: float = 0.0  # This is the Jacobians' relative difference between the two degrees.
    jacobian_trust: float = 0.0  # In validation, this is their true miss over that difference.


class GridErrorEstimator:
    def __init__(self, weights: GridWeights, numbers: int, known: Indices) -> None:
        """A row's values and Jacobian are this many `numbers`. The sites `known` are always validated."""
        layout, own = weights.layout, weights.layout.own
        size = min(len(own.rows), int(np.clip(SAMPLE_NUMBERS // max(numbers, layout.window), SAMPLE // 10, SAMPLE)))
        # The order is the same on every grid, so that a row which showed a miss is validated again.
        drawn = np.random.default_rng(weights.setting.method.seed).choice(
            len(own.rows), min(len(own.rows), SAMPLE), False
        )
        at = np.r_[drawn[:size], np.searchsorted(own.row_line, own.line_start[known])]
        self.weights, self._rows, self._lines = weights, own.rows[at], own.row_line[at]
        self._versions = [layout.block(self._lines).weights(degree) for degree in layout.degrees]
        self._random = np.arange(min(max(TUNING.grid_validation_rows, len(weights.nodes) // 20), size))
        self._suspects = self._known = np.arange(size, len(at))
        self.pending, self.validation = False, GridValidation()

    def wanted(self) -> WantedNodes:
        """The rows' sites that validation still needs."""
        own = self.weights.layout.own
        return WantedNodes(
            *(np.unique(own.owners(self._lines[at])) if self.pending else EMPTY for at in self._validated())
        )

    def error(self, table: NodeTable, response: ErrorResponse, shift: Array) -> SurrogateError:
        """`shift` is the whitened change of the summed gradient between the two degrees."""
        values, rival = self._interpolated(table)
        predicted = response.shift(values - rival)
        if self.pending:
            self.validation, self.pending = self._compare(table, response, values, rival), False
        self._suspects = np.r_[np.argsort(-predicted)[: TUNING.grid_validation_rows // 3], self._known]
        found, node_norm = self.validation, np.linalg.norm(self.weights.totals[0])
        # Errors in the Jacobian meet each row's residual, and errors round one node are never trusted to cancel.
        scattered = response.relative_jacobian * np.sqrt(np.size(shift))
        between = np.hypot(max(np.linalg.norm(shift), scattered), TUNING.aligned_errors * node_norm * _rms(predicted))
        floor = float(np.linalg.norm(np.bincount(self.weights.layout.own.row_line))) * response.noise
        error = float(np.linalg.norm([found.trust * between, found.unexplained, node_norm * response.noise]))
        return SurrogateError(max(error, floor), floor, found.trust * response.relative_jacobian, sharp=found.sharp)

    def gradient_response(self, data: GradientData) -> ErrorResponse:
        return ErrorResponse(lambda errors: np.linalg.norm(np.dot(errors, data.whiten), axis=1), data.scaled_noise)

    def simulator_response(self, data: SimulatorData, measured: Measured, likelihood: Likelihood) -> ErrorResponse:
        weight = likelihood.rows(measured.take(self._rows), self._interpolated(data.values)[0])[0].weight
        jacobians, rival = (version @ data.whiten for version in self._interpolated(data.jacobians))
        root, trust, rank = np.sqrt(weight)[:, :, None], 0.0, max(jacobians.shape[2], 1)
        predicted, rows = np.linalg.norm(root * (jacobians - rival), axis=(1, 2)), len(self.weights.layout.own.rows)
        if self.pending:
            at = self._validated()[1]
            missed = root[at] * (data.jacobians[self._lines[at]] @ data.whiten - jacobians[at])
            trust = _ratio(np.linalg.norm(missed, axis=(1, 2)), predicted[at])
        return ErrorResponse(
            lambda errors: np.linalg.norm(np.einsum("kq,kqr->kr", weight * errors, jacobians), axis=1),
            data.relative_noise * float(np.sqrt(rank / rows)),
            _rms(predicted) * float(np.sqrt(rows / rank)),
            trust,
        )

    def _validated(self) -> tuple[Indices, Indices]:
        """The places in the sample whose values are validated, and the few whose Jacobians are."""
        few = TUNING.grid_validation_rows // 6
        return np.r_[self._random, self._suspects], np.r_[self._random[:few], self._suspects[: few // 2]]

    def _interpolated(self, table: NodeTable) -> list[Array]:
        at_nodes = self.weights.layout.spread(table)
        return [(version @ at_nodes).reshape(-1, *table.data.shape[1:]) for version in self._versions]

    def _compare(self, table: NodeTable, response: ErrorResponse, values: Array, rival: Array) -> GridValidation:
        at, truth, layout = self._validated()[0], values.copy(), self.weights.layout
        truth[at], noise = table[self._lines[at]], TUNING.stray_miss * response.noise
        missed, rival_missed, predicted = map(response.shift, (truth - values, truth - rival, values - rival))
        excess = missed - TUNING.grid_most_trust * np.maximum(predicted, _rms(predicted)) - noise
        unexplained = len(layout.own.rows) * np.maximum(excess, 0.0)[self._random].mean()
        ratio = max(response.jacobian_trust, *(_ratio(missed[rows], predicted[rows]) for rows in (self._random, at)))
        lower, higher = (rival_missed, missed) if layout.degrees[1] < layout.degrees[0] else (missed, rival_missed)
        gain = _ratio(lower[at], higher[at])
        # At a kink both degrees make the same error, at rows too few for validation to be sure of meeting.
        sharp = gain < TUNING.grid_degree_gain**2 and _rms(missed[at]) > noise
        least = 1.0 if sharp else min(1 / TUNING.grid_caution, TUNING.grid_caution * ratio)
        return GridValidation(float(np.clip(ratio, least, TUNING.grid_most_trust)), float(unexplained), gain, sharp)


def _rms(sizes: Array) -> float:
    return float(np.sqrt(np.mean(sizes**2)))


def _ratio(sizes: Array, others: Array) -> float:
    return _rms(sizes) / (_rms(others) + 1e-150)
