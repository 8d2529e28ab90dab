"""Dates and clock times, as microseconds since 1970 in UTC and then as numbers in the job's unit."""

import datetime
import re
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from lpigd_dist.errors import JobError
from lpigd_dist.job.column import Column, Origin, blanked, first
from lpigd_dist.job.schema import SECONDS_IN, DateTable
from lpigd_dist.job.validation import shown

SECOND = 10**6
DAY = 86_400 * SECOND
EPOCH = datetime.datetime(1970, 1, 1)
# A time without a date falls on the day that workbooks give it, so that both count from the same origin.
CLOCK_DAY = (datetime.datetime(1899, 12, 31) - EPOCH).days * DAY
SERIAL_ZERO = CLOCK_DAY - DAY  # spreadsheets count days from here, since they take 1900 for a leap year
SERIALS = (20_000, 80_000)  # the years 1954 to 2119; other numbers are more likely to be something else
YEARS = (1000, 9998)  # %Y also reads the 21 of 1/2/21, and databases write 9999 for no date
CENTURY_IN_DOUBT = (datetime.datetime(2050, 1, 1) - EPOCH).days * DAY  # %y takes 50 to 68 for years from here on

PARTS = (
    r"^(?<date>.*?)(?:(?:^|[t\s,_]+)(?<hour>[0-9]{1,4}):(?<minute>[0-5][0-9])"
    r"(?::(?<second>(?:[0-5][0-9]|60)(?:[.,][0-9]+)?))?\s*(?:(?<half>[ap])\.?m\.?)?\s*"
    r"(?<zone>(?:z|utc|gmt)?(?:(?<sign>[-+])(?<hours>[0-9][0-9]?):?(?<minutes>[0-9][0-9])?)?))?$"
)
WEEKDAY = r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\W+"
# These formats read a date whose punctuation has become dashes. A space would also match where there is none.
CLEAR = ("%Y-%m-%d", "%d-%B-%Y", "%B-%d-%Y", "%Y-%B-%d", "%d%B%Y", "%d-%B-%y", "%B-%d-%y", "%d%B%y")
WHOLE = r"^(\d+)\.0$"  # how a column of floats spells 20210301
COMPACT = r"^(\d{4})(\d\d)(\d\d)t?(\d\d)(\d\d)(\d\d)?(z?)$"
ORDERS = {"day": ("%d-%m-%Y", "%d-%m-%y"), "month": ("%m-%d-%Y", "%m-%d-%y")}


@dataclass(frozen=True)
class Dates:
    """A column of dates. `table` has the origin and the order of day and month that were found."""

    moments: pl.Series  # microseconds; null where a cell is empty or unreadable
    unreadable: pl.Series
    table: DateTable
    origin: int = 0

    def filter(self, keep: np.ndarray) -> "Dates":
        return replace(self, moments=self.moments.filter(keep), unreadable=self.unreadable.filter(keep))

    def numbers(self, column: Column) -> pl.Series:
        if (row := first(self.unreadable)) is not None:
            spelling = f'format = "{self.table.format}"' if self.table.format else "the spelling of its column"
            column.refuse(
                row,
                f"is no date or time in {spelling}. {column.remedy(row)} For another spelling, give its format: "
                f"{_long_form(column.name, self.table, '%d/%m/%Y %H.%M')}. A column of numbers needs no dates.",
            )
        # NumPy divides exactly, where polars would multiply by the reciprocal.
        elapsed = (self.moments - self.origin).cast(pl.Float64).to_numpy()
        return pl.Series(elapsed / (SECONDS_IN[self.table.unit] * SECOND), nan_to_null=True)


def read_dates(column: Column, table: DateTable, codes: tuple[float | str, ...] | None) -> Dates:
    dates, dated = _moments(column, table, codes)
    moments = dates.moments.drop_nulls().to_numpy()
    if not len(moments):
        return dates
    if table.since is not None:
        origin = _since(column, dates.table, int(moments.min()), dated)
    elif column.cells.dtype == pl.Duration:
        origin = CLOCK_DAY
    else:
        origin = int(moments.min())
        _refuse_midnight(column, dates)
    since = (EPOCH + datetime.timedelta(microseconds=origin)).isoformat().removeprefix("1899-12-31T")
    return replace(dates, origin=origin, table=dates.table.model_copy(update={"since": since}))


