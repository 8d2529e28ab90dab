"""Arrays and data frames from Python, named as the columns of one table."""

from collections.abc import Mapping, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from lpigd_dist.errors import JobError
from lpigd_dist.job.cells import Origin, convert
from lpigd_dist.job.header import Block, Wanted, locate, matches
from lpigd_dist.job.rows import Rows
from lpigd_dist.job.schema import DataTable

Columns = list[tuple[str, Any]]  # 1-D and not yet converted, since a column that is not read may hold anything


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
            elif not _series(name, cells).equals(_series(name, held[name])):
                name = f"{argument}.{name}"
                self.columns.append((name, cells))
            names.append(name)
        return names

    def rows(self, data: DataTable, wanted: Wanted) -> Rows:
        """Messages count rows from 0, as Python does."""
        origin = Origin("The data")
        positions = locate(wanted, [name for name, _ in self.columns], origin.name)
        cells = {name: _series(name, self.columns[position][1]) for name, position in positions.items()}
        cells |= {name: _as_labels(cells[name], labels) for name, labels in data.categories.items()}
        return Rows(convert([Block(cells, np.arange(len(self.columns[0][1])))], data, origin), origin)


def name_arrays(x: Any, y: Any, keys: Mapping[str, Any]) -> Arrays:
    """Wherever `y` or a [data] key holds values, they join the table and the key gets their names."""
    arrays = Arrays(keys=dict(keys))
    in_x = arrays.add("x", [] if x is None else _columns(x, "x", keys.get("inputs")))
    if _names_columns("y", y):
        arrays.keys["outputs"] = y
    elif y is not None:
        columns = _columns(y, "y", keys.get("outputs"))
        names = arrays.add("y", columns)
        if "outputs" in keys and names != [name for name, _ in columns]:
            raise JobError("x and y hold different columns under one name. Rename one, or leave it out of x.")
        arrays.keys.setdefault("outputs", names)
    for key in ("group", "along", "signals"):
        if isinstance(keys.get(key), Sized) and len(keys[key]) and not _names_columns(key, keys[key]):
            names = arrays.add(key, _columns(keys[key], key, None))
            if key == "group" and len(names) > 1:
                raise JobError(f"group has {len(names)} columns. Give one label for each row.")
            arrays.keys[key] = names if key == "signals" else names[0]
            if key == "along" and names[1:]:
                arrays.keys["signals"] = names[1:]
    if "sigma" in keys:
        arrays.keys["sigma"] = _name_sigma(keys["sigma"], arrays)
    if "inputs" not in keys:
        used = [name for key in ("outputs", "sigma", "group", "along", "signals") for name in _names(arrays, key)]
        taken = {position for name in used for position in matches(name, [name for name, _ in arrays.columns])}
        arrays.keys["inputs"] = [name for position, name in enumerate(in_x) if position not in taken]
    return arrays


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
        entries = [cells for _, cells in _columns(sigma, "sigma", None)]
    else:
        raise JobError(f"sigma has shape {np.shape(sigma)}. Give one number, one for each output, or one for each row.")
    return [
        arrays.add("sigma", [(f"sigma[{index}]", entry)])[0] if np.ndim(entry) else entry
        for index, entry in enumerate(entries)
    ]


def _names_columns(argument: str, value: Any) -> bool:
    """A list of text is names, except as a `group`, where it is a label for each row."""
    if isinstance(value, list | tuple) and argument != "group":
        return bool(value) and all(isinstance(name, str) for name in value)
    return isinstance(value, str)


def _columns(values: Any, argument: str, names: Any) -> Columns:
    """A frame's columns keep their names. An array's get `names`, or x, or x0, x1 and so on."""
    if isinstance(values, pl.LazyFrame):
        values = values.collect()
    if isinstance(values, pl.DataFrame):
        return [(cells.name, cells) for cells in values]
    if isinstance(values, Mapping):
        return [(str(name), cells if np.ndim(cells) else [cells]) for name, cells in values.items()]
    if isinstance(values, np.ndarray) and values.dtype.names:
        return [(name, values[name]) for name in values.dtype.names]
    if hasattr(values, "columns") and any(isinstance(name, str) for name in values.columns):
        return [(str(name), cells) for name, cells in values.items()]
    if isinstance(getattr(values, "name", None), str) and values.name and names is None:
        return [(values.name, values)]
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
    array = np.asarray(cells)
    if array.ndim != 1 or array.dtype.kind not in "biufOUTM":
        raise JobError(f"The data: column {name!r} holds {array.dtype}. Convert it to one real number a row.")
    if array.dtype.kind == "M":
        series = pl.Series(array.astype("datetime64[us]"))
    elif array.dtype.kind in "OT":
        series = pl.Series(array.astype(str).tolist(), dtype=pl.String)
    else:
        series = pl.Series(array.astype(float) if array.dtype.kind == "f" else array)
    if hasattr(cells, "isna"):
        gaps = np.asarray(cells.isna())
    else:
        gaps = np.equal(array, np.array(None)) if array.dtype.kind == "O" else np.ma.getmaskarray(cells)
    return series.scatter(np.flatnonzero(gaps), None) if gaps.any() else series
