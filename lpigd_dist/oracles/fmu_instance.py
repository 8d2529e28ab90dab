"""One instance of an FMU, set and read by the job's names, in the same way for FMI 2 and 3."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lpigd_dist.oracles.fmu_variables import Variable


@dataclass(frozen=True)
class Experiment:
    """None: as the FMU's default experiment says."""

    start_time: float | None = None
    stop_time: float | None = None
    step_size: float | None = None
    tolerance: float | None = None


class Instance:
    def __init__(self, fmu: Any, description: Any, variables: Mapping[str, Variable]) -> None:
        self.fmu = fmu
        self.description = description
        self.is_fmi3 = description.fmiVersion.startswith("3")
        self._variables = variables
        self._arrays: dict[int, list[Any]] = {}  # as last set, by value reference

    def initialise(self, values: Mapping[str, Any], start: float, tolerance: float | None) -> None:
        """FMI 2 lets an input be set only during initialisation. All else is set before it."""
        inputs = {name: value for name, value in values.items() if self._variables[name].declared.causality == "input"}
        if not self.is_fmi3:
            self.fmu.setupExperiment(tolerance=tolerance, startTime=start)
        self.set({name: value for name, value in values.items() if name not in inputs})
        self.fmu.enterInitializationMode(**({"tolerance": tolerance, "startTime": start} if self.is_fmi3 else {}))
        self.set(inputs)
        self.fmu.exitInitializationMode()

    def set(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            variable = self._variables[name]
            reference = variable.declared.valueReference
            # An array is set whole, so its other elements keep their start values.
            whole = self._arrays.setdefault(reference, _start_values(variable)) if variable.size > 1 else [None]
            whole[variable.index] = _typed(name, value, variable)
            self._method("set", variable)([reference], whole)

    def get(self, names: Sequence[str]) -> list[float]:
        return [self._get(self._variables[name]) for name in names]

    def _get(self, variable: Variable) -> float:
        count = [variable.size] if self.is_fmi3 else []
        return float(self._method("get", variable)([variable.declared.valueReference], *count)[variable.index])

    def _method(self, verb: str, variable: Variable) -> Any:
        kind = variable.declared.type
        return getattr(self.fmu, verb + (kind if kind != "Enumeration" else "Int64" if self.is_fmi3 else "Integer"))


def _typed(name: str, value: Any, variable: Variable) -> Any:
    kind = variable.declared.type
    if variable.is_real or kind == "String":
        return value
    if value != round(value) or (kind == "Boolean" and value not in (0, 1)):
        raise ValueError(
            f"{variable.declared.name} is of type {kind}, so it cannot take {name} = {value!r}. "
            "Such a parameter needs fixed = true, and such an input belongs in [data] categories"
        )
    return round(value)


def _start_values(variable: Variable) -> list[Any]:
    """FMI 3 gives one for each element, or one for all."""
    texts = (variable.declared.start or "0").split()
    values = [float(text) if variable.is_real else int({"true": 1, "false": 0}.get(text, text)) for text in texts]
    return values * variable.size if len(values) == 1 else values


def first_given(*candidates: Any) -> Any:
    """The first that is not None, as a number. A model description holds its numbers as text."""
    return next((float(candidate) for candidate in candidates if candidate is not None), None)
