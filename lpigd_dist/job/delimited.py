"""CSV and TSV, a chunk of lines at a time.

polars splits a chunk in which every line is one row with the table's number of cells. On any other it would
join, pad or cut rows without a word and lose count of the lines, so those go to the standard library's reader.
"""

import contextlib
import csv
import gzip
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import numpy as np
import polars as pl

from lpigd_dist.calls import Indices
from lpigd_dist.errors import JobError
from lpigd_dist.job.header import TITLE_LINES, Block, Wanted, count_matches, locate, pick
from lpigd_dist.job.schema import Dialect

if TYPE_CHECKING:
    from _csv import Reader

CHUNK = 1 << 22  # characters: polars' set-up is negligible at this size, and so is the memory
SEPARATORS = ("\t", ";", ",", "|")  # a lone column takes the first, which leaves its decimal commas whole


@dataclass(frozen=True)
class Layout:
    where: str
    separator: str
    width: int  # cells on every line
    skip: tuple[int, ...]


def read_delimited(path: Path, wanted: Wanted, dialect: Dialect) -> Iterator[Block]:
    # Undecodable bytes stay visible and distinct, and do no harm in a column that is not read.
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding=dialect.encoding, errors="backslashreplace") as stream:
        top = list(itertools.islice(stream, TITLE_LINES))
        header, separator, line = _find_header(top, wanted, dialect, path)
        positions = locate(wanted, header, str(path), _encoding_advice(top))
        layout = Layout(str(path), separator, _width(header, top[line:], line, separator, dialect), dialect.skip_lines)
        chunk = "".join(top[line:]) + _next_chunk(stream)
        doubtful = separator == ";" and "decimal" not in dialect.model_fields_set
        while chunk:
            cells, lines, line = _split_regular(chunk, line, layout) or _split_irregular(chunk, stream, line, layout)
            block = pick(cells, lines, positions, layout.skip, layout.where)
            if doubtful:
                _refuse_thousands(block, bool(re.search(r";[-\d.]*\d,\d+[;\n]", chunk)), layout.where)
                doubtful = False
            yield block
            chunk = _next_chunk(stream)


def _refuse_thousands(block: Block, decimal_commas: bool, where: str) -> None:
    """Semicolons come from places where 1.200 is twelve hundred. It is doubtful beside 980, or beside 12,5."""
    for name, cells in block.cells.items():
        pointed = cells.str.contains(".", literal=True)
        could_be = cells.str.contains(r"^\s*(0|-?[1-9]\d{0,2}(\.\d{3})?)?\s*$").all() and pointed.any()
        if could_be and (decimal_commas or not pointed.all()):
            row = pointed.arg_true()[0]
            raise JobError(
                f"{where}, line {block.lines[row]}, column {name!r}: the point in {cells[row]!r} may mark "
                'thousands. If so, remove such points; if it marks decimals, set decimal = "." in [data].'
            )


def _next_chunk(stream: TextIO) -> str:
    return stream.read(CHUNK) + stream.readline()


def _find_header(top: list[str], wanted: Wanted, dialect: Dialect, path: Path) -> tuple[list[str], str, int]:
    """The first line, and the separator, that give the job's columns; or those that come nearest."""
    candidates = []
    for header, separator, line in _possible_headers(top, dialect):
        found = count_matches(wanted, header)
        if found == len(wanted.required) and len(header) > 1:
            return header, separator, line
        candidates.append(((found, len(header) > 1 and separator != " "), (header, separator, line)))
        if found == len(wanted.required) and separator == SEPARATORS[-1]:
            break
    if not candidates:
        raise JobError(f"{path} is empty. It needs a line of column names, then the rows.")
    return max(candidates, key=lambda candidate: candidate[0])[1]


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
    trimmed = (text.rstrip(" \n") + "\n" for text in texts)
    return csv.reader(trimmed, delimiter=separator, skipinitialspace=True, strict=strict)


def _encoding_advice(top: list[str]) -> str:
    text = "".join(top)
    if "\0" in text:
        return ' The file is not UTF-8 text. If it is Excel\'s "Unicode text", set encoding = "utf-16" in [data].'
    if "\\x" in text:
        return ' The file is in another encoding. Set it in [data], such as encoding = "cp1252".'
    return ""


def _width(header: list[str], below: list[str], line: int, separator: str, dialect: Dialect) -> int:
    """The first row's number of cells, if it differs from the header's only by empty ones at the end."""
    named = len(list(itertools.dropwhile(lambda cell: not cell.strip(), reversed(header))))
    for number, text in enumerate(below, line + 1):
        if number not in dialect.skip_lines and text.strip():
            row = next(_reader([text], separator))
            if len(row) >= named and not "".join(row[len(header) :]).strip():
                return len(row)
            break
    return len(header)


def _split_regular(chunk: str, line: int, layout: Layout) -> tuple[pl.DataFrame, Indices, int] | None:
    """The cells, each row's line and the last line read; None unless each line is one whole row."""
    data = chunk.rstrip("\n").encode()
    rows = data.count(b"\n") + 1
    spare = data.count(layout.separator.encode()) - rows * (layout.width - 1)
    has_quotes = b'"' in data
    if layout.separator == " " or (spare and not has_quotes):
        return None
    try:
        cells = pl.read_csv(data, has_header=False, separator=layout.separator, infer_schema=False)
    except pl.exceptions.PolarsError:
        return None
    quoted = sum(each.str.count_matches(layout.separator, literal=True).sum() for each in cells) if has_quotes else 0
    if cells.shape != (rows, layout.width) or spare != quoted:
        return None
    blank_at_end = max(len(chunk) - len(chunk.rstrip("\n")) - 1, 0)
    return cells, line + 1 + np.arange(rows), line + rows + blank_at_end


def _split_irregular(chunk: str, stream: TextIO, line: int, layout: Layout) -> tuple[pl.DataFrame, Indices, int]:
    """As `_split_regular`. It reads on from `stream` to the end of a quoted cell that the chunk cuts."""
    texts = io.StringIO(chunk).readlines()
    reader = _reader(itertools.chain(texts, iter(stream.readline, "")), layout.separator, strict=True)
    rows, lines, skip = [], [], set(layout.skip)
    while reader.line_num < len(texts):
        number = line + reader.line_num + 1
        try:
            row = next(reader)
        except csv.Error as error:
            text = texts[number - line - 1]
            if number < line + reader.line_num or text.count('"') % 2:
                raise JobError(
                    f"{layout.where}, line {number}: a quoted cell is not closed properly ({error}). "
                    'Close it, and write a quote inside a quoted cell as "".'
                ) from None
            row = next(_reader([text], layout.separator))  # its quotes pair up, as in: "Big" pump
        if len(row) == layout.width:
            rows.append(row)
            lines.append(number)
        elif "".join(row).strip() and number not in skip:
            raise JobError(
                f"{layout.where}, line {number} has {len(row)} cells where the table has {layout.width}. Correct it, "
                f"quote cells that hold {layout.separator!r}, or leave it out with skip_lines = [{number}] in [data]."
            )
    schema = dict.fromkeys(map(str, range(layout.width)), pl.String)
    return pl.DataFrame(rows, schema, orient="row"), np.array(lines, dtype=np.intp), line + reader.line_num
