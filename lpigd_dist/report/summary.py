"""The closing table: each parameter to the precision that its standard error supports."""

from dataclasses import dataclass

from lpigd_dist.report.answer import Answer
from lpigd_dist.text import aligned, counted, duration, printable

# Sampling noise alone seldom makes a robust error this many times the plain one.
MUCH_LARGER = 1.5
# More lines than this scroll the verdict out of sight.
MOST_PARAMETERS = 50
# Without a standard error, as many digits as a reader copies.
PLAIN_DIGITS = 6
# A double holds no more.
FLOAT_DIGITS = 16
# Values of these powers of ten need no exponent; their errors follow suit while the zeros can be counted.
FIXED_POWERS, FIXED_ERROR_POWERS = range(-4, 6), range(-7, 6)


@dataclass(frozen=True)
class Cells:
    """Text cells, shared by the terminal, the notebook and the report."""

    header: tuple[str, ...]
    lines: list[tuple[str, ...]]
    notes: list[str]


def rounded(value: float, error: float | None, *others: float | None) -> tuple[str, ...]:
    """The value, down to the second digit of its error; then each error to two digits."""
    if not error:
        return f"{value:.{PLAIN_DIGITS}g}", *(_two_digits(each, False) for each in (error, *others))
    last = _exponent(error) - 1
    value = round(value, -last) + 0.0  # adding zero drops the sign of -0.0
    first = _exponent(value, FLOAT_DIGITS) if value else last + 1
    last = max(last, first + 1 - FLOAT_DIGITS)
    is_fixed = first in FIXED_POWERS
    text = f"{value:.{max(-last, 0)}f}" if is_fixed else f"{value:.{first - last}e}"
    return text, *(_two_digits(each, is_fixed) for each in (error, *others))


def _exponent(value: float, digits: int = 2) -> int:
    """The power of ten of the first digit, after rounding to so many."""
    return int(f"{value:.{digits - 1}e}".partition("e")[2])


def _two_digits(error: float | None, is_fixed: bool) -> str:
    if not error:
        return "-" if error is None else "0"
    first = _exponent(error)
    if is_fixed and first in FIXED_ERROR_POWERS:
        return f"{round(error, 1 - first):.{max(1 - first, 0)}f}"
    return f"{error:.1e}"


def robust_ratio(result: Answer) -> float:
    """The largest ratio of a robust standard error to the plain one."""
    pairs = ((plain, result.stderr_robust.get(name)) for name, plain in result.stderr.items())
    return max((robust / plain for plain, robust in pairs if plain and robust), default=1.0)


def parameter_table(result: Answer) -> Cells:
    columns = {"stderr": result.stderr}
    if robust_ratio(result) > MUCH_LARGER:
        columns = {"stderr_robust": result.stderr_robust} | columns
    remarks = dict.fromkeys(result.at_bound, "at a bound") | dict.fromkeys(result.unidentified, "unidentified")
    remarks |= dict.fromkeys(result.fixed, "fixed")
    lines = [
        (name, *rounded(value, *(errors.get(name) for errors in columns.values())), remarks.get(name, ""))
        for name, value in list(result.parameters.items())[:MOST_PARAMETERS]
    ]
    hidden = len(result.parameters) - len(lines)
    notes = [f"{hidden:,} more parameters are in the result's `parameters`."] if hidden else []
    return Cells(("parameter", "value", *columns, ""), lines, notes)


def figures(result: Answer) -> list[str]:
    """Short phrases: how well the model fits, then what the fit cost."""
    rmse = ", ".join(f"{name} {value:.4g}" for name, value in result.rmse.items() if value is not None)
    quality = [
        f"loss {result.loss:.6g}" if result.loss is not None else "",
        f"rmse: {rmse}" if rmse else "",
        f"error estimate {result.error_estimate:.2g}" if result.error_estimate is not None else "",
    ]
    cost = [
        counted(result.oracle_calls, "call"),
        f"{result.replayed_calls:,} replayed" if result.replayed_calls else "",
        f"{result.failed_calls:,} failed" if result.failed_calls else "",
        f"{counted(result.nodes, 'node')} for {counted(result.rows, 'row')}",
        counted(result.rounds, "round"),
        duration(result.seconds),
    ]
    return list(filter(None, ("; ".join(filter(None, quality)), ", ".join(filter(None, cost)))))


def summary(result: Answer) -> str:
    """The verdict, the parameters, the figures and the warnings, as plain text."""
    table = parameter_table(result)
    lines = aligned([table.header, *table.lines], f"<{'>' * (len(table.header) - 2)}<", indent="  ")
    closing = [*table.notes, *figures(result), *(f"warning: {warning}" for warning in result.warnings)]
    return "\n".join([printable(f"{result.status}: {result.message}"), "", *lines, "", *map(printable, closing)])
