"""Numbers as solvers print them: with Fortran's exponents, or with decimal commas."""

import re
import reprlib

from lpigd_dist.oracles.protocol import CallFailed

# Fortran writes 1.0D+03, and drops the letter when the exponent has three digits: 1.0+100.
_NUMBER = re.compile(
    r"([+-]?(?:\d+\.?\d*|\.\d+))(?:[edq]([+-]?\d+)|(?<=\d)([+-]\d{3}))?|[+-]?(?:nan|inf|infinity)", re.I
)
_WITH_COMMA = re.compile(r"(?<![^\s;=])([+-]?\d+),(\d+(?:[edq][+-]?\d+)?)(?![^\s;])", re.I)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
COMMA_ADVICE = ' If it has a decimal comma, make the solver print points, as with env = { LC_ALL = "C" }.'


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def number(text: str) -> float | None:
    match = _NUMBER.fullmatch(text.strip())
    if match is None:
        return None
    return float(f"{match[1]}e{match[2] or match[3] or 0}" if match[1] else match[0])


def required_number(text: str, where: str) -> float:
    """One cell or match. Its comma cannot part two numbers, so it is a decimal mark unless it may mark thousands."""
    value = number(text if "," not in text or _THOUSANDS.fullmatch(text.strip()) else text.replace(",", "."))
    if value is None:
        advice = COMMA_ADVICE if "," in text else ""
        raise CallFailed("invalid", f"{where} has {reprlib.repr(text)}, which is not a number.{advice}")
    return value


def with_decimal_points(line: str) -> str:
    """Commas between digits are decimal marks in a line whose numbers are parted otherwise, and have no points."""
    if "," not in line or not _WITH_COMMA.search(line):
        return line
    pointed = _WITH_COMMA.sub(r"\1.\2", line)
    if any("." in word and is_number(word) for word in re.split(r"[\s;=,]+", line)):
        if ";" in line:
            raise CallFailed("invalid", f"The line {line[:200]!r} has both decimal points and commas.{COMMA_ADVICE}")
        return line
    numbers = sum(map(is_number, re.split(r"[\s;=]+", pointed)))
    return pointed if numbers > 1 or ";" in line or "\t" in line.strip() else line
