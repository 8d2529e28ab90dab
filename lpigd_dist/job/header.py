"""Which of a table's columns are the ones that the job names."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from lpigd_dist.calls import Indices
from lpigd_dist.errors import JobError
from lpigd_dist.job.validation import listing, suggestion

TITLE_LINES = 1000  # a header is looked for this far down; loggers' preambles are shorter
TOTAL = r"(?i)^\s*((grand |sub)?totals?|sum|summe|gesamt|mean|average)\s*:?\s*$"


@dataclass(frozen=True)
class Wanted:
    """The columns to read, by the job's names for them."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()


@dataclass(frozen=True)
class Block:
    """Some rows of the wanted columns, as the file holds them."""

    # By the job's names. No series carries one, as polars would take a name such as ^t$ for a pattern.
    cells: dict[str, pl.Series]
    lines: Indices  # (rows,), what messages call each row


def fold(name: str) -> str:
    """What is left of a name when case, spacing and the encoding of accents are set aside."""
    return re.sub(r"^#|[\s_]+", "", unicodedata.normalize("NFKC", name).casefold())


def matches(name: str, header: Sequence[str]) -> list[int]:
    """The columns with this name: spelled exactly so, or else loosely."""
    spellings: tuple[Callable[[str], str], ...] = (str.strip, fold)
    for spelling in spellings:
        target = spelling(name)
        if found := [position for position, cell in enumerate(header) if spelling(cell) == target]:
            return found
    return []


def count_matches(wanted: Wanted, header: Sequence[str]) -> int:
    """How well a line does as the header."""
    folded = set(map(fold, header))
    return sum(fold(name) in folded for name in wanted.required)


def locate(wanted: Wanted, header: Sequence[str], where: str, advice: str = "") -> dict[str, int]:
    """The position of each wanted column. `advice` is added when one is missing."""
    names: dict[int, str] = {}
    for name in (*wanted.required, *wanted.optional):
        found = matches(name, header)
        if len(found) > 1:
            numbers = listing(position + 1 for position in found)
            raise JobError(f"{where}: the columns {numbers} are all called {name!r}. Rename all but one.")
        if found and found[0] not in names:
            names[found[0]] = name
        elif found and name in wanted.required:
            raise JobError(f"{where} has one column for both {names[found[0]]!r} and {name!r}. Correct the names.")
        elif name in wanted.required:
            others = suggestion(name, filter(None, map(str.strip, header)), "Its columns are")
            raise JobError(f"{where} has no column {name!r}. {others}{advice}")
    return {name: position for position, name in names.items()}


def pick(cells: pl.DataFrame, lines: Indices, positions: dict[str, int], skip: Sequence[int], where: str) -> Block:
    """The wanted columns of a sheet of text cells, without its blank and skipped rows."""
    keep = np.zeros(len(cells), dtype=bool)
    for column in cells:
        if not keep.all():  # the first column usually settles it
            keep |= (column.str.strip_chars() != "").fill_null(False).to_numpy()
    keep &= ~np.isin(lines, skip)
    if not keep.all():
        cells, lines = cells.filter(keep), lines[keep]
    if len(cells) > 1 and 0 not in positions.values():
        _refuse_total(cells.to_series(0), lines, where)
    return Block({name: cells.to_series(position) for name, position in positions.items()}, lines)


def _refuse_total(labels: pl.Series, lines: Indices, where: str) -> None:
    """A row of totals has numbers in every column that is read, so only its label gives it away."""
    if labels.tail(1).str.contains(TOTAL).any() and labels.str.contains(TOTAL).sum() == 1:
        raise JobError(
            f"{where}, line {lines[-1]}: {labels[-1]!r} marks a summary of the rows, not a measurement. "
            f"Leave it out with skip_lines = [{lines[-1]}] in [data], or change its label."
        )
