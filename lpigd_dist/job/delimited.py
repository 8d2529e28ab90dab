"""CSV and TSV, a chunk of lines at a time.

The standard library's reader splits them. polars is quicker, but it joins, pads or cuts irregular rows without
a word, and loses count of the lines. So it gets only the chunks that are shown to be regular.
"""

import contextlib
import csv
import gzip
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import numpy as np
import polars as pl

from lpigd_dist.calls import Indices
from lpigd_dist.errors import JobError
from lpigd_dist.job.block import UNUSED_CELLS, Block, blank_rows, label_positions
from lpigd_dist.job.header import TITLE_LINES, Wanted, count_matches, locate
from lpigd_dist.job.schema import Dialect
from lpigd_dist.job.summaries import find_labels

if TYPE_CHECKING:
    from _csv import Reader

CHUNK = 1 << 22  # characters: polars' set-up is negligible at this size, and so is the memory
SEPARATORS = ("\t", ";", ",", "|")  # a lone column takes the first, which leaves its decimal commas whole
LONGEST_CELL = 10_000_000  # characters; a quote that is never closed makes the rest of the file one cell
NUMERIC = b"0123456789.,eE+-"
PLAIN = bytes(set(range(256)) - set(b'"\0\r\n '))


@dataclass
class Splitter:
    """Turns lines into rows of `width` cells, and counts the lines."""

    where: str
    separator: str
    width: int
    line: int  # the last one that was read
    ragged: dict[int, int] = field(default_factory=dict)

    def split(self, texts: list[str], stream: TextIO) -> tuple[list[str], Indices]:
        """The cells, row after row, and each row's line. It reads on to the end of a quoted cell that `texts` cuts."""
        reader = _reader(itertools.chain(texts, stream), self.separator, strict=True)
        cells: list[str] = []
        ends, width, count = [0], self.width, len(texts)
        while ends[-1] < count:
            try:
                for row in reader:
                    cells += row if len(row) == width else self._padded(row, ends[-1])
                    ends.append(end := reader.line_num)
                    if end >= count:
                        break
            except csv.Error as error:
                cells += self._padded(self._loosely(texts[ends[-1]], ends[-1], reader.line_num, error), ends[-1])
                ends.append(reader.line_num)
        lines = self.line + 1 + np.array(ends[:-1], dtype=np.intp)
        self.line += ends[-1]
        return cells, lines

    def regular(self, texts: list[str], positions: list[int]) -> tuple[dict[int, pl.Series], bool] | None:
        """These columns, and whether any cell has words. None if a line has anything that needs `split`."""
        text, mark = "".join(texts).encode(), self.separator.encode()
        if (
            len(mark) > 1
            or mark.isdigit()
            or self.width == 1
            or (len(text) > LONGEST_CELL and max(map(len, texts)) > LONGEST_CELL)
        ):
            return None
        rest = text.translate(None, NUMERIC.replace(mark, b""))
        line, special = mark * (self.width - 1) + b"\n", rest.translate(None, PLAIN.replace(mark, b""))
        if special.replace(b" ", b"") != line * len(texts):
            return None
        if b" " in special and (text.startswith(b" ") or mark + b" " in text or b"\n " in text):
            return None
        # A header of our own comes first, or polars would look for a byte order mark or a compression in the cells.
        header = self.separator.join(map(str, range(self.width))).encode() + b"\n"
        frame = pl.read_csv(header + text, separator=self.separator, infer_schema=False)
        columns = {position: frame.to_series(position).fill_null("").alias("") for position in positions}
        if len(frame) != len(texts) or blank_rows(list(columns.values())).any():
            return None
        return columns, len(rest) > len(special)

    def advance(self, count: int) -> Indices:
        """The numbers of the next lines."""
        self.line += count
        return self.line + 1 - count + np.arange(count)

    def _padded(self, row: list[str], index: int) -> list[str]:
        if len(row) != self.width and "".join(row).strip():
            self.ragged[self.line + 1 + index] = len(row)
        return row[: self.width] + [""] * (self.width - len(row))

    def _loosely(self, text: str, index: int, end: int, error: csv.Error) -> list[str]:
        """A line whose quotes pair up but do not enclose whole cells, as in: "Big" pump."""
        place = f"{self.where}, line {self.line + 1 + index}"
        if "field limit" in str(error):
            raise JobError(
                f"{place}: a cell has over {LONGEST_CELL:,} characters, which is the limit. "
                "Shorten it, or close its quote."
            ) from None
        if end > index + 1 or text.count('"') % 2:
            raise JobError(
                f"{place}: a quoted cell is not closed properly ({error}). "
                'Close it, and write a quote inside a quoted cell as "".'
            ) from None
        return next(_reader([text], self.separator))


def read_delimited(path: Path, wanted: Wanted, dialect: Dialect) -> Block:
    with opened(path, dialect.encoding) as stream:
        top = list(itertools.islice(stream, TITLE_LINES))
        header, separator, line = _find_header(top, wanted, dialect, path)
        positions = locate(wanted, header, str(path), _advice(top))
        splitter = Splitter(str(path), separator, _width(header, top[line:], line, separator, dialect), line)
        return _read_rows(top[line:], stream, splitter, positions, dialect.skip_lines)


@contextlib.contextmanager
def opened(path: Path, encoding: str | None) -> Iterator[TextIO]:
    limit = csv.field_size_limit(LONGEST_CELL)  # the whole process shares this setting
    try:
        with gzip.GzipFile(path) if path.suffix.lower() == ".gz" else path.open("rb") as raw:
            # Undecodable bytes stay visible and distinct, and do no harm in a column that is not read.
            yield io.TextIOWrapper(raw, encoding or json.detect_encoding(raw.peek(4)), errors="backslashreplace")
    finally:
        csv.field_size_limit(limit)


