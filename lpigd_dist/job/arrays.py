"""Arrays and data frames from Python, named as the columns of one table."""

from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from lpigd_dist.errors import JobError
from lpigd_dist.job.block import Block
from lpigd_dist.job.cells import Rows, convert
from lpigd_dist.job.column import Origin
from lpigd_dist.job.header import locate, matches, wanted_by
from lpigd_dist.job.schema import DataTable

Columns = list[tuple[str, Any]]  # 1-D and not yet converted, since a column that is not read may hold anything

PARTS = ("_real", "_imag")  # the endings of the two outputs that a complex one becomes
LABEL_KEYS = ("group", "observable")
UNIT_LIBRARIES = ("astropy", "pint", "unyt", "quantities")


@dataclass
class Arrays:
    """Python's arguments as a table, and the [data] keys that name its columns."""

    columns: Columns = field(default_factory=list)
    keys: dict[str, Any] = field(default_factory=dict)

    def add(self, argument: str, columns: Columns) -> list[str]:
        """The columns' names in the table. One that x already holds is not added again."""
        names, held = [], dict(self.columns)
        for name, cells in columns:
            rows = len(self.columns[0][1]) if self.columns else len(cells)
            if len(cells) != rows:
                raise JobError(f"{argument} has {len(cells):,} rows, but x has {rows:,}. Give one for each row of x.")
            if name not in held:
                self.columns.append((name, cells))
            elif not _same(name, cells, held[name]):
                name = f"{argument}.{name}"
                self.columns.append((name, cells))
            names.append(name)
        return names

    def rows(self, data: DataTable, fitting: bool = True) -> Rows:
        """Messages count rows from 0, as Python does."""
        origin = Origin("The data")
        positions = locate(wanted_by(data, fitting), [name for name, _ in self.columns], origin.name)
        cells = {name: _series(name, self.columns[position][1]) for name, position in positions.items()}
        cells |= {name: _as_labels(cells[name], labels) for name, labels in data.categories.items()}
        objects = {name: self.columns[at][1] for name, at in positions.items() if name in data.numeric_columns}
        stored = {name: _numbers_among(each) for name, each in objects.items() if _holds(each, "O")}
        return convert(Block(cells, np.arange(len(self.columns[0][1])), stored), data, origin, fitting)


def name_arrays(x: Any, y: Any, keys: Mapping[str, Any], per: Iterable[str] = ()) -> Arrays:
    """Wherever `y` or a [data] key holds values, they join the table and the key gets their names.

    The columns that `per` names are no inputs, unless the keys say so.
    """
    arrays = Arrays(keys=dict(keys))
    in_x = arrays.add("x", [] if x is None else columns_of(x, "x", keys.get("inputs")))
    if _names_columns("y", y):
        arrays.keys["outputs"] = y
    elif y is not None:
        columns = columns_of(y, "y", _whole_names(keys.get("outputs"), y))
        names = arrays.add("y", columns)
        if "outputs" in keys and names != [name for name, _ in columns]:
            raise JobError("x and y hold different columns under one name. Rename one, or leave it out of x.")
        arrays.keys.setdefault("outputs", names)
    for key in (*LABEL_KEYS, "along", "signals"):
        if isinstance(keys.get(key), Sized) and len(keys[key]) and not _names_columns(key, keys[key]):
            names = arrays.add(key, columns_of(keys[key], key, None))
            if key in LABEL_KEYS and len(names) > 1:
                raise JobError(f"{key} has {len(names)} columns. Give one label for each row.")
            arrays.keys[key] = names if key == "signals" else names[0]
            if key == "along" and names[1:]:
                arrays.keys["signals"] = names[1:]
    if "sigma" in keys:
        _refuse_units("sigma", keys["sigma"])
        arrays.keys["sigma"] = _name_sigma(keys["sigma"], arrays)
    if "inputs" not in keys:
        used = [name for key in ("outputs", "sigma", *LABEL_KEYS, "along", "signals") for name in _names(arrays, key)]
        taken = {position for name in (*used, *per) for position in matches(name, [name for name, _ in arrays.columns])}
        arrays.keys["inputs"] = [name for position, name in enumerate(in_x) if position not in taken]
    _split_complex(arrays)
    return arrays


