"""What is minimised: least squares over a simulator's rows, or the loss behind a gradient oracle."""

from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from lpigd_dist.calls import Array, Indices, Mask
from lpigd_dist.solver.asking import Asking
from lpigd_dist.solver.evaluations import EvaluationFailed, Evaluations
from lpigd_dist.solver.inference.solution import Evidence
from lpigd_dist.solver.optimize.models import LocalModel
from lpigd_dist.solver.optimize.protocol import TrialStep
from lpigd_dist.solver.setting import FitSetting
from lpigd_dist.solver.surrogate.protocol import Surrogate, SurrogateError, Weights

Model = TypeVar("Model", bound=LocalModel, covariant=True)


@dataclass(frozen=True)
class Iterate(Generic[Model]):
    """How the fit stands at one z. Errors and distances are in standard errors."""

    model: Model
    weights: Weights
    errors: SurrogateError
    answer: Array  # This is z, or the end of a last step that needs no call.
    remaining: float  # This is the distance from there to the model's minimum.
    derivative_error: float = 0.0  # Derivatives in theta that are not exact may shift the answer by this much.
    flatness: float = 1.0  # An error in the gradient moves the answer this many times as far as the model says.
    mean_loss: float | None = None
    wants_derivatives: bool = False  # Better derivatives are due, whatever their error.
    suspects_noise: bool = False
    weak: bool = False  # Some parameter has next to no effect here.
    jacobian_cost: float = 1.0  # A whole Jacobian takes the calls of this many steps.
    jacobian_noise: float = 0.0  # The oracle's noise makes this relative error in the differences.

    @property
    def estimate(self) -> float:
        """The distance from the answer to the optimum over all rows, which a sample's optimum misses too."""
        error = np.hypot(self.flatness * np.hypot(self.errors.total, self.derivative_error), self.remaining)
        return float(np.sqrt((error**2 + len(self.answer) * (1 - self.weights.share)) / self.weights.share))


class Objective(Generic[Model]):
    """It owns the current z, the surrogate and the derivatives, and makes the calls that the search decides on."""

    iterate: Iterate[Model]  # This is from the last `look`.
    surrogate: Surrogate

    def __init__(self, setting: FitSetting, evaluations: Evaluations, start: Array) -> None:
        self.setting, self.space, self.evaluations, self.z = setting, setting.space, evaluations, start
        self.near = False  # The search sets this once it is time for all rows.
        self.careful = False  # It sets this when steps keep failing, as they do across a kink.
        self.jumps = False  # The outputs have been seen to jump as theta moves.
        self.radius = np.inf  # It sets this to the optimiser's.
        self.obstacle = ""  # This says why there is no minimum here, if `explore` has found that.
        self.failure: EvaluationFailed | None = None  # This is the last trial's, if it failed.
        self._fallbacks = [start]

    def take_over(self) -> None:
        """Begin with the calls that an earlier fit has made at and around z."""

    def look(self) -> Asking[Iterate[Model]]:
        """Make the calls that are planned, and sum over the rows."""
        while True:
            try:
                self.evaluations.sites = self.surrogate.sites
                self.iterate = yield from self._look()
                return self.iterate
            except EvaluationFailed:
                # A new node may fail only because the last step went too far. If it fails at the start too, say so.
                self._fallbacks = [z for z in self._fallbacks if not np.array_equal(z, self.z)]
                if not self._fallbacks:
                    raise
                self.z = self._fallbacks[-1]

    def trial(self, z: Array, gradient: bool = False) -> Asking[TrialStep | None]:
        try:
            self.evaluations.sites, self.failure = self.surrogate.sites, None
            with np.errstate(over="ignore", invalid="ignore"):
                found = yield from self._trial(self.space.snapped(z), gradient)
        except EvaluationFailed as failure:
            self.failure = failure
            return None
        return found if np.isfinite(found.gradient).all() and found.rise < np.inf else None

    def accept(self, trial: TrialStep) -> None:
        self._fallbacks, self.z, self.obstacle = [self._fallbacks[0], self.z], trial.z, ""
        self.evaluations.trim()

    def blocked(self, move: Array) -> Asking[Mask]:
        site, works = np.array([self.failure.site if self.failure else 0]), []
        for part in np.diag(move):
            works.append((yield from self.evaluations.succeeds([(site, self.space.snapped(self.z + part))])))
        return ~np.array(works)

    def row_gradients(self, rows: Indices, points: list[Array]) -> Asking[list[Array]]:
        """These calls go into a table of their own, as the textbook's methods keep none."""
        scratch = Evaluations(self.setting.problem, self.space, self.evaluations.reading, self.setting.sites)
        scratch.rounding, scratch.reason = self.evaluations.rounding, self.evaluations.reason
        found = yield from self._row_gradients(scratch, rows, points)
        unit, space = self.iterate.model.unit, self.space
        return [
            unit * (len(self.setting.sites.rows) * each + space.prior_gradient(z))
            for each, z in zip(found, points, strict=True)
        ]

    def tolerance(self) -> float:
        """In standard errors. With `epsilon`, this distance keeps the mean loss within that of its minimum."""
        method = self.setting.method
        return method.tolerance if method.epsilon is None else self._tolerance_for(method.epsilon)

    def validate(self) -> bool:
        """Plan calls that test the error estimate. False if they have been made."""
        return self.surrogate.validate()

    def relinearise(self, goal: float) -> Asking[bool]:
        """Plan or take better derivatives in theta, to an error of `goal`. False if there are none to be had."""
        raise NotImplementedError

    def measure_noise(self) -> Asking[bool]:
        """True if the oracle's noise is not what it was taken for."""
        raise NotImplementedError

    def takes_jumps_for_noise(self) -> bool:
        """Differences keep straddling jumps. True if they are small, and the noise has been raised to their size."""
        return False

    def explore(self) -> Asking[bool]:
        """Look far along whatever has next to no effect here. True if that has moved z or added nodes."""
        raise NotImplementedError

    def finish(self) -> Asking[None]:
        """Make the calls that only the standard errors need."""
        yield from ()

    def evidence(self) -> Evidence:
        raise NotImplementedError

    def _look(self) -> Asking[Iterate[Model]]:
        raise NotImplementedError

    def _trial(self, z: Array, gradient: bool) -> Asking[TrialStep]:
        raise NotImplementedError

    def _row_gradients(self, table: Evaluations, rows: Indices, points: list[Array]) -> Asking[list[Array]]:
        raise NotImplementedError

    def _tolerance_for(self, epsilon: float) -> float:
        raise NotImplementedError