def _read_rows(
    texts: list[str], stream: TextIO, splitter: Splitter, positions: dict[str, int], skip: tuple[int, ...]
) -> Block:
    width, labelled = splitter.width, label_positions(splitter.width)
    columns = {position: pl.Series(dtype=pl.String) for position in positions.values()}
    kept, labels, unused = [np.empty(0, np.intp)], list[pl.DataFrame](), None
    wanted = list({*columns, *labelled})
    for chunk in itertools.chain(
        [texts + stream.readlines(CHUNK // 16 + 1)], iter(lambda: stream.readlines(CHUNK), [])
    ):
        if labels and (found := splitter.regular(chunk, wanted)):  # The first chunk has to give `unused` its cells.
            (read, has_words), lines, cells = found, splitter.advance(len(chunk)), list[str]()
            drop = np.zeros(len(chunk), bool)
        else:
            (cells, lines), has_words = splitter.split(chunk, stream), True
            read = {position: pl.Series(cells[position::width], dtype=pl.String) for position in wanted}
            drop = blank_rows(list(read.values()))
        for row in np.flatnonzero(drop):
            drop[row] = not "".join(cells[row * width : (row + 1) * width]).strip()
        drop |= np.isin(lines, np.array(skip, np.intp))
        for position, column in columns.items():
            column.append(read[position].filter(~drop) if drop.any() else read[position])
        kept.append(lines[~drop])
        labels.append(find_labels([read[position] for position in labelled if has_words], lines))
        if unused is None and splitter.separator != ",":
            sample = enumerate(cells[:UNUSED_CELLS])
            others = [cell for at, cell in sample if at % width not in columns and not drop[at // width]]
            unused = pl.Series(others, dtype=pl.String)
    return Block(
        {name: columns[position] for name, position in positions.items()},
        np.concatenate(kept),
        separator=splitter.separator,
        unused=unused,
        labels=pl.concat(labels),
        ragged=splitter.ragged,
        width=width,
    )


def _find_header(top: list[str], wanted: Wanted, dialect: Dialect, path: Path) -> tuple[list[str], str, int]:
    """The first line, and the separator, that give the job's columns; or else its `header`, or the nearest line."""
    candidates = []
    for header, separator, line in _possible_headers(top, dialect):
        found = count_matches(wanted, header)
        if found == len(wanted.required) and len(header) > 1 and (separator != " " or not dialect.header):
            return header, separator, line
        candidates.append(((found, len(header) > 1 and separator != " "), (header, separator, line)))
        if found == len(wanted.required) and separator == SEPARATORS[-1]:
            break
    if not candidates:
        raise JobError(f"{path} is empty. It needs a line of column names, then the rows.")
    (found, _), best = max(candidates, key=lambda candidate: candidate[0])
    if dialect.header and not (found == len(wanted.required) and len(best[0]) <= len(dialect.header)):
        return list(dialect.header), _separator_for(top, dialect, path), 0
    return best


def _separator_for(top: list[str], dialect: Dialect, path: Path) -> str:
    """The separator that gives the most lines a cell for each name of `header`."""
    width, fits = (
        len(dialect.header),
        dict.fromkeys([dialect.separator] if dialect.separator else [*SEPARATORS, " "], 0),
    )
    for row, separator, _ in _possible_headers(top, dialect):
        fits[separator] += len(row) >= width and not "".join(row[width:]).strip()
    if not any(fits.values()):
        raise JobError(f"[data] header has {width} names, but no line of {path} has {width} cells. Name each column.")
    return max(fits, key=lambda separator: fits[separator])


def _possible_headers(top: list[str], dialect: Dialect) -> Iterator[tuple[list[str], str, int]]:
    """Each line split in each way. Spaces come last, since a title may well mention the columns."""
    for separators in [[dialect.separator]] if dialect.separator else [SEPARATORS, [" "]]:
        for (index, text), separator in itertools.product(enumerate(top), separators):
            if index + 1 in dialect.skip_lines or not text.strip():
                continue
            first = re.sub(r"^\ufeff?(# )?", "", text)  # NumPy writes its header as a comment
            reader = _reader(itertools.chain([first], top[index + 1 :]), separator)
            with contextlib.suppress(csv.Error):
                yield next(reader), separator, index + reader.line_num


def _reader(texts: Iterable[str], separator: str, strict: bool = False) -> "Reader":
    if separator == " ":
        texts = (text.rstrip(" \n") + "\n" for text in texts)
    return csv.reader(texts, delimiter=separator, skipinitialspace=True, strict=strict)


def _advice(top: list[str]) -> str:
    """What may be wrong if a column is not found."""
    if any("\\x" in text or "\0" in text for text in top):
        return ' The file is in another encoding. Set it in [data], such as encoding = "cp1252".'
    if re.match(r"\W*\d", top[0]):
        return ' If the file has no line of names, give them in [data]: header = ["...", "..."].'
    return ""


def _width(header: list[str], below: list[str], line: int, separator: str, dialect: Dialect) -> int:
    """The first row's number of cells, if it differs from the header's only by empty ones at the end."""
    named = len(list(itertools.dropwhile(lambda cell: not cell.strip(), reversed(header))))
    for number, text in enumerate(below, line + 1):
        if number not in dialect.skip_lines and re.search(r"(^|\W)\d", text):
            with contextlib.suppress(csv.Error):
                row = next(_reader([text], separator))
                if len(row) >= named and not "".join(row[len(header) :]).strip():
                    return len(row)
            break
    return len(header)
