"""The closing table: each parameter to the precision that its standard error supports."""

from dataclasses import dataclass

from lpigd_dist.report.answer import Answer
from lpigd_dist.text import aligned, counted, duration, printable

# More lines than this scroll the verdict out of sight.
MOST_PARAMETERS = 50
# Without a standard error, as many digits as a reader copies. An exact value gets all but its rounding errors.
PLAIN_DIGITS, EXACT_DIGITS = 6, 14
# An interval's far end is shown no finer than an error of this share of its distance from the value would allow.
FAR_END_SHARE = 0.05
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
    """The value, down to the second digit of its smallest error; then each error to two digits."""
    errors = (error, *others)
    text = _to_error(value, min((each for each in errors if each is not None), default=None))
    return text, *(_two_digits(each, any(errors) and "e" not in text) for each in errors)


def _to_error(value: float, error: float | None) -> str:
    if not error:
        return f"{value:.{PLAIN_DIGITS if error is None else EXACT_DIGITS}g}"
    last = _exponent(error) - 1
    value = round(value, -last) + 0.0  # adding zero drops the sign of -0.0
    first = _exponent(value, FLOAT_DIGITS) if value else last + 1
    last = max(last, first + 1 - FLOAT_DIGITS)
    # A large value whose digits all count, such as a Julian date, is no shorter with an exponent.
    is_fixed = first in FIXED_POWERS or last <= 0 < first
    return f"{value:.{max(-last, 0)}f}" if is_fixed else f"{value:.{first - last}e}"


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


def _interval(value: float, error: float | None, ends: list[float | None] | None) -> str:
    """Each end has the value's last digit, but two digits at least, since a lopsided interval may span decades."""
    if ends is None:
        return "-"

    def shown(end: float | None, open_side: str) -> str:
        if end is None:
            return open_side
        distance = abs(end - value)
        precision = max(error, FAR_END_SHARE * distance) if error else distance
        return _to_error(end, min(precision, abs(end)))

    return f"[{shown(ends[0], '-inf')}, {shown(ends[1], 'inf')}]"


def _line(result: Answer, name: str) -> dict[str, str]:
    """A parameter's cells, by their column's header."""
    value, plain, robust = result.parameters[name], result.stderr.get(name), result.stderr_robust.get(name)
    text, plain_text, robust_text = rounded(value, plain, robust)
    marked = {"fixed": result.fixed, "unidentified": result.unidentified, "at a bound": result.at_bound}
    remark = next((remark for remark, names in marked.items() if name in names), "")
    if name in result.per:
        remark = ", ".join(filter(None, (f"typical of {len(result.per[name]):,} by {result.per_column[name]}", remark)))
    spread = rounded(result.spread[name], result.spread_stderr.get(name)) if name in result.spread else ("", "-")
    error = min(filter(None, (plain, robust)), default=None)
    return {
        "parameter": name,
        "value": _to_error(value, 0) if remark in ("fixed", "at a bound") and error is None else text,
        "stderr": plain_text,
        "stderr_robust": "" if robust_text in ("-", plain_text) else robust_text,
        "95% interval": _interval(value, error, result.intervals.get(name)),
        "spread": spread[0],
        "its stderr": "" if spread[1] == "-" else spread[1],
        "": remark,
    }


def parameter_table(result: Answer) -> Cells:
    cells = [_line(result, name) for name in list(result.parameters)[:MOST_PARAMETERS]]
    empty = {
        "stderr_robust": "",
        "95% interval": "-",
        "spread": "",
        "its stderr": "",
    }  # such a column is left out if it says nothing
    header = tuple(name for name in cells[0] if any(line[name] != empty.get(name) for line in cells))
    lines = [tuple(line[name] for name in header) for line in cells]
    hidden = len(result.parameters) - len(lines)
    notes = [f"{hidden:,} more parameters are in the result's `parameters`."] if hidden else []
    notes += ["Each group's values are in the result's `per`, and in per.csv."] * bool(result.per)
    return Cells(header, lines, notes)


def figures(result: Answer) -> list[str]:
    """Short phrases: how well the model fits, then what the fit cost."""
    rmse = ", ".join(f"{name} {value:.4g}" for name, value in result.rmse.items() if value is not None)
    quality = [
        f"loss {result.loss:.6g}" if result.loss is not None else "",
        f"rmse: {rmse}" if rmse else "",
        f"AIC {rounded(result.aic, max(2 * (result.log_likelihood_error or 0), 1.0))[0]}" if result.aic else "",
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
