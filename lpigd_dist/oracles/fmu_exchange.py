"""Integrates a model-exchange FMU with CVode, stopping exactly at each row and at each event.

FMPy's own loop takes times within 1e-9 of each other for one, and gives up after 500 steps between two of them.
"""

import ctypes
import math
from collections.abc import Callable, Mapping
from typing import Any

from fmpy.sundials import CVodeSolver, cvode
from fmpy.sundials.nvector_serial import NV_DATA_S

from lpigd_dist.oracles.fmu_instance import Experiment, Instance, first_given

# Tighter than most FMUs ask for, since the integrator's error is noise to the differences.
DEFAULT_TOLERANCE = 1e-8
# A step is at most this share of the run, as in FMPy, so that a quiet start does not hide what comes later.
LONGEST_STEP = 1 / 50
# A run has stalled, as at a pole or at ever closer events, if so many steps add only this share to its time.
STALL_STEPS, STALL_SHARE = 10_000, 1e-6
CV_ONE_STEP = 2  # from cvode.h


class ModelExchange:
    """An instance on its way from `start` to `stop`. CVode counts from the start, to keep large times exact."""

    def __init__(self, instance: Instance, experiment: Experiment, start: float, stop: float) -> None:
        self._instance, self._fmu, self._start, self._now = instance, instance.fmu, start, start
        default = instance.description.defaultExperiment
        own = first_given((default and default.tolerance) or None, DEFAULT_TOLERANCE)
        self._tolerance = experiment.tolerance or min(own, DEFAULT_TOLERANCE)
        self._longest = min(experiment.step_size or math.inf, LONGEST_STEP * (stop - start))
        self._elapsed = self._elapsed_before = 0.0
        self._steps = 0
        self._next_event = math.inf

    def begin(self, values: Mapping[str, Any]) -> None:
        self._instance.initialise(values, self._start, self._tolerance)
        self._update_discrete_states()
        self._solver = _Solver(self._instance, self._start, self._longest, self._tolerance)

    def reach(self, time: float, signals: Mapping[str, float]) -> None:
        """Go to a row, where a change of `signals` is an event."""
        while self._now < time:
            self._step(min(time, self._next_event))
        if signals:
            self._event(signals)

    def _step(self, until: float) -> None:
        goal, crossed = until - self._start, False
        if goal - self._elapsed > 4 * math.ulp(goal):
            self._elapsed, crossed = self._solver.one_step(goal)
        if arrived := goal - self._elapsed <= 4 * math.ulp(goal):
            self._now = until
        else:  # on a coarse clock, a step that ends just short of its goal must not seem to be there
            self._now = min(self._start + self._elapsed, math.nextafter(until, -math.inf))
        self._fmu.setTime(self._now)
        self._solver.publish()
        asks_for_event = False
        if self._instance.description.modelExchange.needsCompletedIntegratorStep:
            asks_for_event, ends = self._fmu.completedIntegratorStep()
            self._refuse_end(ends)
        if crossed or asks_for_event or (arrived and until == self._next_event):
            self._event({})
        self._steps += 1
        if self._steps % STALL_STEPS == 0:
            if self._elapsed <= (1 + STALL_SHARE) * self._elapsed_before:
                raise ValueError(f"its steps or events have become too short to pass time {self._now:.15g}")
            self._elapsed_before = self._elapsed

    def _event(self, signals: Mapping[str, float]) -> None:
        self._fmu.enterEventMode()
        self._instance.set(signals)
        self._update_discrete_states()
        self._solver.reset(self._elapsed)

    def _update_discrete_states(self) -> None:
        update = self._fmu.updateDiscreteStates if self._instance.is_fmi3 else self._fmu.newDiscreteStates
        for _ in range(STALL_STEPS):
            again, ends, _, _, is_timed, time = update()
            self._refuse_end(ends)
            if not again:
                self._next_event = time if is_timed and time > self._now else math.inf
                self._fmu.enterContinuousTimeMode()
                return
        raise ValueError(f"its event at time {self._now:.15g} never settles")

    def _refuse_end(self, ends: bool) -> None:
        if ends:
            raise ValueError(f"it ended the simulation at time {self._now:.15g}")


class _Solver(CVodeSolver):
    """FMPy's CVode, a step at a time, since FMI wants the FMU told of each."""

    def __init__(self, instance: Instance, start: float, longest: float, tolerance: float) -> None:
        fmu, description = instance.fmu, instance.description
        self._error: BaseException | None = None

        def nominals(values: Any, count: int) -> None:
            for i in range(count):  # some FMUs leave them unset
                values[i] = 1.0
            fmu.getNominalsOfContinuousStates(values, count)

        super().__init__(
            nx=description.numberOfContinuousStates,
            nz=description.numberOfEventIndicators,
            get_x=fmu.getContinuousStates,
            set_x=fmu.setContinuousStates,
            get_dx=fmu.getContinuousStateDerivatives if instance.is_fmi3 else fmu.getDerivatives,
            get_z=fmu.getEventIndicators,
            get_nominals=nominals,
            set_time=lambda elapsed: fmu.setTime(start + elapsed),
            input=None,
            startTime=0.0,
            maxStep=longest,
            relativeTolerance=tolerance,
        )

    def f(self, *arguments: Any) -> int:
        return self._guarded(super().f, *arguments)

    def g(self, *arguments: Any) -> int:
        return self._guarded(self._indicators, *arguments)

    def _indicators(self, elapsed: float, states: Any, indicators: Any, _: Any) -> None:
        self.set_time(elapsed)
        if not self.discrete:
            self.set_x(NV_DATA_S(states), self.nx)
        self.get_z(indicators, self.nz)

    def _guarded(self, callback: Callable[..., Any], *arguments: Any) -> int:
        """ctypes would swallow an exception. Above 0, CVode tries a shorter step; below, it gives up."""
        try:
            callback(*arguments)
        except BaseException as error:
            self._error = error
            return 1 if isinstance(error, Exception) else -1
        return 0

    def one_step(self, goal: float) -> tuple[float, bool]:
        """The time after one step that does not pass `goal`, and whether an event indicator has changed sign."""
        self._error, reached = None, ctypes.c_double()
        cvode.sundials_cvode.CVodeSetStopTime(ctypes.c_void_p(self.cvode_mem), ctypes.c_double(goal))
        flag = cvode.CVode(self.cvode_mem, goal, self.x, ctypes.byref(reached), CV_ONE_STEP)
        if flag < 0:
            raise self._error or ValueError(f"CVode: {self.error_info[-1] if self.error_info else flag}")
        return reached.value, flag == cvode.CV_ROOT_RETURN

    def publish(self) -> None:
        """Give the FMU the accepted states, in place of the last that CVode tried."""
        if not self.discrete:
            self.set_x(self.px, self.nx)
