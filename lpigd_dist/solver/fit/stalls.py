"""Whether a search is still getting anywhere, from what its steps and its new derivatives have achieved."""

from collections import deque

import numpy as np

from lpigd_dist.solver.fit.objective import Iterate
from lpigd_dist.solver.fit.policy import Action
from lpigd_dist.solver.optimize.models import LocalModel
from lpigd_dist.solver.optimize.protocol import TrialStep
from lpigd_dist.solver.tuning import TUNING


class StallDetector:
    """A step is idle if it promised little, and the steps since the last progress have gained next to nothing."""

    def __init__(self) -> None:
        self.idle_steps, self.stuck = 0, False
        self.tried = frozenset[Action]()  # These remedies have been tried since the last progress.
        self._gained, self._least_distance = 0.0, np.inf  # Both count from the last progress.
        self._refused: list[tuple[float, float]] = []  # These are the length and rise of each step refused here.
        self._visited: deque[bytes] = deque(maxlen=TUNING.patience)
        self._least_error = np.inf  # The derivatives have had no smaller error since anything else was done.
        self._futile_renewals = 0  # So many renewals of the derivatives have not halved it.
        self._repeated_renewals = 0  # So many have followed another, with no real gain since.

    @property
    def renewals_fail(self) -> bool:
        return self._futile_renewals > TUNING.patience // 2

    def renewing(self, iterate: Iterate) -> bool:
        """The derivatives are about to be renewed. True if that keeps failing.

        Fresh probes settle them at once, unless they straddle jumps, large or small.
        """
        error = iterate.derivative_error
        futile = error > self._least_error / 2
        again = self._least_error < np.inf and self.idle_steps > 0
        self.idle_steps += again
        self._repeated_renewals += again or (futile and iterate.model.distance < 1 < 10 * error)
        self._futile_renewals, self._least_error = self._futile_renewals + futile, min(error, self._least_error)
        self.stuck |= self._repeated_renewals > TUNING.patience
        return self._repeated_renewals > 2

    def forget_renewals(self) -> None:
        self._futile_renewals, self._least_error = 0, np.inf

    def meets_jump(self, model: LocalModel, trial: TrialStep) -> bool:
        """Whether the loss rose as much over this short step as over a far longer one, which no smooth loss does."""
        move = trial.z - model.z
        length, promised = float(np.linalg.norm(move / model.sizes)), -float(model.gradient @ move)
        alike = any(2 * length < longer and rise / 1.5 < trial.rise < 1.5 * rise for longer, rise in self._refused)
        self._refused = [] if trial.steps else [*self._refused, (length, trial.rise)]
        return bool(alike and promised < 1 and trial.rise > 10 * max(promised, model.slack(move)))

    def count(self, model: LocalModel, trial: TrialStep, least_gain: float) -> None:
        move = trial.z - model.z
        if trial.steps:
            # Coarse nodes can make each of two points look lower than the other.
            self.stuck |= trial.z.tobytes() in self._visited
            self._visited.append(trial.z.tobytes())
            self._gained -= trial.rise
            self._repeated_renewals *= trial.rise >= -1
        if self._gained > least_gain + model.slack(move):
            self.progress()
        elif trial.steps or -model.gradient @ move < 1:
            self.idle_steps += 1

    def follow(self, iterate: Iterate, smooth: bool) -> None:
        """For a `smooth` loss, a surely shorter distance is progress too."""
        distance = iterate.model.distance
        sure = np.hypot(distance, iterate.derivative_error / 2) if distance else np.inf
        if self.idle_steps and smooth and sure < self._least_distance / 2:
            self.progress()
        if not self.idle_steps:
            self._least_distance = distance if self._gained == 0 else min(self._least_distance, distance)

    def progress(self) -> None:
        self.idle_steps, self._gained, self.tried = 0, 0.0, frozenset()

    def after_remedy(self) -> None:
        """A remedy earns a few more steps."""
        self.stuck, self.idle_steps = False, min(self.idle_steps, TUNING.patience - 2)

    def after_new_noise(self) -> None:
        self._repeated_renewals = self.idle_steps = 0
        self.stuck = False
        self.forget_renewals()

    def after_long_step(self) -> None:
        self.stuck, self.idle_steps, self._least_distance, self._refused = False, 0, np.inf, []
