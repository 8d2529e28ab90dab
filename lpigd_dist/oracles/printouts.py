"""Finds a command's outputs in what it printed or wrote."""

import re
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lpigd_dist.calls import Array
from lpigd_dist.oracles.output_file import OutputFile
from lpigd_dist.oracles.printed_numbers import COMMA_ADVICE, number, required_number, with_decimal_points
from lpigd_dist.oracles.printed_table import read_columns
from lpigd_dist.oracles.protocol import CallFailed

_WORD = re.compile(r"[^\s,;=:()\[\]]+")
_DECIMALS = re.compile(r",\d+(?![\d.,])")
# A printed time may fall short of the last row's by this share of it: six digits' rounding.
PRINTED_TIME_ROUNDING = 1e-5


@dataclass(frozen=True)
class Reader:
    """Where one output is: a pattern's matches, a table's column, or else the number on the last line."""

    file: str | None = None  # None: standard output
    pattern: str | None = None
    column: int | str | None = None  # from 1, or a name in the header
    along: int | str | None = None  # the column that holds the solver's own times

    def for_label(self, observable: str, label: str) -> "Reader":
        """With the label in place of `{{observable}}`. In a pattern it stands for its own text."""
        field = re.compile(r"\{\{\s*" + re.escape(observable) + r"\s*\}\}")

        def filled(text: Any, value: str = label) -> Any:
            return field.sub(lambda _: value, text) if isinstance(text, str) else text

        file, pattern = filled(self.file), filled(self.pattern, re.escape(label))
        return replace(self, file=file, pattern=pattern, column=filled(self.column), along=filled(self.along))


def read_outputs(
    outputs: tuple[str, ...],
    readers: Mapping[str, Reader],
    file_of: Callable[[str | None], OutputFile],
    times: Array | None,
) -> Array:
    """(q,), or (k, q) for a trajectory at `times`. Outputs without a reader are on standard output, in order."""
    found: dict[str, float | Array] = {}
    tables: dict[str | None, dict[str, Reader]] = {}
    for name, reader in readers.items():
        if reader.pattern is not None:
            found[name] = _matches(name, reader.pattern, file_of(reader.file), times)
        elif reader.column is None:
            found[name] = _plain([name], file_of(reader.file), times)[0]
        else:
            tables.setdefault(reader.file, {})[name] = reader
    for file, some in tables.items():
        found.update(_columns(some, file_of(file), times))
    if rest := [name for name in outputs if name not in readers]:
        found.update(zip(rest, _plain(rest, file_of(None), times), strict=True))
    return np.array([found[name] for name in outputs]).T


def _columns(readers: Mapping[str, Reader], file: OutputFile, times: Array | None) -> dict[str, float | Array]:
    """The outputs that one table holds, from one pass over it."""
    wanted = list(dict.fromkeys(filter(None, (key for each in readers.values() for key in (each.column, each.along)))))
    table: dict[object, Array] = dict(zip(wanted, read_columns(file, wanted, times is None).T, strict=True))

    def output(reader: Reader) -> float | Array:
        if times is None:
            return table[reader.column][-1]
        if reader.along is None:
            return _one_for_each_row(table[reader.column], times, file.title)
        return _interpolated(times, table[reader.along], table[reader.column], file.title)

    return {name: output(reader) for name, reader in readers.items()}


def _matches(name: str, pattern: str, file: OutputFile, times: Array | None) -> float | Array:
    where, matches = f"The pattern for {name} in {file.title}", file.matches(pattern)
    found = np.fromiter((_matched(match, where) for match in (deque(matches, 1) if times is None else matches)), float)
    if not len(found):
        raise CallFailed("invalid", f"The pattern '{pattern}' for {name} matches nothing in {file.title}.")
    return found[-1] if times is None else _one_for_each_row(found, times, file.title)


def _matched(match: re.Match[str], where: str) -> float:
    group = match.re.groups
    text = match[group] or ""
    is_whole = text.strip().lstrip("+-").isdigit() and match.end(group) == match.end()
    if is_whole and (rest := _DECIMALS.match(match.string, match.end())):
        raise CallFailed("invalid", f"{where} takes only {text!r} of {text + rest[0]!r}.{COMMA_ADVICE}")
    return required_number(text, where)


def _plain(names: list[str], file: OutputFile, times: Array | None) -> Array:
    """One number, or one column, for each name."""
    advice = f"but the job needs {len(names)} ({', '.join(names)}). Use `read` to say where each output is."
    if times is not None:
        table = _one_for_each_row(read_columns(file, None, last_only=False), times, file.title)
        if table.shape[1] != len(names):
            raise CallFailed("invalid", f"The table in {file.title} has {table.shape[1]} columns, {advice}")
        return table.T
    line = file.last_line()
    pointed = with_decimal_points(line)
    numbers = [value for value in map(number, _WORD.findall(pointed)) if value is not None]
    if len(numbers) != len(names):
        advice += COMMA_ADVICE if _DECIMALS.search(pointed) else ""
        raise CallFailed(
            "invalid", f"The last line of {file.title}, {line[:200]!r}, has {len(numbers)} numbers, {advice}"
        )
    return np.array(numbers)


def _one_for_each_row(values: Array, times: Array, source: str) -> Array:
    if len(values) != len(times):
        raise CallFailed(
            "invalid",
            f"There are {len(values)} values in {source} for a trajectory of {len(times)} rows. "
            "If the solver picks its own steps, name their column with `along` in `read`.",
        )
    return values


def _interpolated(times: Array, steps: Array, values: Array, source: str) -> Array:
    if not (np.diff(steps) >= 0).all():
        raise CallFailed("invalid", f"The `along` column of {source} is not in rising order.")
    slack = PRINTED_TIME_ROUNDING * min(np.abs(times).max(), 100 * np.ptp(times) or np.inf)
    if times.min() < steps[0] - slack or times.max() > steps[-1] + slack:
        raise CallFailed(
            "invalid",
            f"The table in {source} runs from {steps[0]:g} to {steps[-1]:g}, "
            f"but the trajectory from {times.min():g} to {times.max():g}. Did the solver stop early?",
        )
    return np.interp(times, steps, values)
