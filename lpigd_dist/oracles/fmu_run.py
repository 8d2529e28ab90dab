"""Runs an unpacked FMU to the times of a trajectory, or to its stop time."""

import functools
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from fmpy import simulation

from lpigd_dist.calls import Array
from lpigd_dist.oracles.fmu_cosimulation import CoSimulation
from lpigd_dist.oracles.fmu_instance import Experiment, Instance, first_given
from lpigd_dist.oracles.fmu_variables import find_variables
from lpigd_dist.oracles.protocol import CallFailed, Signature
from lpigd_dist.system.isolation import in_new_process

# Rows that lie between these seconds, within this share of each other, count from 1970: they are from 1998 to 2096.
EPOCH_SECONDS, EPOCH_SPAN = (9e8, 4e9), 0.1


class Runner:
    """Each call gets a new instance, since many FMUs do not reset fully."""

    def __init__(
        self,
        folder: Path,
        description: Any,
        signature: Signature,
        variables: Mapping[str, str],
        experiment: Experiment,
        is_exchange: bool,
    ) -> None:
        self.folder, self.description, self.signature = folder, description, signature
        self.experiment, self.is_exchange = experiment, is_exchange
        self.variables = find_variables(description, signature, variables)
        default = description.defaultExperiment
        self.start_time = first_given(experiment.start_time, default and default.startTime, 0)
        self.stop_time = first_given(experiment.stop_time, default and default.stopTime, self.start_time + 1)
        self.log: deque[str] = deque(maxlen=10)

    def call(self, x: Array, theta: Array, along: Array | None) -> Array:
        interface = self.description.modelExchange if self.is_exchange else self.description.coSimulation
        if not interface.canBeInstantiatedOnlyOncePerProcess:
            return self._call(x, theta, along)
        # Unloading a library need not clear its state, so an FMU that allows one instance is loaded only in a child.
        try:
            outcome = in_new_process(functools.partial(self._outcome, x, theta, along))
        except ChildProcessError as status:
            outcome = f"The FMU ended its process with status {status}."
        if isinstance(outcome, str):
            raise CallFailed("error", outcome)
        return outcome

    def _outcome(self, x: Array, theta: Array, along: Array | None) -> Array | str:
        """The outputs, or why there are none."""
        try:
            return self._call(x, theta, along)
        except CallFailed as error:
            return str(error)

    def _call(self, x: Array, theta: Array, along: Array | None) -> Array:
        rows = np.array([[self.stop_time]]) if along is None else along
        order = np.argsort(rows[:, 0], kind="stable")
        self.log.clear()
        try:
            outputs = self._run(self._start_values(x, theta), rows[order])
        except Exception as error:  # FMPy raises plain Exception
            raise CallFailed("error", "\n".join([f"The FMU failed: {error}", *self.log])) from None
        return outputs[np.argsort(order)]

    def _start_values(self, x: Array, theta: Array) -> dict[str, Any]:
        values = self.signature.by_name(x, theta, None)
        for name, index in zip(self.signature.inputs, x.tolist(), strict=True):
            if name in self.signature.categories and self.variables[name].declared.type != "String":
                values[name] = self._category(name, values[name], index)
        return values

    def _category(self, name: str, text: str, index: float) -> float:
        """An enumeration's items go by name, since they count from 1."""
        declared_type = self.variables[name].declared.declaredType
        items = {item.name: item.value for item in getattr(declared_type, "items", None) or ()}
        if items and text not in items:
            raise ValueError(f"{name} is one of {', '.join(items)}, not {text!r}")
        return float(items.get(text, index))

    def _start(self, times: list[float]) -> float:
        first, span = times[0], times[-1] - times[0]
        is_epoch = EPOCH_SECONDS[0] < first < EPOCH_SECONDS[1] and 0 < span < EPOCH_SPAN * first
        follows_rows = self.signature.along[1:] or (is_epoch and self.start_time < EPOCH_SECONDS[0])
        return first if follows_rows and self.experiment.start_time is None else min(self.start_time, first)

    def _run(self, values: dict[str, Any], rows: Array) -> Array:
        times, kind = rows[:, 0].tolist(), "ModelExchange" if self.is_exchange else "CoSimulation"
        signals = [dict(zip(self.signature.along[1:], row, strict=True)) for row in rows[:, 1:].tolist()]
        fmu = simulation.instantiate_fmu(str(self.folder), self.description, kind, logger=self._note)
        try:
            instance = Instance(fmu, self.description, self.variables)
            stepper = self._stepper(instance, times)
            stepper.begin(values | signals[0])
            outputs = []
            for time, before, now in zip(times, [signals[0], *signals], signals, strict=False):
                stepper.reach(time, {} if now == before else now)
                outputs.append(instance.get(self.signature.outputs))
            fmu.terminate()
            return np.array(outputs)
        finally:
            fmu.freeInstance()

    def _stepper(self, instance: Instance, times: list[float]) -> Any:
        if not self.is_exchange:
            return CoSimulation(instance, self.experiment, self._start(times), times, bool(self.signature.along))
        from lpigd_dist.oracles.fmu_exchange import ModelExchange  # it loads SUNDIALS

        return ModelExchange(instance, self.experiment, self._start(times), times[-1])

    def _note(self, *arguments: Any) -> None:
        self.log.append("  " + (arguments[-1] or b"").decode(errors="replace"))
