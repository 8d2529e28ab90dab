"""A benchmark's results as plain text."""

from collections.abc import Iterable, Sequence

from lpigd_dist.text import aligned


def text_table(header: str, lines: Iterable[Sequence[object]]) -> str:
    """Text to the left and numbers to the right. The header's names are separated by "|"."""
    lines = list(lines)
    sides = "".join("<" if isinstance(value, str) else ">" for value in lines[0])
    return "\n".join(aligned([header.split("|"), *([*map(_cell, line)] for line in lines)], sides))


def _cell(value: object) -> str:
    match value:
        case None:
            return "-"
        case bool():
            return "yes" if value else "NO"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:.3g}"
    return str(value)
