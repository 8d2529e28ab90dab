"""Gauss-Newton steps within bounds and a trust region (Levenberg-Marquardt).

The region is a ball in relative changes of the parameters, so a step cannot send a parameter that hardly matters to
where it matters no more. A step that bends out of a curved valley is corrected from its own values, which costs no
Jacobian.
"""

import numpy as np
import scipy

from lpigd_dist.calls import Array, Mask
from lpigd_dist.errors import JobError
from lpigd_dist.solver.caller import Asking
from lpigd_dist.solver.curvature import NEAR
from lpigd_dist.solver.metric import Quadratic
from lpigd_dist.solver.setting import Setting
from lpigd_dist.solver.survey import Trial
from lpigd_dist.solver.surveyor import Surveyor

FIRST_RADIUS, LEAST_RADIUS = 1.0, 1e-3  # the least is what a search for a step starts from after one has failed
POOR, GOOD = 0.25, 0.7  # shares of the predicted decrease at which the region shrinks and grows
ENOUGH = 1e-3  # the share at which a step is taken
LARGEST_CORRECTION = 0.5  # of the step
MISMATCH = 0.5  # standard errors by which the interpolated loss's minimum may differ from the gradient's zero
OVERSTEP = 1.3  # of the radius, that bounds may make of a step
TRIES = 14


class GaussNewton:
    extrapolates, most_steps = True, 3000

    def __init__(self, setting: Setting) -> None:
        if setting.measured is None:
            raise JobError(
                'optimizer = "gauss-newton" needs a simulator\'s residuals, and this is a gradient oracle. '
                'Use "lbfgs", "nesterov" or "gd".'
            )
        self._radius = FIRST_RADIUS

    def step(self, surveyor: Surveyor) -> Asking[Trial | None]:
        survey, space = surveyor.survey, surveyor.space
        model = survey.quadratic
        sizes, radius = self._sizes(surveyor), self._radius
        for tried in range(TRIES):
            damping = self._damping(model, sizes)
            move = model.minimum(model.gradient, damping)
            plain = tried or damping.any() or surveyor.anchor is not surveyor.point
            if not plain and (correction := surveyor.curvature.correction(model)) is not None:
                curved = model.minimum(model.gradient, correction=correction)
                move = curved if np.linalg.norm(curved / sizes) <= self._radius else move
            if np.array_equal(space.snapped(survey.z + move), survey.z):
                break
            trial = yield from surveyor.attempt(survey.z + move)
            gain = self._gain(surveyor, move, trial)
            if trial and gain < POOR:
                surprise = model.surprise(trial.point.z - survey.z, trial.sums.gradient)
                corrected = model.minimum(model.gradient + surprise, damping)
                if np.linalg.norm((corrected - move) / sizes) < LARGEST_CORRECTION * np.linalg.norm(move / sizes):
                    second = yield from surveyor.attempt(survey.z + corrected)
                    if self._gain(surveyor, move, second) > gain:
                        trial, gain = second, self._gain(surveyor, move, second)
            length = float(np.linalg.norm(move / sizes))
            if gain < POOR:
                self._radius = length / (2 if gain > 0 else 3)
            elif gain > GOOD:
                self._radius = max(self._radius, 3 * length if damping.any() else length)
            # A step that is poor although shorter than the interpolation error shows that the nodes are to blame.
            doubtful = gain < POOR and model.length(move) < survey.doubt.error and not survey.weights.exact
            if gain > ENOUGH and not doubtful:
                return trial
            if doubtful or surveyor.anchor is not surveyor.point:
                break
        self._radius = max(self._radius, radius / 10, LEAST_RADIUS)
        return None

    @staticmethod
    def _sizes(surveyor: Surveyor) -> Array:
        """A start of 0 says nothing of a parameter's size, so take the change that would explain all the residuals."""
        survey, space = surveyor.survey, surveyor.space
        explaining = np.sqrt(2 * abs(survey.loss)) / survey.quadratic.axes.lengths
        sizes = space.sizes(survey.z)
        return (
            np.where(space.start == 0, np.maximum(np.abs(survey.z), np.minimum(explaining, 1e6 * sizes)), sizes)
            + 1e-300
        )

    @staticmethod
    def _gain(surveyor: Surveyor, move: Array, trial: Trial | None) -> float:
        """The actual decrease over the predicted one, giving the step the benefit of what the loss cannot resolve."""
        if trial is None:
            return -np.inf
        survey = surveyor.survey
        model, mismatch = survey.quadratic, 0.0 if survey.weights.exact else max(MISMATCH, 2 * survey.doubt.error)
        slack = 3 * surveyor.noise_norm + 1e-14 * abs(survey.loss)
        mismatch += survey.doubt.from_slopes
        if model.distance < min(4 * mismatch, NEAR):
            slack += mismatch * model.length(move)
        return (survey.loss - surveyor.loss(trial) + slack) / max(
            model.decrease(move), -float(model.gradient @ move) / 2, 1e-100
        )

    def _damping(self, model: Quadratic, sizes: Array) -> Array:
        """What keeps the step within the region, as the diagonal of a root."""
        if np.linalg.norm(model.newton / sizes) <= self._radius:
            return np.zeros(len(sizes))
        pressed = ((model.low == 0) & (model.gradient > 0)) | ((model.high == 0) & (model.gradient < 0))
        damping = self._damping_without_bounds(model, sizes, ~pressed)
        # A parameter that the gradient presses against its bound may still be drawn off it by the others.
        if np.linalg.norm(model.minimum(model.gradient, damping) / sizes) > OVERSTEP * self._radius:
            return self._damping_without_bounds(model, sizes, np.ones(len(sizes), bool))
        return damping

    def _damping_without_bounds(self, model: Quadratic, sizes: Array, free: Mask) -> Array:
        _, singular, vt = np.linalg.svd((model.axes.root * sizes)[:, free], full_matrices=False)
        pulls = vt @ (model.gradient * sizes)[free]

        def excess(log_damping: float) -> float:
            return float(np.linalg.norm(pulls / (singular**2 + np.exp(log_damping))) - self._radius)

        most = np.log(np.linalg.norm(pulls) / self._radius + 1e-300) + 1
        least = most - 80  # lost in the rounding of any curvature
        return (
            np.exp((scipy.optimize.brentq(excess, least, most, xtol=1e-3) if excess(least) > 0 else least) / 2) / sizes
        )
