"""Which of a table's columns are the ones that the job names."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lpigd_dist.errors import JobError
from lpigd_dist.job.schema import DataTable
from lpigd_dist.job.validation import listing, suggestion

TITLE_LINES = 1000  # a header is looked for this far down; loggers' preambles are shorter


@dataclass(frozen=True)
class Wanted:
    """The columns to read, by the job's names for them."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    conditions: tuple[str, ...] = ()  # those of `where`, which may spell one of the others differently


def wanted_by(data: DataTable, fitting: bool) -> Wanted:
    """Rows to predict need no outputs, and no labels of groups."""
    labels = (name for name in data.per if name not in (*data.inputs, *data.steps, data.group))
    optional = () if fitting else (*data.outputs, *labels)
    return Wanted(tuple(name for name in data.columns if name not in optional), optional, data.where_columns)


def fold(name: str) -> str:
    """What is left of a name when case, spacing and the encoding of accents are set aside."""
    return re.sub(r"^#|[\s_]+", "", unicodedata.normalize("NFKC", name).casefold())


def fold_label(label: str) -> str:
    """As `fold`, and 2.0 is 2."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", fold(label))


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
    positions = {}
    for name in dict.fromkeys((*wanted.required, *wanted.optional, *wanted.conditions)):
        found = matches(name, header)
        if len(found) > 1:
            numbers = listing(position + 1 for position in found)
            raise JobError(f"{where}: the columns {numbers} are all called {name!r}. Rename all but one.")
        if found and (found[0] not in names or name not in (*wanted.required, *wanted.optional)):
            names[found[0]] = name
            positions[name] = found[0]
        elif found and name in wanted.required:
            raise JobError(f"{where} has one column for both {names[found[0]]!r} and {name!r}. Correct the names.")
        elif name in wanted.required:
            others = suggestion(name, filter(None, map(str.strip, header)), "Its columns are")
            raise JobError(f"{where} has no column {name!r}. {others}{advice}")
    return positions
