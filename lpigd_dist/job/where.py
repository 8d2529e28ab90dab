"""The rows that the job's SQL condition keeps."""

import itertools
import re
from collections.abc import Mapping

import polars as pl

from lpigd_dist.errors import JobError
from lpigd_dist.job.block import Mask
from lpigd_dist.job.column import Column, blanked, first
from lpigd_dist.job.dates import Dates
from lpigd_dist.job.numbers import NumberReader

MOST_TRIES = 1024  # every choice between numbers and text for ten columns
# polars compares a date only with a literal that is marked as one.
ISO_DATE = re.compile(r"(?i)(?:\b(?:date|timestamp)\s*)?'(\d{4}-\d\d-\d\d)(?:[T ](\d\d:\d\d)(:\d\d(?:\.\d+)?)?)?'")

Reading = tuple[pl.Series, pl.Series | None]  # a column's values, and the cells that have none but are not empty


def kept_rows(
    condition: str, columns: Mapping[str, Column], dates: Mapping[str, Dates], numbers: NumberReader, count: int
) -> tuple[Mask, int]:
    """The rows where the condition is true, and how many it cannot decide because of an empty cell."""
    choices = [_readings(column, dates.get(name), numbers, condition) for name, column in columns.items()]
    if any(readings[0][0].dtype == pl.Datetime for readings in choices):
        condition = ISO_DATE.sub(lambda at: f"TIMESTAMP '{at[1]} {at[2] or '00:00'}{at[3] or ':00'}'", condition)
    try:
        expression = pl.sql_expr(condition)
    except pl.exceptions.PolarsError as error:
        raise JobError(f"[data] where has a date that does not exist: {str(error)[:300]}. Correct it.") from None
    chosen, verdict = _evaluate(expression, list(columns), choices)
    if verdict.dtype != pl.Boolean:
        raise JobError(f"[data] where gives {verdict.dtype}, not true or false. Give a comparison, such as dose = 0.")
    filled = {}
    for name, (cells, unreadable) in zip(columns, chosen, strict=True):
        filled[name] = cells
        if unreadable is not None and unreadable.any():
            if (row := first(unreadable & verdict.is_null())) is not None:
                columns[name].refuse(row, f"cannot be compared as where in [data] asks. {columns[name].remedy(row)}")
            # The verdict does not rest on such a cell's value, but IS NULL must see that it has one.
            filled[name] = cells.zip_with(~unreadable, cells.fill_null(strategy="max"))
    verdict = pl.DataFrame(filled).select(expression).to_series()
    if len(verdict) != count:
        verdict = verdict.new_from_index(0, count)
    return verdict.fill_null(False).to_numpy(), verdict.null_count()


def _evaluate(
    expression: pl.Expr, names: list[str], choices: list[list[Reading]]
) -> tuple[tuple[Reading, ...], pl.Series]:
    """A text file has no types, so each column is read as numbers or as text, whichever the condition can take."""
    problem = ""
    for chosen in itertools.islice(itertools.product(*choices), MOST_TRIES):
        frame = pl.DataFrame({name: cells for name, (cells, _) in zip(names, chosen, strict=True)})
        try:
            return chosen, frame.select(expression).to_series()
        except pl.exceptions.PolarsError as error:
            problem = problem or str(error).partition("\n")[0][:300]
    raise JobError(
        f"[data] where cannot be applied: {problem}. Put text in 'single quotes' and numbers in none, "
        "and write a date like '2021-03-01' and a time like TIME '08:00:00'."
    )


def _readings(column: Column, dates: Dates | None, numbers: NumberReader, condition: str) -> list[Reading]:
    """The ways to read a column, the likeliest first."""
    cells = column.cells
    if dates is not None or cells.dtype in (pl.Date, pl.Datetime):
        moments = (cells.dt.epoch("us") if dates is None else dates.moments).cast(pl.Datetime("us"))
        unreadable = None if dates is None else dates.unreadable
        if (moments.dt.year() == 1899).all():
            return [(moments.dt.time(), unreadable)]
        return [(moments, unreadable)]
    if cells.dtype.is_numeric():
        return [numbers.read(column)]
    if cells.dtype == pl.Boolean or cells.dtype.is_temporal() or cells.dtype.is_nested():
        return [(cells, None)]
    lower = column.text(numbers.codes)
    as_text = cells.cast(pl.String).str.strip_chars().str.normalize("NFC")
    # NA is an empty cell, unless the condition takes it for a label.
    as_text = blanked(as_text, lower.is_null() & ~as_text.is_in(re.findall(r"'([^']*)'", condition)))
    as_numbers = numbers.read(column)
    if lower.is_in(["true", "false"]).all():
        return [(lower == "true", None), (as_text, None)]
    return [as_numbers, (as_text, None)] if as_numbers[0].count() else [(as_text, None), as_numbers]
