"""Runs an unpacked FMU to the times of a trajectory, or to its stop time."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from fmpy import simulation

from lpigd_dist.calls import Array
from lpigd_dist.oracles.protocol import CallFailed, Signature

# FMI allows no read between setting an input and the next step. A step of this share of the rows' spacing
# lets an output that follows a signal at once, as a voltage follows a current, show that row's signal.
NUDGE = 1e-6
# Steps to the stop time when neither the job nor the FMU gives a size, as FMPy takes.
DEFAULT_STEPS = 500
# Times closer than this share of a step are the same time.
SAME_TIME = 1e-6
# Model exchange: tighter than FMPy's 1e-5, since the integrator's error is noise to the differences.
DEFAULT_TOLERANCE = 1e-8


class Runner:
    """Each call gets a new instance, since many FMUs do not reset fully."""

    def __init__(
        self,
        folder: str,
        description: Any,
        signature: Signature,
        variables: Mapping[str, str],
        start_time: float | None,
        stop_time: float | None,
        step_size: float | None,
        tolerance: float | None,
    ) -> None:
        self.folder, self.description, self.signature = folder, description, signature
        declared = {variable.name: variable for variable in description.modelVariables}
        self.variables = {name: declared[theirs] for name, theirs in variables.items()}
        self.signals = [variables[name] for name in signature.along[1:]]
        self.fmi3 = description.fmiVersion.startswith("3")
        default = description.defaultExperiment
        self.start_time = _first(start_time, None if signature.along[1:] else _first(default and default.startTime, 0))
        self.stop_time = _first(stop_time, default and default.stopTime, (self.start_time or 0) + 1)
        cosimulation = description.coSimulation
        internal = cosimulation and cosimulation.fixedInternalStepSize
        self.step_size = _first(step_size, internal or None, (default and default.stepSize) or None)
        self.any_step = not internal and cosimulation and cosimulation.canHandleVariableCommunicationStepSize
        self.tolerance = _first(tolerance, default and default.tolerance)
        self.log: deque[str] = deque(maxlen=10)

    def call(self, x: Array, theta: Array, along: Array | None) -> Array:
        rows = np.array([[self.stop_time]]) if along is None else along
        order = np.argsort(rows[:, 0], kind="stable")
        rows = rows[order]
        start = rows[0, 0] if self.start_time is None else min(self.start_time, rows[0, 0])
        self.log.clear()
        try:
            outputs = self._run(self._start_values(x, theta), float(start), rows)
        except Exception as error:  # FMPy raises plain Exception
            raise CallFailed("error", "\n".join([f"The FMU failed: {error}", *self.log])) from None
        return outputs[np.argsort(order)]

    def _start_values(self, x: Array, theta: Array) -> dict[str, Any]:
        values = self.signature.by_name(x, theta, None)
        for name, index in zip(self.signature.inputs, x.tolist(), strict=True):
            if self.variables[name].type != "String":
                values[name] = self._category(name, values[name], index) if name in self.signature.categories else index
        return {self.variables[name].name: value for name, value in values.items()}

    def _category(self, name: str, text: str, index: float) -> float:
        """An enumeration's items go by name, since they count from 1."""
        items = {item.name: item.value for item in getattr(self.variables[name].declaredType, "items", None) or ()}
        if items and text not in items:
            raise ValueError(f"{name} is one of {', '.join(items)}, not {text!r}")
        return float(items.get(text, index))

    def _run(self, values: dict[str, Any], start: float, rows: Array) -> Array:
        fmu = simulation.instantiate_fmu(self.folder, self.description, logger=self._note)
        try:
            return (self._step if self.description.coSimulation else self._integrate)(fmu, values, start, rows)
        finally:
            fmu.freeInstance()

    def _note(self, *arguments: Any) -> None:
        self.log.append("  " + (arguments[-1] or b"").decode(errors="replace"))

    def _step(self, fmu: Any, values: dict[str, Any], start: float, rows: Array) -> Array:
        """Co-simulation. FMPy's own loop reads on a regular grid, and before it sets the inputs."""
        setters = [self._accessor(fmu, "set", name) for name in self.signature.along[1:]]
        getters = [self._accessor(fmu, "get", name) for name in self.signature.outputs]
        times = rows[:, 0].tolist()
        gaps = np.diff(np.unique([start, *times]))
        spacing = float(gaps.min()) if len(gaps) else 1.0
        size = self.step_size or (spacing / DEFAULT_STEPS if not self.signature.along else None)
        nudge = max(NUDGE * min(spacing, size or spacing), 4 * math.ulp(times[-1]))
        signals = rows[:, 1:].tolist()
        self._initialise(fmu, values | dict(zip(self.signals, signals[0], strict=True)), start)
        now, outputs = start, []
        for i, time in enumerate(times):
            now = self._advance(fmu, now, time, size or (math.inf if self.any_step else spacing))
            if now == start or (i and signals[i] != signals[i - 1]):
                for setter, value in zip(setters, signals[i], strict=True):
                    setter(value)
                if self.any_step:
                    now = self._do_step(fmu, now, nudge)
            outputs.append([getter() for getter in getters])
        fmu.terminate()
        return np.array(outputs, dtype=float)

    def _initialise(self, fmu: Any, values: dict[str, Any], start: float) -> None:
        if not self.fmi3:
            fmu.setupExperiment(tolerance=self.tolerance, startTime=start)
        # Before initialisation for most, during it for inputs, whose start values it would otherwise restore.
        early = simulation.apply_start_values(fmu, self.description, values, lambda v: v.causality != "input")
        fmu.enterInitializationMode(**({"tolerance": self.tolerance, "startTime": start} if self.fmi3 else {}))
        simulation.apply_start_values(fmu, self.description, early)
        fmu.exitInitializationMode()

    def _advance(self, fmu: Any, now: float, until: float, size: float) -> float:
        gap = until - now
        if self.any_step:
            steps = max(1, math.ceil(gap / size - SAME_TIME)) if gap > 0 else 0
        elif abs((steps := round(gap / size)) - gap / size) > SAME_TIME * max(1, steps):
            raise ValueError(f"it takes only steps of {size:g}, which miss time {until:g}. Set [oracle] step_size")
        for left in range(steps, 0, -1):
            now = self._do_step(fmu, now, (until - now) / left if self.any_step else size)
        return now

    def _do_step(self, fmu: Any, now: float, size: float) -> float:
        outcome = fmu.doStep(now, size)
        if self.fmi3 and outcome[1]:
            raise ValueError(f"it ended the simulation at time {now:g}")
        return now + size

    def _accessor(self, fmu: Any, verb: str, name: str) -> Callable[..., Any]:
        variable = self.variables[name]
        kind = variable.type if variable.type != "Enumeration" else "Int64" if self.fmi3 else "Integer"
        method, reference = getattr(fmu, verb + kind), [variable.valueReference]
        if verb == "get":
            return lambda: method(reference)[0]
        cast = float if kind.startswith(("Real", "Float")) else round
        return lambda value: method(reference, [cast(value)])

    def _integrate(self, fmu: Any, values: dict[str, Any], start: float, rows: Array) -> Array:
        """Model exchange. A time given twice is an event, so the integrator stops at each row and holds its signals."""
        times, outputs = rows[:, 0], [self.variables[name].name for name in self.signature.outputs]
        held = np.repeat(rows[[0, *range(len(rows))], 1:], 2, axis=0)[1:-1]  # at each time, the old and the new
        table = np.ascontiguousarray(np.c_[np.repeat(times, 2), held]).view(
            [(name, float) for name in ("time", *self.signals)]
        )
        stop = max(times[-1], start + NUDGE)
        result = simulation.simulate_fmu(
            self.folder,
            model_description=self.description,
            fmu_instance=fmu,
            start_time=start,
            stop_time=stop,
            output_interval=self.step_size or (stop - start) / max(1, DEFAULT_STEPS // 10 // len(times)),
            relative_tolerance=self.tolerance or DEFAULT_TOLERANCE,
            start_values=values,
            input=table[:, 0],
            output=outputs,
        )
        slack = SAME_TIME * (stop - start) / len(times)
        if result["time"][-1] < times[-1] - slack:
            raise ValueError(f"it ended the simulation at time {result['time'][-1]:g}")
        after_events = np.searchsorted(result["time"], times + slack, side="right") - 1
        return np.column_stack([result[name][after_events] for name in outputs]).astype(float)


def _first(*candidates: Any) -> Any:
    """The first that is given, as a number. A model description holds its numbers as text."""
    return next((float(candidate) for candidate in candidates if candidate is not None), None)
