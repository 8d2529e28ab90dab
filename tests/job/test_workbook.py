import re
import zipfile

import pytest
import xlwt

from lpigd_dist import JobError
from tests.job.tables import rows_of, write_workbook

ROWS = [["x", "y"], [1, 2], [5, 9], [3, 4.5]]
SPREADSHEET = "application/vnd.oasis.opendocument.spreadsheet"


def write_ods(path, rows):
    spaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "table", "text")
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", SPREADSHEET)
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f'<office:document-content {spaces}><office:body><office:spreadsheet><table:table table:name="run">{rows}'
            "</table:table></office:spreadsheet></office:body></office:document-content>",
        )


def ods_row(cells, attributes=""):
    def cell(value):
        if isinstance(value, str) and value.startswith("<"):
            return value
        kind = 'string" office:string-value' if isinstance(value, str) else 'float" office:value'
        return f'<table:table-cell office:value-type="{kind}="{value}"/>'

    return f"<table:table-row {attributes}>{''.join(map(cell, cells))}</table:table-row>"


def rewrite(path, pattern, replacement):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in parts.items():
            archive.writestr(name, re.sub(pattern, replacement, text))


@pytest.mark.parametrize("file", ["data.xlsx", "data.xls", "data.ods"])
def test_hidden_rows_need_a_decision(load_job, tmp_path, file):
    write_workbook(
        tmp_path / "data.xlsx", lambda book: book.worksheets()[0].set_row(2, options={"hidden": 1}), run=ROWS
    )
    hide = {2: 'table:visibility="filter"'}
    write_ods(tmp_path / "data.ods", "".join(ods_row(row, hide.get(index, "")) for index, row in enumerate(ROWS)))
    sheet = (book := xlwt.Workbook()).add_sheet("run")
    for index, row in enumerate(ROWS):
        for column, cell in enumerate(row):
            sheet.write(index, column, cell)
    sheet.row(2).hidden = True
    book.save(str(tmp_path / "data.xls"))
    with pytest.raises(JobError, match=r"line 3 is hidden.*1 of 3.*hidden_rows"):
        load_job(None, file=file)
    assert rows_of(load_job(None, file=file, hidden_rows="keep")) == ROWS[1:]
    for keys in ({"hidden_rows": "drop"}, {"where": "x < 5"}):
        assert rows_of(load_job(None, file=file, **keys)) == [[1, 2], [3, 4.5]]


@pytest.mark.parametrize("value", ["<v>0</v>", "<v></v>", ""])
def test_a_formula_that_was_never_calculated_is_refused(load_job, tmp_path, value):
    write_workbook(tmp_path / "data.xlsx", run=[["x", "y"], [1, 2], [3, "=B3*1.5"]])
    rewrite(tmp_path / "data.xlsx", "</f><v>0</v>", f"</f>{value}")
    with pytest.raises(JobError, match="line 3, column 'y' holds a formula that was never calculated"):
        load_job(None, file="data.xlsx", missing="drop")


def test_an_uncalculated_formula_is_refused_in_opendocument_too(load_job, tmp_path):
    write_ods(tmp_path / "data.ods", ods_row("xy") + ods_row([1, '<table:table-cell table:formula="of:=1+1"/>']))
    with pytest.raises(JobError, match="line 2, column 'y' holds a formula"):
        load_job(None, file="data.ods", missing="drop")


def test_calculated_formulas_may_be_zero_and_unused_ones_do_not_matter(load_job, tmp_path):
    write_workbook(tmp_path / "data.xlsx", run=[["x", "y", "z"], [1, 2, "=1+1"]])
    assert rows_of(load_job(None, file="data.xlsx")) == [[1, 2]]
    write_workbook(tmp_path / "data.xlsx", run=[["x", "y"], [1, "=B2-1"]])
    rewrite(tmp_path / "data.xlsx", ' fullCalcOnLoad="1"', "")
    assert rows_of(load_job(None, file="data.xlsx")) == [[1, 0]]


def test_a_stray_cell_spoils_only_its_own_sheet(load_job, tmp_path):
    def stray(book):
        book.worksheets()[0].write("XFD1048576", "x")

    write_workbook(tmp_path / "data.xlsx", stray, notes=[["about"]], run=ROWS)
    assert rows_of(load_job(None, file="data.xlsx")) == ROWS[1:]
    write_workbook(tmp_path / "data.xlsx", stray, run=ROWS)
    far = ['<table:table-cell table:number-columns-repeated="16383"/>', 1]
    write_ods(tmp_path / "data.ods", ods_row("xy") + ods_row(far, 'table:number-rows-repeated="1048575"'))
    for file in ("data.xlsx", "data.ods"):
        with pytest.raises(JobError, match="reaches to XFD1048576"):
            load_job(None, file=file)


def test_a_sheet_may_have_units_and_notes_or_no_header(load_job, tmp_path):
    write_workbook(tmp_path / "data.xlsx", run=[ROWS[0], ["s", "kg"], *ROWS[1:], [], ["Source: survey of 2021"]])
    assert rows_of(load_job(None, file="data.xlsx")) == ROWS[1:]
    write_workbook(tmp_path / "data.xlsx", notes=[["about"]], run=ROWS[1:])
    assert rows_of(load_job(None, file="data.xlsx", header=["x", "y"])) == ROWS[1:]
