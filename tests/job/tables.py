import numpy as np
import xlsxwriter


def rows_of(job):
    return np.hstack([job.problem.x, job.problem.y]).tolist()


def write_workbook(path, change=None, **sheets):
    """The tables start in column B. `change` gets the workbook before it is closed."""
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd hh:mm"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 1, row)
        if change:
            change(book)
