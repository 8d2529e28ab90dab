"""How far one grid's interpolation may have moved the answer.

The estimate starts from the change in the summed gradient when the rival degree takes the degree's place, which costs
no calls. An audit then calls the oracle at rows. It scales that change by the size of the true misses over the
predicted ones, and adds, with no credit for cancelling, whatever both degrees missed alike.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lpigd_dist.calls import Array, Indices
from lpigd_dist.interpolation.sites import EMPTY
from lpigd_dist.interpolation.table import Table
from lpigd_dist.solver.grid_weights import CollapsedWeights, KeptWeights, Pass
from lpigd_dist.solver.nodes import Doubt, Known

SAMPLE, SAMPLE_NUMBERS = 2000, 2**21  # rows that stand for all, and the most values and slopes that they may hold
LEAST_AUDITED, AUDITED_A_NODE = 24, 0.05  # random rows
SUSPECTS = 8  # more, where the two degrees differ most
SLOPED_AUDITS, SLOPED_SUSPECTS = 4, 2  # those of each kind that also get slopes
MOST_TRUST = 2.0  # misses beyond this multiple of their prediction are taken as unexplained
SURE_TRUST, CAUTION = 0.25, 5.0  # a few rows may shrink the estimate to this share; further only with this margin
SMOOTH_GAIN = 4.0  # if two more degrees cut the misses by less, the oracle may have a kink
NOISE_REACH = 4.0  # a miss within this many times the oracle's noise is no fault of the grid
UNCANCELLED = 0.3  # a small sum may be luck: errors are never trusted to cancel round one node to below this share


@dataclass(frozen=True)
class Findings:
    """Of an audit."""

    trust: float = 1.0  # the true misses over the predicted ones
    unexplained: float = 0.0  # in standard errors
    higher_degree_gain: float = 1.0  # the misses of the lower of the two degrees over those of the higher
    sharp: bool = False


@dataclass(frozen=True)
class Response:
    """What errors at the sample's rows do to the answer, in standard errors."""

    pull: Callable[[Array], Array]  # from errors in the values, (k, q), to (k,)
    noise: float  # the pull of the oracle's noise in one row's values
    slope_noise: float = 0.0  # and in its slopes
    blur: float = 0.0  # the slopes' relative difference between the two degrees
    slope_trust: float = 0.0  # in an audit, their true misses over that difference


