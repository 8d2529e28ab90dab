"""What fastexcel does not tell about a workbook's sheets: their extent, hidden rows and formulas."""

import io
import posixpath
import zipfile
from collections import defaultdict
from dataclasses import dataclass, field
from typing import IO
from xml.etree import ElementTree
from xml.parsers import expat

TRUE = ("1", "true")
XLS_START = b"\xd0\xcf\x11\xe0"


@dataclass
class Markup:
    """One sheet. Rows count from 1 and columns from 0."""

    filled: int = 0  # cells that hold something
    rows: int = 0  # the last row that does
    columns: int = 0  # one more than the last column that does
    hidden: list[range] = field(default_factory=list)
    formulas: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))  # rows, by column
    stale: bool = False  # whether the file asks for its formulas to be calculated when it is opened


def read_markup(content: bytes, sheet: str | None) -> dict[str, Markup]:
    """By the sheets' names. `sheet` is the only one needed, if it is given."""
    if content.startswith(XLS_START):
        return _of_xls(content)
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if "content.xml" in archive.namelist():
            return _OpenDocument().read(archive.open("content.xml"))
        return _of_xlsx(archive, sheet)


def column_letters(index: int) -> str:
    return (column_letters(index // 26 - 1) if index >= 26 else "") + chr(ord("A") + index % 26)


def _of_xls(content: bytes) -> dict[str, Markup]:
    """This format has too few rows and columns for its extent to matter."""
    import xlrd  # few jobs need it

    try:
        book = xlrd.open_workbook(file_contents=content, formatting_info=True, ragged_rows=True, logfile=io.StringIO())
    except Exception as error:  # a damaged file makes it raise errors of many kinds
        raise ValueError(error) from None
    return {
        sheet.name: Markup(hidden=[range(row + 1, row + 2) for row, info in sheet.rowinfo_map.items() if info.hidden])
        for sheet in book.sheets()
    }


def _of_xlsx(archive: zipfile.ZipFile, only: str | None) -> dict[str, Markup]:
    parts = {name.lower().replace("\\", "/"): name for name in archive.namelist()}
    book, links = (
        ElementTree.parse(archive.open(parts[name])) for name in ("xl/workbook.xml", "xl/_rels/workbook.xml.rels")
    )
    targets = {link.get("Id"): link.get("Target", "") for link in links.getroot()}
    stale = any(each.get("fullCalcOnLoad") in TRUE for each in book.iterfind("{*}calcPr"))
    sheets = {}
    for sheet in book.iterfind("{*}sheets/{*}sheet"):
        target = targets[next((value for key, value in sheet.items() if key.endswith("}id")), None)]
        part = posixpath.normpath(posixpath.join("/" if target.startswith("xl/") else "/xl", target))[1:].lower()
        if only in (None, sheet.get("name")) and part in parts:
            sheets[sheet.get("name", "")] = _Worksheet(Markup(stale=stale)).read(archive.open(parts[part]))
    return sheets


@dataclass
class _Worksheet:
    """Follows the XML of one sheet of an .xlsx file. A row or cell without an address follows the one before."""

    markup: Markup
    row: int = 0
    column: int = -1
    kind: str = "n"
    indices: dict[str, int] = field(default_factory=dict)  # of columns, by their letters

    def read(self, stream: IO[bytes]) -> Markup:
        parser = expat.ParserCreate()
        parser.StartElementHandler = self._start
        parser.ParseFile(stream)
        return self.markup

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        markup, tag = self.markup, tag[tag.find(":") + 1 :]
        if tag == "c":
            self.kind = attributes.get("t", "n")
            if address := attributes.get("r"):
                letters = address.rstrip("0123456789")
                self.row, self.column = int(address[len(letters) :]), self._index(letters)
            else:
                self.column += 1
        elif tag in ("v", "is"):
            markup.filled += 1
            markup.rows, markup.columns = max(markup.rows, self.row), max(markup.columns, self.column + 1)
        elif tag == "row":
            self.row, self.column = int(attributes.get("r", self.row + 1)), -1
            if attributes.get("hidden") in TRUE:
                markup.hidden.append(range(self.row, self.row + 1))
        elif tag == "f" and self.kind == "n":
            markup.formulas[self.column].append(self.row)
        elif tag == "extLst":  # rules for formatting follow, which have formulas too
            self.kind = ""

    def _index(self, letters: str) -> int:
        if letters not in self.indices:
            places = enumerate(reversed(letters.upper()[:8]))
            self.indices[letters] = sum((ord(letter) - ord("A") + 1) * 26**place for place, letter in places) - 1
        return self.indices[letters]


@dataclass
class _OpenDocument:
    """Follows the XML of an .ods file, in which one element may stand for a run of equal rows or cells."""

    sheets: dict[str, Markup] = field(default_factory=dict)
    markup: Markup = field(default_factory=Markup)
    rows: range = range(1)
    column: int = 0
    formula: int | None = None  # the current cell's column, if it has a formula and no value

    def read(self, stream: IO[bytes]) -> dict[str, Markup]:
        parser = expat.ParserCreate()
        parser.StartElementHandler = self._start
        parser.ParseFile(stream)
        return self.sheets

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        markup = self.markup
        if tag == "table:table":
            self.markup = self.sheets[attributes.get("table:name", "")] = Markup()
            self.rows = range(1)
        elif tag == "table:table-row":
            self.rows = range(self.rows.stop, self.rows.stop + int(attributes.get("table:number-rows-repeated", 1)))
            self.column = 0
            if attributes.get("table:visibility", "visible") != "visible":
                markup.hidden.append(self.rows)
        elif tag in ("table:table-cell", "table:covered-table-cell"):
            start, self.column = self.column, self.column + int(attributes.get("table:number-columns-repeated", 1))
            if "office:value-type" in attributes:
                markup.filled += 1
                markup.rows, markup.columns = self.rows.stop - 1, max(markup.columns, self.column)
            self.formula = start if "table:formula" in attributes and "office:value-type" not in attributes else None
            if self.formula is not None:
                markup.formulas[start].append(self.rows.start)
        elif tag == "text:p" and self.formula is not None:  # it was calculated, and gave empty text
            markup.formulas[self.formula].pop()
            self.formula = None
