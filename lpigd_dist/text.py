"""Counts, times and tables as plain text."""

from collections.abc import Iterable, Sequence


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def printable(text: str) -> str:
    """Users' text with its control characters spelt out, so that it cannot steer a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def aligned(lines: Iterable[Sequence[str]], sides: str, indent: str = "") -> list[str]:
    """Lines of cells in columns. `sides` has a "<" for each column that keeps left, and a ">" for the others.

    Nothing is wrapped or cut, so that a table can be searched and pasted.
    """
    cells = [[printable(cell) for cell in line] for line in lines]
    layouts = [f"{side}{max(map(len, column))}" for side, *column in zip(sides, *cells, strict=True)]
    return [(indent + "  ".join(map(format, line, layouts))).rstrip() for line in cells]