def _holds(cells: Any, kinds: str) -> bool:
    """Whether NumPy sees these cells as one of these kinds of type."""
    try:
        return not isinstance(cells, pl.Series) and np.asarray(cells).dtype.kind in kinds
    except ValueError:  # rows of unequal length, which are refused when they are read
        return False


def _same(name: str, cells: Any, other: Any) -> bool:
    if _holds(cells, "c") and _holds(other, "c"):
        return np.array_equal(cells, other, equal_nan=True)
    return not (_holds(cells, "c") or _holds(other, "c")) and _series(name, cells).equals(_series(name, other))


def _whole_names(outputs: Any, y: Any) -> Any:
    """A result names each part of a complex output, whereas `y` holds both in one column."""
    if isinstance(outputs, list | tuple) and not hasattr(y, "columns") and _holds(y, "c"):
        whole = [str(name).removesuffix(PARTS[0]) for name in outputs[::2]]
        if list(outputs) == [name + part for name in whole for part in PARTS]:
            return whole
    return outputs


def _split_complex(arrays: Arrays) -> None:
    """Each complex output becomes two real ones, with the same sigma."""
    outputs, split = _names(arrays, "outputs"), []
    for name, cells in list(arrays.columns):
        if (name in outputs or name + PARTS[0] in outputs) and _holds(cells, "c"):
            _refuse_units(name, cells)
            values = np.ma.filled(cells, np.nan) if np.ma.isMA(cells) else np.asarray(cells)
            values = np.where(np.isnan(values), complex(np.nan, np.nan), values)
            arrays.columns += [(name + PARTS[0], values.real), (name + PARTS[1], values.imag)]
            split.append(name)
    if not set(split) & set(outputs):
        return
    if real := [name for name in outputs if name not in split]:
        raise JobError(
            f"The output {split[0]!r} is complex, but {real[0]!r} is not. Give the real and imaginary parts as "
            "outputs of their own, and return them so."
        )
    if set(_names(arrays, "transform")) - {"none"}:
        raise JobError("transform does not apply to complex outputs. For relative errors, give sigma = abs(y).")
    arrays.keys["outputs"] = [name + part for name in outputs for part in PARTS]
    for key in ("sigma", "transform"):
        if isinstance(each := arrays.keys.get(key), list | tuple) and len(each) == len(outputs):
            arrays.keys[key] = [entry for entry in each for _ in PARTS]


def _refuse_units(name: str, values: Any) -> None:
    """The simulator sees and returns plain numbers, so a unit would be lost, and millivolts could meet volts."""
    inner = values[0] if isinstance(values, list | tuple) and values else getattr(values, "dtype", None)
    for unit in (getattr(holder, key, None) for holder in (values, inner) for key in ("unit", "units")):
        if type(unit).__module__.partition(".")[0] in UNIT_LIBRARIES and str(unit) not in ("", "dimensionless"):
            raise JobError(
                f"{name} has the unit {unit}, but the simulator works in plain numbers. Convert it to the "
                "simulator's unit and pass the numbers: .to_value(unit) in astropy, or .m_as(unit) in pint."
            )


def _numbers_among(cells: Any) -> pl.Series:
    """Numbers in a column of Python objects are exact, whatever decimal mark its text has."""
    return pl.Series([float(cell) if isinstance(cell, float) else None for cell in cells], dtype=pl.Float64)


def _names(arrays: Arrays, key: str) -> list[str]:
    value = arrays.keys.get(key, ())
    return [name for name in (value if isinstance(value, list | tuple) else [value]) if isinstance(name, str)]