def are_dates(cells: pl.Series, table: DateTable | None = None) -> pl.Series:
    """Which cells are a date or time in any order of day and month."""
    text = cells.str.strip_chars()
    date = _parts(text.str.to_lowercase())["date"]
    formats = (*CLEAR, *ORDERS["day"], *ORDERS["month"])
    found = ((date == "") & (text != "")) | _first_format(_without_punctuation(date), formats).is_not_null()
    return (found | _by_format(text, table.format if table else None).is_not_null()).fill_null(False)


def _alone(cell: str, name: str) -> Column:
    return Column(name, pl.Series([cell]), np.zeros(1, np.intp), Origin("since"))


def _is_clock(moment: int) -> bool:
    """A workbook gives an elapsed time of more than a day as a date early in 1900."""
    return CLOCK_DAY <= moment < CLOCK_DAY + 60 * DAY


def _since(column: Column, table: DateTable, earliest: int, dated: bool) -> int:
    where = f"[data] dates.{column.name}.since is {table.since!r}"
    cell = _alone(table.since or "", column.name)
    if re.match(r"\d{4}-\d\d-\d\d|\d\d:\d\d:\d\d", table.since or ""):  # TOML and results write it so, in any format
        table = table.model_copy(update={"format": None})
    try:
        since, since_dated = _moments(cell, table, ())
        origin = since.moments[0]
    except JobError:
        origin = None
    if origin is None:
        raise JobError(f'{where}, which is no clear date or time. Write it like "2021-01-31 08:00".')
    if (not dated and not _is_clock(origin)) or (not since_dated and not _is_clock(earliest)):
        kind = "dates" if dated else "times without a date"
        raise JobError(f"{where}, but {column.origin.name} holds {kind} in that column. Write both alike.")
    return origin


