"""Text as numbers. A file has one decimal mark, and any cell that can be read in only one way shows which."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import polars as pl

from lpigd_dist.job.column import Column, blanked, first

OTHER_MARK = {".": ",", ",": "."}
SAMPLE = 1000  # the first cells of a column nearly always show the mark, which saves a pass over the rest
SPACES = r"\s'’"  # these can only stand between thousands
START = r"^[\s<>=≤≥]*[-+−]?"
DOUBTFUL = START + r"[1-9]\d{0,2}[.,]\d{3}\s*$"
BELOW, ABOVE = r"^\s*[<≤]=?\s*", r"^\s*[>≥]=?\s*"
# A typographic minus, Fortran's 1.0D+03, and the full-width characters of East Asian keyboards.
SPELLINGS = dict(zip("−d０１２３４５６７８９．，－＋", "-e0123456789.,-+", strict=True))


@dataclass
class NumberReader:
    """Reads the columns of one table."""

    mark: str | None  # None if neither the job nor any cell settles it
    separator: str | None
    codes: tuple[float | str, ...] | None
    stated: bool  # whether the job gives the mark
    warnings: dict[str, str] = field(default_factory=dict)  # by column
    assumed: str | None = None  # the mark that an earlier column was read with, where nothing settles it

    def read(self, column: Column, limits: bool = False) -> tuple[pl.Series, pl.Series]:
        """The numbers, null where there is none, and which cells are neither empty nor a number.

        With `limits`, a cell such as <0.5 gives its number.
        """
        cells = column.cells
        unreadable = pl.repeat(False, len(cells), eager=True)
        if cells.dtype.is_numeric() or cells.dtype == pl.Boolean:
            return self._without_codes(cells.cast(pl.Float64)), unreadable
        text = written(column)
        mark = self.mark or self._customary_mark(column, text)
        numbers = _plainly(text, mark)
        if numbers.null_count() > text.null_count():
            text = replace(column, cells=blanked(text, numbers.is_not_null())).text(self.codes)
            numbers = numbers.fill_null(_parse(text.str.replace(f"{BELOW}|{ABOVE}", "") if limits else text, mark))
            unreadable = numbers.is_null() & text.is_not_null()
            self._note_thousands(column, text, mark)
        if column.stored is not None:
            numbers = column.stored.fill_null(numbers)
        return self._without_codes(numbers), unreadable

    def _without_codes(self, numbers: pl.Series) -> pl.Series:
        if self.codes:
            codes = pl.Series(list(map(str, self.codes))).cast(pl.Float64, strict=False).drop_nulls()
            numbers = blanked(numbers, numbers.is_in(in_both_precisions(codes)))
        return numbers.fill_nan(None)

    def _customary_mark(self, column: Column, text: pl.Series) -> str:
        """The mark of a column whose marks all stand before three digits, as in 1.200."""
        row = first(text.str.contains(DOUBTFUL))
        if row is None:
            return "."
        mark = "," if "," in text[row] else "."
        earlier, self.assumed = self.assumed, mark
        if mark == "." and (self.separator in (",", " ") or text.str.contains(START + r"\d{4}").any()):
            return mark
        # A program that writes three decimals writes them in every cell, whereas 980 has no thousands to mark.
        unmarked = text.str.contains(START + r"[1-9]\d*\s*$").any() or text.null_count() > column.cells.null_count()
        both = earlier == OTHER_MARK[mark] or _marked(text, OTHER_MARK[mark]).any()
        if unmarked or both or (mark == "," and self.separator != ";"):
            column.refuse(
                row,
                f'has a "{mark}" that may mark thousands or decimals. If it marks thousands, set '
                f'decimal = "{OTHER_MARK[mark]}" in [data], and otherwise decimal = "{mark}".',
            )
        self.warnings[column.name] = (
            f'{column.place(row)} is read with "{mark}" as the decimal mark, though no cell proves it. '
            "Set decimal in [data] to say which it is."
        )
        return mark

    def _note_thousands(self, column: Column, text: pl.Series, mark: str) -> None:
        if not self.stated and (row := first(_marked(text, OTHER_MARK[mark]))) is not None:
            self.warnings[column.name] = (
                f'{column.place(row)} is read as thousands, since other cells have "{mark}" as the decimal mark.'
            )


def in_both_precisions(codes: pl.Series) -> list[float]:
    """A file of single precision holds -999.9 as a slightly different number."""
    return [*codes, *codes.cast(pl.Float32).cast(pl.Float64)]


def written(column: Column) -> pl.Series:
    """The cells that are stored as text."""
    text = column.cells.cast(pl.String)
    return text if column.stored is None else blanked(text, column.stored.is_not_null())


def censoring(column: Column) -> pl.Series | None:
    """-1 for a cell such as <0.5, 1 for >200 and else 0; None if the column has no such cell."""
    if column.cells.dtype.is_numeric():
        return None
    text = column.cells.cast(pl.String)
    if not text.str.contains_any(list("<>≤≥")).any():
        return None
    return (text.str.contains(ABOVE).cast(pl.Int8) - text.str.contains(BELOW).cast(pl.Int8)).fill_null(0)


def find_mark(used: Iterable[pl.Series], unused: pl.Series | None) -> str | None:
    """The decimal mark of the first clear cell. Columns that the job does not read count only if they agree."""
    columns = list(used)
    for cells in (*(each.head(SAMPLE) for each in columns), *(each.slice(SAMPLE) for each in columns)):
        if rows := _clear_cells(cells):
            return min(rows, key=lambda mark: rows[mark])
    marks = [] if unused is None else list(_clear_cells(unused))
    return marks[0] if len(marks) == 1 else None


def _clear_cells(cells: pl.Series) -> dict[str, int]:
    """For each mark, the first cell that is a number only if that mark is the decimal one."""
    cells = blanked(cells, cells.str.contains(DOUBTFUL))
    rows = {}
    for mark, other in OTHER_MARK.items():
        decimals = rf"(\d*|\d{{1,3}}([{other}{SPACES}]\d{{3}})+)[{mark}]\d+([eEdD][-+]?\d+)?"
        millions = rf"[1-9]\d{{0,2}}([{other}]\d{{3}}){{2,}}"
        if (row := first(cells.str.contains(rf"{START}({decimals}|{millions})\s*$"))) is not None:
            rows[mark] = row
    return rows


def _marked(text: pl.Series, mark: str) -> pl.Series:
    return text.str.contains(DOUBTFUL) & text.str.contains(mark, literal=True)


def _plainly(text: pl.Series, mark: str) -> pl.Series:
    """The cells that need no more than a cast, which most do."""
    if mark == ",":
        text = blanked(text, text.str.contains(".", literal=True)).str.replace(",", ".", literal=True)
    return text.cast(pl.Float64, strict=False)


def _parse(text: pl.Series, mark: str) -> pl.Series:
    text = text.str.replace_many(SPELLINGS)
    if mark == ",":
        text = text.str.replace_many({",": ".", ".": ","})
    numbers = text.cast(pl.Float64, strict=False)
    if numbers.null_count() == text.null_count():
        return numbers
    grouped = text.str.contains(rf"^[-+]?[1-9]\d{{0,2}}([,{SPACES}]\d{{3}})+(\.\d*)?$")
    return numbers.fill_null(blanked(text, ~grouped).str.replace_all(f"[,{SPACES}]", "").cast(pl.Float64, strict=False))
