"""What the Gauss-Newton model leaves out, as the steps have shown it, and the error that this leaves in an answer.

Residuals times the model's second derivatives shift the answer in proportion to how far from it the Jacobian was
taken (`shift`). The second derivatives alone bend a step by the square of its length (`bend`).
"""

from collections import deque

import numpy as np

from lpigd_dist.calls import Array
from lpigd_dist.solver.metric import Quadratic
from lpigd_dist.solver.survey import Point, Survey, Trial

NEAR = 10.0  # standard errors: what was measured over a longer way says little of the directions that are left
LEAST_SHIFT, UNKNOWN_SHIFT = 0.05, 0.25
SHARP_SHIFT = 0.4  # rows cross a kink as theta moves, and each one jolts the gradient
UNSEEN_SHIFT, REMEMBERED = 2.0, 4  # the worst direction may have this many times the shift of the last few moves
LARGEST_SHIFT = 0.35  # that is remembered
UNKNOWN_BEND, FAR_BEND = 3.0, 0.3
FLATTEST, STEEPEST = 0.2, 1e4  # of the true curvature over the model's
STALE_INFORMATION = 0.05  # the relative change of the Jacobian since it was taken, that standard errors can bear
CONTRACTING = 0.3  # an old Jacobian serves while each step is this much shorter than the last


class Curvature:
    def __init__(self) -> None:
        self.shift = 0.0  # as last measured
        self._shifts: deque[float] = deque([0.0], maxlen=REMEMBERED)
        self._kinked = False  # that move was short, and the oracle has kinks
        self.refused = False  # the oracle has failed at a step shorter than NEAR, so none is taken on trust
        self._secant: tuple[Array, Array] | None = None  # a move of the Jacobian, and what it did to the gradient
        self._bends, self._last_step, self._corrected = (UNKNOWN_BEND, 0.0), np.inf, False

    def note_step(self, survey: Survey, trial: Trial) -> None:
        model, move = survey.quadratic, trial.point.z - survey.z
        self._corrected = self.correction(model) is not None and model.distance < 1
        self._last_step = length = max(model.length(move), 1e-100)
        unforeseen = np.linalg.norm(model.surprise(move, trial.sums.gradient) @ model.whiten)
        bend = max(float(unforeseen) - survey.doubt.blur * length - 3 * survey.doubt.floor, 0.0) / length**2
        self._bends = (bend if length < 3 * NEAR else max(bend, FAR_BEND)), self._bends[0] / 2

    def note_jacobian(self, survey: Survey, move: Array, change: Array) -> None:
        """A Jacobian taken `move` further on has made this `change` in the gradient."""
        shift = np.linalg.norm(change @ survey.model.whiten) - 3 * survey.doubt.floor
        length = max(survey.quadratic.length(move), 1e-100)
        shift = float(max(shift, 0.0) / length)
        # A minimum can lie on a kink, which a short move that happens not to cross it does not remove.
        if survey.doubt.sharp and length < 1 and SHARP_SHIFT < self.shift / 2 > shift:
            self.shift /= 2
        else:
            self._secant, self.shift, self._kinked = (move, change), shift, survey.doubt.sharp and length < 1
        # While theta is still on its way, the bend acts on the residuals that the next step will remove.
        lasting = shift - 2 * self._bends[0] * max(survey.model.distance, length)
        self._shifts.append(min(lasting, LARGEST_SHIFT) if length < 3 * NEAR else 0.0)

    def correction(self, model: Quadratic) -> Array | None:
        """(r, r) root of the true curvature in whitened coordinates, as far as the last change of Jacobian shows it."""
        if self._secant is None or model.distance > NEAR / 2 or not model.axes.whiten.size:
            return None
        move, change = model.axes.root @ self._secant[0], self._secant[1] @ model.axes.whiten
        length = np.linalg.norm(move)
        if not 0 < length < NEAR:
            return None
        move, change = move / length, change / length
        along = float(move @ change)
        if self._kinked:  # a kink only ever steepens the loss, across itself
            extra = np.outer(change, change) / max(along, float(np.linalg.norm(change)) / 10, 1e-100) * (along > 0)
        else:
            extra = np.outer(change, move) + np.outer(move, change) - along * np.outer(move, move)
        values, vectors = np.linalg.eigh(np.eye(len(move)) + extra)
        return np.sqrt(np.clip(values, FLATTEST, STEEPEST))[:, None] * vectors.T

    def last_step(self, survey: Survey, anchor: Point) -> tuple[Array, float]:
        """The step that may be taken without a call, perhaps none, and the distance from the optimum after it."""
        model, shift, stencil = survey.quadratic, self._trusted_shift(survey), anchor.stencil
        one_sided = (stencil.ahead - stencil.z)[~stencil.central] if stencil else np.zeros(0)
        bias = min(self.shift, UNKNOWN_SHIFT) * max(map(model.length, one_sided), default=0.0) / 2
        missed = (survey.doubt.blur + max(self._bends) * model.distance) * model.distance
        stepped = (shift * model.length(survey.z + model.newton - anchor.z) + missed) / max(1 - shift, FLATTEST)
        distance = model.distance
        if anchor.z is survey.z and (root := self.correction(model)) is not None:
            distance = abs(float(model.gradient @ model.minimum(model.gradient, correction=root))) ** 0.5
        stayed = (distance + shift * model.length(survey.z - anchor.z)) * max(self.leverage, 1 + min(shift, 1.0) / 2)
        if stepped < stayed and distance < NEAR and not self.refused:
            return model.newton, float(np.hypot(stepped, bias))
        return 0 * model.newton, float(np.hypot(stayed, bias))

    def outdates_errors(self, survey: Survey, anchor: Point) -> bool:
        """Whether the Jacobian is too old for standard errors."""
        return self._bends[0] * survey.quadratic.length(survey.z - anchor.z) > STALE_INFORMATION

    def outdates_steps(self, survey: Survey, anchor: Point, allowed: float) -> bool:
        """Whether the Jacobian is too old to go on with, if it may shift the answer by `allowed`."""
        distance, error = survey.model.distance, survey.doubt.error
        if distance > max(CONTRACTING * self._last_step, 2 * error, NEAR / 10):
            return True
        if self._corrected and self.shift > SHARP_SHIFT:  # the old Jacobian would only undo the correction
            return True
        shifted = self._trusted_shift(survey) * survey.quadratic.length(survey.z - anchor.z)
        # Renewal waits while a cheap step, or new nodes, will still move theta by more than the old Jacobian does.
        coming = max(3 * distance * (distance > 4 * allowed), 2 * error * (error * self.leverage > 2.2 * allowed))
        return shifted > max(allowed, coming)

    @property
    def leverage(self) -> float:
        """Large residuals can make the loss flatter than its model, so that an error in the gradient moves more."""
        return float(1 / np.sqrt(1 - self._worst_shift))

    @property
    def _worst_shift(self) -> float:
        return UNSEEN_SHIFT * max(0.0, *self._shifts)

    def _trusted_shift(self, survey: Survey) -> float:
        near = self._secant is not None and survey.quadratic.length(self._secant[0]) < NEAR
        return max(
            self.shift, self._worst_shift, SHARP_SHIFT if survey.doubt.sharp else LEAST_SHIFT if near else UNKNOWN_SHIFT
        )
