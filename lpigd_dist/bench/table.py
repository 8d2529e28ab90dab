"""A benchmark's results as plain text."""

from collections.abc import Iterable, Sequence


def text_table(header: str, lines: Iterable[Sequence[object]]) -> str:
    """Text to the left and numbers to the right. Never wrapped or cut, so that it can be searched and pasted."""
    columns = []
    for name, *values in zip(header.split("|"), *lines, strict=True):
        cells = [str(name), *map(_cell, values)]
        align = str.ljust if isinstance(values[0], str) else str.rjust
        columns.append([align(cell, max(map(len, cells))) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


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
