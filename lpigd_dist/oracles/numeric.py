"""Any library's array as plain numbers, with nothing dropped that would change their meaning."""

import inspect
import reprlib
from typing import Any

import numpy as np

from lpigd_dist.oracles.protocol import CallFailed

_PLAIN = (float, int, complex, np.float64, np.complex128)


def numbers(result: Any) -> np.ndarray:
    """The result as an array of real or complex numbers, of any shape."""
    if type(result) is np.ndarray and result.dtype.kind in "fc":
        return result
    if result is None:
        raise CallFailed("invalid", "The oracle returned None. Is a `return` missing?")
    if unit := _unit(result):
        raise CallFailed(
            "invalid",
            f"The oracle returned a quantity with the unit {unit}, but a fit compares bare numbers. Return it in the "
            "measurements' unit, as `value.to_value(unit)` in astropy or `value.m_as(unit)` in pint.",
        )
    try:
        array = np.asanyarray(result)
        if array.dtype.kind in "fiubOc":
            kind = complex if _is_complex(array) else float
            return np.asarray(np.ma.filled(array.astype(kind), np.nan) if np.ma.isMA(array) else array, dtype=kind)
        reason = ""
    except Exception as error:  # a foreign array type may raise anything
        reason = f": {error}"
    raise CallFailed("invalid", f"The oracle returned {reprlib.repr(result)}, which is not numbers{reason}.")


def _is_complex(array: np.ndarray) -> bool:
    return array.dtype.kind == "c" or (array.dtype.kind == "O" and any(map(np.iscomplexobj, array.flat)))


def _unit(value: Any) -> str | None:
    """The first unit that the value or a part of it carries. Per cent and mV/V count, since they scale it."""
    if type(value) in _PLAIN:
        return None
    dtype = getattr(value, "dtype", None)
    for holder in value, dtype:
        for attribute in "unit", "units":
            # Statically, since pandas and xarray also offer labels and notes as attributes.
            if inspect.getattr_static(holder, attribute, None) is not None:
                unit = getattr(holder, attribute)
                if unit is not None and str(unit) not in ("", "dimensionless"):
                    return str(unit)
    parts: Any = ()
    if isinstance(value, list | tuple):
        parts = value
    elif hasattr(type(value), "iloc") and value.ndim == 2:
        parts = (column for _, column in value.items())
    elif hasattr(type(value), "indexes"):  # xarray wraps another library's array
        parts = [value.data]
    elif isinstance(dtype, np.dtype) and dtype.kind == "O":
        parts = [part for part in np.asarray(value).flat if part is not value]
    return next(filter(None, map(_unit, parts)), None)