def _refuse_midnight(column: Column, dates: Dates) -> None:
    """Clock times that rise, but for a fall of over half a day, may be a log that runs on through midnight."""
    steps = dates.moments.forward_fill().diff()
    row = first(steps < -DAY // 2)
    clocks = dates.moments.is_between(CLOCK_DAY, CLOCK_DAY + DAY).all()
    if row is not None and clocks and not steps.is_between(-DAY // 2, -1).any():
        column.refuse(
            row,
            "may lie on the day after the row above. If so, give the column dates too. If only the time of day "
            f'matters, set dates = {{ {column.name} = {{ unit = "{dates.table.unit}", since = "00:00" }} }} in [data].',
        )


def _moments(column: Column, table: DateTable, codes: tuple[float | str, ...] | None) -> tuple[Dates, bool]:
    """The column without an origin, and whether its cells have dates rather than only times."""
    cells = column.cells
    if not cells.dtype.is_temporal():
        text = column.text(codes)
        moments, table, dated = _from_text(column, text, table)
        return Dates(moments, moments.is_null() & text.is_not_null(), table), dated
    dated = cells.dtype not in (pl.Time, pl.Duration)
    moments = cells.dt.epoch("us") if dated else cells.cast(pl.Duration("us")).cast(pl.Int64) + CLOCK_DAY
    return Dates(moments, pl.repeat(False, len(cells), eager=True), table), dated


def _from_text(column: Column, text: pl.Series, table: DateTable) -> tuple[pl.Series, DateTable, bool]:
    """Cells in the job's format are read by it, and the others if they have only one meaning."""
    given = blanked(_by_format(column.cells.cast(pl.String).str.strip_chars(), table.format), text.is_null())
    rest = blanked(text, given.is_not_null())
    parts = _parts(rest)
    date, zone = parts["date"], parts["zone"].fill_null("")
    days, table = _days(column, date, table)
    moments = days.set((date == "").fill_null(False), CLOCK_DAY) + _time_of_day(parts)
    for has, what in ((date != "", "date"), (zone != "", "offset from UTC")):
        if (has & moments.is_not_null()).any() and (row := first(~has & moments.is_not_null())) is not None:
            column.refuse(row, f"has no {what}, but other cells of its column have one. Write them all alike.")
    if column.origin.unit == "line" and not table.format:
        serials = rest.str.replace(",", ".").cast(pl.Float64, strict=False)
        milliseconds = (blanked(serials, ~serials.is_between(*SERIALS)) * 86_400_000).round().cast(pl.Int64)
        moments = moments.fill_null(milliseconds * 1000 + SERIAL_ZERO)
    dated = (given > CLOCK_DAY + DAY) | (given < CLOCK_DAY) | (moments.is_not_null() & (date != ""))
    moments = given.fill_null(moments)
    if (row := first((moments >= CENTURY_IN_DOUBT) & ~text.str.contains(r"\d{4}"))) is not None:
        column.refuse(row, "does not say its century. Write the years with four digits.")
    return moments, table, bool(dated.any())


def _parts(text: pl.Series) -> pl.DataFrame:
    """The groups of `PARTS`."""
    text = text.str.replace(WHOLE, "$1").str.replace(COMPACT, "$1-$2-$3 $4:$5:$6$7")
    text = text.str.replace(r"^(\d\d[a-z]{3}\d+):", "$1 ")  # SAS joins date and time with a colon
    text = text.str.replace(r" (\d+:[\d:]+) (\d{4})$", " $2 $1")  # C's ctime puts the year last
    return text.str.replace(r"(:\d\d):(z?)$", "$1$2").str.extract_groups(PARTS).struct.unnest()


def _without_punctuation(dates: pl.Series) -> pl.Series:
    # The decimal year 2021.5 is not May, and Mar 21 lacks either its year or its day.
    dates = dates.str.replace(r"^(\d{4})(\d\d)(\d\d)$", "$1-$2-$3")
    dates = blanked(dates, dates.str.contains(r"^\d+[.,]?\d*$|^[a-z]+\W*\d{1,3}$"))
    dates = dates.str.replace(WEEKDAY, "").str.replace(r"(\d)(st|nd|rd|th)\b", "$1").str.replace(r"sept\b", "sep")
    dates = dates.str.replace_all(r"[-/.,\s年月日]+", "-").str.strip_chars("-")
    # A month without a day stands for its first.
    return dates.str.replace(r"^([a-z]+|\d\d?)-(\d{4})$", "$2-$1").str.replace(r"^(\d{4}-([a-z]+|\d\d?))$", "$1-1")


def _by_format(text: pl.Series, spelling: str | None) -> pl.Series:
    if not spelling:
        return pl.repeat(None, len(text), dtype=pl.Int64, eager=True)
    text = text.str.replace(WHOLE, "$1")
    if "%M" in spelling and not any(hour in spelling for hour in ("%H", "%I", "%k", "%l")):
        text, spelling = "0 " + text, f"%H {spelling}"  # polars takes hours and minutes only together
    elif "%H" in spelling and "%M" not in spelling:
        text, spelling = "0 " + text, f"%M {spelling}"
    spelling = spelling.replace(".%f", "%.f")  # polars would take Python's .%f for a count of nanoseconds
    try:
        if any(f"%{code}" in spelling for code in "YyGgFDsc+xv"):
            return _strptime(text, spelling)
        return text.str.to_time(spelling, strict=False).cast(pl.Duration("us")).cast(pl.Int64) + CLOCK_DAY
    except pl.exceptions.PolarsError as error:
        reason = str(error).partition("\n")[0]
        raise JobError(f"The format {shown(spelling)} in [data] dates cannot be used: {reason} Correct it.") from None


def _strptime(text: pl.Series, spelling: str) -> pl.Series:
    moments = text.str.to_datetime(spelling, strict=False, time_unit="us")
    return blanked(moments.dt.epoch("us"), ~moments.dt.year().is_between(*YEARS))


def _time_of_day(parts: pl.DataFrame) -> pl.Series:
    hour, minute, hours, minutes = (
        pl.col(name).cast(pl.Int64, strict=False).fill_null(0) for name in ("hour", "minute", "hours", "minutes")
    )
    second = pl.col("second").str.replace(",", ".").cast(pl.Float64, strict=False).fill_null(0)
    half = pl.col("half")
    latest = pl.when(half.is_not_null()).then(12).when(pl.col("date") != "").then(24).otherwise(hour)
    clock = pl.when(half.is_null()).then(hour).otherwise(hour % 12 + 12 * (half == "p").cast(pl.Int64))
    offset = (60 * hours + minutes) * pl.when(pl.col("sign") == "-").then(-1).otherwise(1)
    time = (60 * clock + minute - offset) * 60 * SECOND + (second * SECOND).round().cast(pl.Int64)
    return parts.select(pl.when(hour <= latest).then(time)).to_series()


def _days(column: Column, date: pl.Series, table: DateTable) -> tuple[pl.Series, DateTable]:
    """Each cell's midnight, with day and month in the one order that reads the most cells."""
    distinct = date.drop_nulls().unique(maintain_order=True)
    plain = _without_punctuation(distinct)
    days = _first_format(plain, CLEAR)
    if "%y" in (table.format or "").lower():  # a format of the date alone also serves cells that have a time
        days = _by_format(distinct, table.format).fill_null(days)
    if not table.format:
        readings = {order: _first_format(plain, formats) for order, formats in ORDERS.items()}
        readings["year"] = _strptime(distinct, "%y-%m-%d")
        most = max(reading.count() for reading in readings.values())
        orders = [order for order, reading in readings.items() if reading.count() == most]
        if table.day_first is not None and orders[:2] == ["day", "month"]:
            orders = ["day" if table.day_first else "month"]
        chosen = readings[orders[0]]
        for order in orders[1:]:
            if (row := first(chosen.ne_missing(readings[order]))) is not None:
                _refuse_order(column, date, distinct[row], table, orders)
        _refuse_swapped(column, date, distinct, days, chosen)
        if most and orders in (["day"], ["month"]):
            table = table.model_copy(update={"day_first": orders == ["day"]})
        days = days.fill_null(chosen)
    if distinct.is_empty():
        return pl.repeat(None, len(date), dtype=pl.Int64, eager=True), table
    return date.replace_strict(distinct, days, default=None, return_dtype=pl.Int64), table


def _first_format(text: pl.Series, formats: tuple[str, ...]) -> pl.Series:
    moments = _strptime(text, formats[0])
    for spelling in formats[1:]:
        moments = moments.fill_null(_strptime(blanked(text, moments.is_not_null()), spelling))
    return moments


def _refuse_order(column: Column, date: pl.Series, cell: str, table: DateTable, orders: list[str]) -> None:
    mark = next((character for character in cell if character in "/.- "), "/")
    year = "%Y" if any(len(part) > 2 and part.isdigit() for part in cell.split(mark)) else "%y"
    codes = {"day": ("%d", "%m", year), "month": ("%m", "%d", year), "year": (year, "%m", "%d")}
    formats = [mark.join(codes[order]) for order in orders]
    column.refuse(
        (date == cell).arg_true()[0],
        f"may start with the {' or the '.join(orders)}, and no other cell tells. In [data], set "
        f'{_long_form(column.name, table, formats[0])}, or format = "{formats[1]}".',
    )


def _refuse_swapped(column: Column, date: pl.Series, cells: pl.Series, clear: pl.Series, ordered: pl.Series) -> None:
    """A spreadsheet of another country swaps day and month where it can, and leaves the other dates as text."""
    clear_days, text_days = (each.cast(pl.Datetime("us")).dt.day() for each in (clear, ordered))
    if clear.count() and (clear_days <= 12).all() and (text_days > 12).all() and ordered.count():
        column.refuse(
            (date == cells[ordered.is_not_null().arg_true()[0]]).arg_true()[0],
            "is written unlike the dates with days up to 12, so a spreadsheet may have swapped day and month in "
            "those. Import the dates again. If they are right, give this cell's format in [data] dates.",
        )


def _long_form(name: str, table: DateTable, spelling: str) -> str:
    return f'dates = {{ {name} = {{ unit = "{table.unit}", format = "{spelling}" }} }}'
