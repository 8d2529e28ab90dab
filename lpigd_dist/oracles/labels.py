"""Reads a result that names its parts by those names: a mapping, Series, frame, record or named tuple."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lpigd_dist.oracles.numeric import numbers
from lpigd_dist.oracles.protocol import CallFailed


def by_label(result: Any, names: Sequence[str]) -> Any:
    """The result with `names` along its last axis, or as it is if its labels are not these names."""
    if type(result) is list and result and _labels(result[0]):  # one record for each row
        return [by_label(row, names) for row in result]
    parts = _parts(result, names)
    if parts is None and isinstance(result, Mapping):
        raise _mismatch(list(result), names)
    return result if parts is None else _stacked(parts, -1)


def jacobian_by_label(result: Any, outputs: Sequence[str], parameters: Sequence[str]) -> Any:
    """The same for a Jacobian, whose last two axes are the outputs and the parameters."""
    if (columns := _parts(result, parameters)) is not None:
        return _stacked([by_label(column, outputs) for column in columns], -1)
    if (rows := _parts(result, outputs)) is not None:
        return _stacked([np.atleast_1d(numbers(by_label(row, parameters))) for row in rows], -2)
    return by_label(result, parameters)


def named_parts(result: Any) -> list[tuple[Any, Any]]:
    """The labels of a result's first labelled axis, each with its part."""
    return [(label, part(i)) for labels, part in _labels(result)[:1] for i, label in enumerate(labels)]


def _parts(result: Any, names: Sequence[str]) -> list[Any] | None:
    """The part that has each name, or None if the result goes by position."""
    for labels, part in _labels(result):
        wholes = _complex_names(names)
        places = [_place(name, labels) for name in names]
        if None not in places and len(set(places)) == len(names):
            return [part(place) for place in places]
        if wholes and None not in (halves := [_place(name, labels) for name in wholes]):
            return [half for whole in map(numbers, map(part, halves)) for half in (whole.real, whole.imag)]
        in_place = len(labels) == len(names) and all(place in (None, i) for i, place in enumerate(places))
        # A column keeps the name of the one that it was computed from, so only a full set of such names counts.
        if any(place is not None for place in places) and not in_place and type(result) not in (list, tuple):
            raise _mismatch(labels, names)
    return None


def _complex_names(names: Sequence[str]) -> list[str]:
    """["z"] for the outputs z_real and z_imag, as which a job holds a complex measurement."""
    wholes = [name.removesuffix("_real") for name in names[::2]]
    return wholes if list(names) == [name + part for name in wholes for part in ("_real", "_imag")] else []


def _labels(result: Any) -> list[tuple[list[Any], Callable[[Any], Any]]]:
    """For each axis that has labels: the labels, and how to get the part at a position."""
    if isinstance(result, Mapping):
        keys = list(result)
        return [(keys, lambda i: result[keys[i]])]
    if isinstance(result, list | tuple):
        if hasattr(result, "_fields"):
            return [(list(result._fields), result.__getitem__)]
        is_named = result and all(isinstance(getattr(each, "name", None), str) for each in result)
        return [([each.name for each in result], result.__getitem__)] if is_named else []
    if hasattr(type(result), "iloc"):  # pandas
        rows = [] if result.index.dtype.kind in "iufMm" else [(list(result.index), lambda i: result.iloc[i])]
        return rows if result.ndim == 1 else [(list(result.columns), lambda i: result.iloc[:, i]), *rows]
    if hasattr(type(result), "indexes"):  # xarray
        named = [(axis, list(index)) for axis, index in result.indexes.items() if index.dtype.kind not in "iufMm"]
        return [(labels, lambda i, axis=axis: result.isel({axis: i})) for axis, labels in named]  # type: ignore[misc]
    fields = getattr(getattr(result, "dtype", None), "names", None) or getattr(result, "column_names", None)
    keys = list(fields or getattr(result, "columns", ()))
    return [(keys, lambda i: result[keys[i]])] if keys else []


def _place(name: str, labels: list[Any]) -> int | None:
    """Where the one label is that spells this name, if need be in another case."""
    for spelling in str, lambda label: str(label).strip().casefold():
        places = [i for i, label in enumerate(labels) if spelling(label) == spelling(name)]
        if len(places) == 1:
            return places[0]
    return None


def _stacked(parts: list[Any], axis: int) -> np.ndarray:
    arrays = [numbers(part) for part in parts]
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise CallFailed("invalid", f"The oracle returned named parts of different shapes: {sorted(shapes)}.")
    return np.stack(arrays, axis)


def _mismatch(labels: list[Any], names: Sequence[str]) -> CallFailed:
    return CallFailed(
        "invalid",
        f"The oracle returned values labelled {reprlib.repr(labels)[1:-1]}, but the job needs one for each of "
        f"{reprlib.repr(list(names))[1:-1]}. Use these names, or return an array in this order.",
    )