class Assessor:
    def __init__(self, weights: CollapsedWeights | KeptWeights) -> None:
        setting, layout, own = weights.setting, weights.layout, weights.layout.own
        numbers = len(setting.space) * (setting.measured.y.shape[1] if setting.measured else 1)
        size = min(len(own.rows), int(np.clip(SAMPLE_NUMBERS // max(numbers, layout.window), 200, SAMPLE)))
        # The same order on every grid, so that a row which showed a miss is audited again.
        at = np.random.default_rng(setting.method.seed).choice(len(own.rows), min(len(own.rows), SAMPLE), False)[:size]
        self.weights, self._lines = weights, own.row_line[at]
        self._measured = setting.measured.take(own.rows[at]) if setting.measured else None
        self._versions = [layout.block(self._lines).weights(degree) for degree in layout.degrees]
        self._random = np.arange(min(max(LEAST_AUDITED, int(AUDITED_A_NODE * len(weights.nodes))), size))
        self._suspects, self._pending = EMPTY, False
        self._site_norm = float(np.linalg.norm(np.bincount(own.row_line)))
        self.findings = Findings()

    def audit(self) -> None:
        self._pending = True

    def wanted(self) -> tuple[Indices, Indices]:
        """The rows' sites that an audit still needs values at, and slopes at."""
        if not self._pending:
            return EMPTY, EMPTY
        starts = self.weights.layout.own.line_start
        valued, sloped = (np.unique(np.searchsorted(starts, self._lines[at], "right") - 1) for at in self._audited())
        return valued, sloped

    def doubt(self, known: Known, last: Pass) -> Doubt:
        weights, rows = self.weights, len(self.weights.layout.own.rows)
        values, rival = self._interpolated(known.values)
        response = self._respond(known, last, values)
        predicted = response.pull(values - rival)
        if self._pending:
            self.findings, self._pending = self._find(known, response, values, rival), False
        self._suspects = np.argsort(-predicted)[:SUSPECTS]
        shift = np.dot(last.gradient - weights.rival_gradient(known.values, known.slopes, last.reducer), known.whiten)
        node_norm = np.linalg.norm(weights.totals[0])  # what the sum makes of errors that each cover one node's rows
        scattered = response.blur * np.sqrt(np.size(shift))  # errors in the slopes meet each row's residual
        between = np.linalg.norm([max(np.linalg.norm(shift), scattered), UNCANCELLED * node_norm * _rms(predicted)])
        floor = float(np.hypot(self._site_norm * response.noise, np.sqrt(rows) * response.slope_noise))
        error = np.linalg.norm([self.findings.trust * between, self.findings.unexplained, node_norm * response.noise])
        return Doubt(max(float(error), floor), floor, self.findings.trust * response.blur, sharp=self.findings.sharp)

    def _audited(self) -> tuple[Indices, Indices]:
        return np.r_[self._random, self._suspects], np.r_[
            self._random[:SLOPED_AUDITS], self._suspects[:SLOPED_SUSPECTS]
        ]

    def _interpolated(self, table: Table) -> list[Array]:
        at_nodes = self.weights.layout.spread(table)
        return [(version @ at_nodes).reshape(-1, *table.data.shape[1:]) for version in self._versions]

    def _respond(self, known: Known, last: Pass, values: Array) -> Response:
        if last.reducer is None or self._measured is None:
            noise = known.noise[:, None] * known.whiten if known.whiten.ndim else known.noise * known.whiten
            return Response(
                lambda errors: np.linalg.norm(np.dot(errors, known.whiten), axis=1), float(np.linalg.norm(noise))
            )
        terms, _ = last.reducer.rows(self._measured, values)
        slopes, rival = (version @ known.whiten for version in self._interpolated(known.slopes))
        root, trust = np.sqrt(terms.weight)[:, :, None], 0.0
        predicted = np.linalg.norm(root * (slopes - rival), axis=(1, 2))
        if self._pending:
            at = self._audited()[1]
            missed = np.linalg.norm(root[at] * (known.slopes[self._lines[at]] @ known.whiten - slopes[at]), axis=(1, 2))
            trust = _ratio(missed, predicted[at])
        return Response(
            lambda errors: np.linalg.norm(np.einsum("kq,kqr->kr", terms.weight * errors, slopes), axis=1),
            _rms(np.linalg.norm((terms.weight * known.noise)[:, :, None] * slopes, axis=(1, 2))),
            _rms(np.linalg.norm(terms.slope * known.noise, axis=1) * np.linalg.norm(known.slope_noise @ known.whiten)),
            _rms(predicted) * float(np.sqrt(len(self.weights.layout.own.rows) / max(slopes.shape[2], 1))),
            trust,
        )

    def _find(self, known: Known, response: Response, values: Array, rival: Array) -> Findings:
        at, truth, layout = self._audited()[0], values.copy(), self.weights.layout
        truth[at] = known.values[self._lines[at]]
        missed, rival_missed, predicted = map(response.pull, (truth - values, truth - rival, values - rival))
        allowed = MOST_TRUST * np.maximum(predicted, _rms(predicted)) + NOISE_REACH * response.noise
        unexplained = len(layout.own.rows) * np.maximum(missed - allowed, 0.0)[self._random].mean()
        ratios = [_ratio(missed[rows], predicted[rows]) for rows in (self._random, at)]
        lower, higher = (rival_missed, missed) if layout.degrees[1] < layout.degrees[0] else (missed, rival_missed)
        ratio, gain = max(*ratios, response.slope_trust), _ratio(lower[at], higher[at])
        # At a kink both degrees make the same error, at rows too few for an audit to be sure of meeting.
        sharp = gain < SMOOTH_GAIN and _rms(missed[at]) > NOISE_REACH * response.noise
        trust = np.clip(ratio, 1.0 if sharp else min(SURE_TRUST, CAUTION * ratio), MOST_TRUST)
        return Findings(float(trust), float(unexplained), gain, sharp)


def _rms(sizes: Array) -> float:
    return float(np.sqrt(np.mean(sizes**2)))


def _ratio(sizes: Array, others: Array) -> float:
    return _rms(sizes) / (_rms(others) + 1e-150)
