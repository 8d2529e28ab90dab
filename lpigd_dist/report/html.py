"""report.html: one self-contained page, with no script and nothing to fetch."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from jinja2 import UndefinedError

from lpigd_dist.errors import JobError
from lpigd_dist.files import write_text
from lpigd_dist.report.page import result_page
from lpigd_dist.report.plots import Plot
from lpigd_dist.report.result import FILE as RESULT_FILE
from lpigd_dist.report.result import Result, read_stored
from lpigd_dist.report.templating import render

FORMAT = 1
FILE = "report.html"
DATA_FILE = "report.json"
# A run that has not ended keeps its data apart, so that it cannot spoil the report of an earlier result.
UNFINISHED_FILE = "unfinished.json"
SUPPLEMENTS = ("profiles", "posterior", "bands")  # Each is kept in report.NAME.json.


@dataclass(frozen=True)
class Supplement:
    """Plots of what was done after the fit."""

    title: str
    hint: str
    plots: list[Plot]
    corner: int = 0  # If this is not 0, the plots fill a lower triangle of so many lines.


def add_supplement(result: Result, name: str, supplement: Supplement) -> None:
    """The report shows it for as long as the folder holds this answer."""
    assert result.folder and name in SUPPLEMENTS
    stored = {"format": FORMAT, "parameters": result.parameters} | asdict(supplement)
    write_text(result.folder / f"report.{name}.json", json.dumps(stored))
    write_report(result.folder)


def _supplements(folder: Path) -> list[dict]:
    found = []
    for file in (folder / f"report.{name}.json" for name in SUPPLEMENTS):
        with suppress(JobError):  # Most folders have none.
            if (stored := read_stored(file, FORMAT)).get("parameters") == Result.load(folder).parameters:
                found.append(stored)
    return found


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
        html = render("report.html", page | {"supplements": _supplements(folder)})
    except UndefinedError:
        raise JobError(f"{data} was not written by a fit. Run the fit again to replace it.") from None
    write_text(folder / FILE, html)
    return folder / FILE
