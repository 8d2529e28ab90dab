"""report.html: one self-contained page, with no script and nothing to fetch."""

from dataclasses import asdict
from pathlib import Path

from jinja2 import UndefinedError

from lpigd_dist.errors import JobError
from lpigd_dist.files import write_text
from lpigd_dist.report.page import result_page
from lpigd_dist.report.result import FILE as RESULT_FILE
from lpigd_dist.report.result import Result, read_stored
from lpigd_dist.report.templating import render

FORMAT = 1
FILE = "report.html"
DATA_FILE = "report.json"
# A run that has not ended keeps its data apart, so that it cannot spoil the report of an earlier result.
UNFINISHED_FILE = "unfinished.json"


def write_report(folder: Path) -> Path:
    """Render the page of a finished or running fit. It makes no calls, and leaves the journal alone."""
    folder = Path(folder)
    data = folder / (UNFINISHED_FILE if (folder / UNFINISHED_FILE).exists() else DATA_FILE)
    if data.exists():
        page = read_stored(data, FORMAT)
    elif (folder / RESULT_FILE).exists():
        page = asdict(result_page(Result.load(folder), folder.resolve().name))
    else:
        raise JobError(f"No fit has begun in {folder}. Give the output folder of a finished or running fit.")
    try:
        html = render("report.html", page)
    except UndefinedError:
        raise JobError(f"{data} was not written by a fit. Run the fit again to replace it.") from None
    write_text(folder / FILE, html)
    return folder / FILE