def _name_sigma(sigma: Any, arrays: Arrays) -> Any:
    """Numbers and names for the outputs stay as they are; values for each row become columns."""
    outputs = len(_names(arrays, "outputs"))
    if isinstance(sigma, str | Mapping) or not hasattr(sigma, "__len__"):
        return sigma
    if isinstance(sigma, list | tuple) and len(sigma) <= outputs:
        entries = list(sigma)
    elif np.shape(sigma) in ((), (1,), (outputs,), (1, outputs)):
        entries = np.ravel(sigma).tolist()
    elif len(sigma) == len(arrays.columns[0][1]):
        entries = [cells for _, cells in columns_of(sigma, "sigma", None)]
    else:
        raise JobError(f"sigma has shape {np.shape(sigma)}. Give one number, one for each output, or one for each row.")
    return [
        arrays.add("sigma", [(f"sigma[{index}]", entry)])[0] if np.ndim(entry) else entry
        for index, entry in enumerate(entries)
    ]


def _names_columns(argument: str, value: Any) -> bool:
    """A list of text is names, except as a `group` or `observable`, where it is a label for each row."""
    if isinstance(value, list | tuple) and argument not in LABEL_KEYS:
        return bool(value) and all(isinstance(name, str) for name in value)
    return isinstance(value, str)


def columns_of(values: Any, argument: str, names: Any) -> Columns:
    """A frame's columns keep their names. An array's get `names`, or x, or x0, x1 and so on."""
    if isinstance(values, pl.LazyFrame):
        values = values.collect()
    if isinstance(values, pl.DataFrame):
        return [(cells.name, cells) for cells in values]
    if isinstance(values, Mapping):
        return [
            (str(name), cells if isinstance(cells, list | tuple) or np.ndim(cells) else [cells])
            for name, cells in values.items()
        ]
    if isinstance(values, np.ndarray) and values.dtype.names:
        return [(name, values[name]) for name in values.dtype.names]
    if hasattr(values, "columns") and any(isinstance(name, str) for name in values.columns):
        return [(str(name), cells) for name, cells in values.items()]
    if isinstance(getattr(values, "name", None), str) and values.name and names is None:
        return [(values.name, values)]
    _refuse_units(argument, values)
    try:
        array = np.asanyarray(values)
    except ValueError:
        raise JobError(f"The rows of {argument} differ in length. Give each the same number of values.") from None
    if array.ndim not in (1, 2):
        raise JobError(f"{argument} has shape {array.shape}. Give one value or one line of values for each row.")
    columns = [array] if array.ndim == 1 else list(array.T)
    if names is None:
        names = [argument] if array.ndim == 1 else [f"{argument}{index}" for index in range(len(columns))]
    names = np.atleast_1d(names).tolist()
    if len(names) != len(columns):
        raise JobError(f"{argument} has {len(columns)} columns, but {len(names)} names: {names}. Give one for each.")
    return list(zip(names, columns, strict=True))


def _as_labels(cells: pl.Series, labels: tuple[str, ...]) -> pl.Series:
    """An array of numbers can hold a category only as its index, which is also how the oracle gets it."""
    if not cells.dtype.is_numeric() or pl.Series(labels).cast(pl.Float64, strict=False).is_not_null().any():
        return cells
    numbers = cells.cast(pl.Float64)
    by_index = {float(index): label for index, label in enumerate(labels)}
    return numbers.replace_strict(by_index, default=numbers.cast(pl.String), return_dtype=pl.String)


def _series(name: str, cells: Any) -> pl.Series:
    if isinstance(cells, pl.Series):
        return cells.alias("")
    _refuse_units(name, cells)
    try:
        array = np.asarray(cells)
    except ValueError:
        raise JobError(f"The data: column {name!r} holds lists. Convert it to one real number a row.") from None
    if array.ndim != 1 or array.dtype.kind not in "biufOUTMm":
        raise JobError(f"The data: column {name!r} holds {array.dtype}. Convert it to one real number a row.")
    if array.dtype.kind in "Mm":
        series = pl.Series(array.astype(f"{array.dtype.kind}8[us]"))
    elif array.dtype.kind in "OT":
        series = pl.Series(array.astype(str).tolist(), dtype=pl.String)
    else:
        series = pl.Series(array.astype(float) if array.dtype.kind == "f" else array)
    if hasattr(cells, "isna"):
        gaps = np.asarray(cells.isna())
    else:
        gaps = np.equal(array, np.array(None)) if array.dtype.kind == "O" else np.ma.getmaskarray(cells)
    return series.scatter(np.flatnonzero(gaps), None) if gaps.any() else series
