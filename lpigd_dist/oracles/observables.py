"""Long tables: one run gives a value for each label, and each row takes its own label's value at its own time.

To the solver and the workers such a call is a trajectory with a line for each row. The last column of its `along`
holds the code of the row's label, so only this module knows that the simulator answers by label.
"""

import functools
import hashlib
import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lpigd_dist.calls import Array
from lpigd_dist.oracles.answers import Call, read_result
from lpigd_dist.oracles.labels import named_parts
from lpigd_dist.oracles.protocol import CallFailed, Signature

# (x, theta, the distinct times or None, the labels that are wanted) -> a result for each label
LabelledCall = Callable[[Array, Array, Array | None, Sequence[str]], object]

CODE_BYTES = 6  # A double holds such a number exactly, and a million labels collide in one table of 500.


def label_code(label: str) -> float:
    """It depends on the label alone, so that a stored call keeps its meaning when the table gains or loses labels."""
    return float(int.from_bytes(hashlib.sha256(label.encode()).digest()[:CODE_BYTES], "big"))


def observing(call: LabelledCall, signature: Signature) -> Call:
    return functools.partial(_observe, call, signature, signature.of_one_label)


def _observe(
    call: LabelledCall, signature: Signature, of_one: Signature, x: Array, theta: Array, along: Array | None
) -> object:
    assert along is not None
    codes, which = np.unique(along[:, -1], return_inverse=True)
    if not all(code in signature.labels for code in codes.tolist()):
        raise CallFailed("invalid", f"A label of {signature.along[-1]!r} is not in the data of the oracle's own job.")
    labels = [signature.labels[code] for code in codes.tolist()]
    times, when = np.unique(along[:, 0] if of_one.along else np.zeros(len(along)), return_inverse=True)
    result = call(x, theta, times[:, None].copy() if of_one.along else None, labels)
    if type(result) is tuple and len(result) == 2 and all(isinstance(each, Mapping) for each in result):
        parts: list[Any] = list(zip(*(_by_label(each, labels, signature) for each in result), strict=True))
    else:
        parts = _by_label(result, labels, signature)
    values, jacobians = np.empty((len(along), signature.width)), []
    rows_of = np.split(np.argsort(which, kind="stable"), np.cumsum(np.bincount(which))[:-1])
    for label, part, rows in zip(labels, parts, rows_of, strict=True):
        try:
            own = read_result(part, of_one, len(times) if of_one.along else None)
            values[rows] = own.values[when[rows]]
            if not np.isfinite(values[rows]).all():
                raise CallFailed("invalid", "The oracle returned a value that is not finite.")
        except CallFailed as error:
            raise CallFailed(error.kind, f"For {signature.along[-1]} = {label!r}: {error}") from None
        if own.jacobians is not None:
            jacobians.append(own.jacobians[when[rows]])
    if len(jacobians) < len(labels):
        return values
    return values, np.concatenate(jacobians)[np.argsort(np.concatenate(rows_of))]


def _by_label(result: Any, labels: Sequence[str], signature: Signature) -> list[Any]:
    """Keys are matched as text: exactly, or else regardless of case and with 2.0 as 2, if that leaves no doubt."""
    parts = {str(key): part for key, part in (result.items() if hasattr(result, "items") else named_parts(result))}
    alike: dict[str, list[str]] = {}
    for key in parts if set(labels) - set(parts) else ():
        if key not in labels:
            alike.setdefault(_loosely(key), []).append(key)
    found = [[label] if label in parts else alike.pop(_loosely(label), []) for label in labels]
    if absent := [label for label, keys in zip(labels, found, strict=True) if len(keys) != 1]:
        returned = f"values for {reprlib.repr(list(parts))[1:-1]}" if parts else f"a {type(result).__name__}"
        raise CallFailed(
            "invalid",
            f"The oracle returned {returned}, but nothing for {signature.along[-1]} = {reprlib.repr(absent)[1:-1]}. "
            "With `observable`, return a mapping that has each label of the rows.",
        )
    return [parts[keys[0]] for keys in found]


def _loosely(label: str) -> str:
    return re.sub(r"^(-?\d+)\.0+$", r"\1", label.strip().casefold())
