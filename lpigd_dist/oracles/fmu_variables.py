"""Which of an FMU's variables each of the job's names stands for, and whether it can play that part."""

import difflib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lpigd_dist.errors import JobError
from lpigd_dist.oracles.protocol import Signature

_ELEMENT = re.compile(r"(.+)\[\s*(\d+(?:\s*,\s*\d+)*)\s*\]")


@dataclass(frozen=True)
class Variable:
    """A scalar, or one element of an array of FMI 3."""

    declared: Any  # FMPy's description
    index: int = 0  # among the array's values, which FMI lists with the last subscript running fastest

    @property
    def size(self) -> int:
        return math.prod(self.declared.shape or ())

    @property
    def is_real(self) -> bool:
        return bool(self.declared.type.startswith(("Real", "Float")))


def find_variables(description: Any, signature: Signature, names: Mapping[str, str]) -> dict[str, Variable]:
    """By the job's name. `names` holds the FMU's name for each."""
    declared = {variable.name: variable for variable in description.modelVariables}
    found = {name: _find(name, theirs, declared) for name, theirs in names.items()}
    for name, variable in found.items():
        if fault := _fault(name, variable, signature):
            raise JobError(f"{names[name]!r} {fault}")
    return found


def _find(name: str, theirs: str, declared: Mapping[str, Any]) -> Variable:
    """FMI 2 declares each element under a name such as "x[1]". The same name picks it from an array of FMI 3."""
    element = None if theirs in declared else _ELEMENT.fullmatch(theirs)
    variable = declared.get(element[1] if element else theirs)
    if variable is None:
        near = difflib.get_close_matches(theirs, declared, n=3, cutoff=0)
        raise JobError(
            f"there is no variable {theirs!r}; the nearest are {', '.join(near)}. Map {name} in [oracle] variables."
        )
    shape = variable.shape or ()
    subscripts = [int(text) - 1 for text in element[2].split(",")] if element else []
    if len(subscripts) != len(shape) or not all(0 <= i < length for i, length in zip(subscripts, shape, strict=True)):
        first, last = (f"{variable.name}[{','.join(map(str, each))}]" for each in ([1] * len(shape), shape))
        advice = f"Map {name} to an element, from {first} to {last}" if shape else "Leave out the subscript"
        raise JobError(f"{theirs!r} is not a single number. {advice}, in [oracle] variables.")
    return Variable(variable, int(np.ravel_multi_index(subscripts, shape)) if shape else 0)


def _fault(name: str, variable: Variable, signature: Signature) -> str | None:
    declared = variable.declared
    is_text = declared.type == "String" and (name not in signature.categories or variable.size > 1)
    if is_text or declared.type in ("Binary", "Clock"):
        return "is not a single number."
    if name in signature.outputs:
        return None
    if declared.causality == "structuralParameter":
        return "is a structural parameter, so it cannot be set. Export the FMU with the value that you need."
    if name in signature.along:
        is_driven = declared.causality == "input" or (declared.causality, declared.variability) == (
            "parameter",
            "tunable",
        )
        return None if is_driven else "is a signal, so it must be an input or a tunable parameter."
    if declared.initial == "approx":
        return 'has initial="approx": its value is only a guess that the FMU replaces, so it cannot be set.'
    if declared.variability == "constant" or declared.initial == "calculated" or declared.causality == "independent":
        return "is computed by the FMU, so it cannot be set."
    return None
