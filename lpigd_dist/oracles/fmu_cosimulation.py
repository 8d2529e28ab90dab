"""Steps a co-simulation FMU from row to row. FMPy's own loop reads only on a regular grid."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from lpigd_dist.oracles.fmu_instance import Experiment, Instance, first_given

# FMI allows no read between setting an input and the next step. A step of this share of the rows' spacing
# lets an output that follows a signal at once, as a voltage follows a current, show that row's signal.
NUDGE = 1e-6
# Steps to the stop time when neither the job nor the FMU gives a size, as FMPy takes.
DEFAULT_STEPS = 500
# Times closer than this share of a step are the same time.
SAME_TIME = 1e-6


class CoSimulation:
    """An instance on its way from `start` through `times`, which rise."""

    def __init__(
        self, instance: Instance, experiment: Experiment, start: float, times: list[float], is_trajectory: bool
    ) -> None:
        self._instance, self._start, self._now, self._steps = instance, start, start, 0
        interface, default = instance.description.coSimulation, instance.description.defaultExperiment
        internal = interface.fixedInternalStepSize or None
        self._any_step = not internal and interface.canHandleVariableCommunicationStepSize
        self._tolerance = first_given(experiment.tolerance, default and default.tolerance)
        self._resolution = 4 * math.ulp(max(abs(start), abs(times[-1])))  # a microsecond, for times since 1970
        gaps = np.diff(np.unique([start, *times]))
        spacing = _shortest(float(gaps.min()), self._resolution) if len(gaps) else 1.0
        size = first_given(experiment.step_size, internal, (default and default.stepSize) or None)
        self._size = size or (spacing / DEFAULT_STEPS if not is_trajectory else math.inf if self._any_step else spacing)
        self._nudge = max(NUDGE * min(spacing, self._size), self._resolution)
        self._pending: Mapping[str, float] = {}

    def begin(self, values: Mapping[str, Any]) -> None:
        self._instance.initialise(values, self._start, self._tolerance)

    def reach(self, time: float, signals: Mapping[str, float]) -> None:
        """Go to a row, where `signals` take effect. They are set just before a step, so that no read follows a set."""
        if self._any_step:
            gap = time - self._now
            steps = max(1, math.ceil((gap - self._resolution) / self._size - SAME_TIME)) if gap > 0 else 0
            for left in range(steps, 0, -1):
                self._step_to(time - (time - self._now) * (left - 1) / left)
        else:
            steps = round((time - self._start) / self._size)
            if (
                abs(self._start + steps * self._size - time)
                > SAME_TIME * self._size * max(1, steps - self._steps) + self._resolution
            ):
                raise ValueError(
                    f"it takes only steps of {self._size:g}, which miss time {time:.15g}. Set [oracle] step_size"
                )
            while self._steps < steps:
                self._steps += 1
                self._step_to(self._start + self._steps * self._size)
        self._pending = signals or self._pending
        if self._any_step and (signals or self._now == self._start):
            self._step_to(self._now + self._nudge)

    def _step_to(self, time: float) -> None:
        self._instance.set(self._pending)
        self._pending = {}
        outcome = self._instance.fmu.doStep(self._now, time - self._now if self._any_step else self._size)
        if self._instance.is_fmi3 and outcome[1]:
            raise ValueError(f"it ended the simulation at time {self._now:.15g}")
        self._now = time


def _shortest(value: float, error: float) -> float:
    """The number with the fewest digits within `error` of it: 0.1 for the gap between two large times."""
    candidates = (float(f"{value:.{digits}e}") for digits in range(17))
    return next(each for each in candidates if abs(each - value) <= error)
