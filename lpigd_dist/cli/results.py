"""`lpigd predict` and `lpigd report`: what is done with a fit's folder."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from lpigd_dist.cli.options import Ca, Cert, Fresh, Json, Key, On, Workers

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A fit's output folder.")]


def predict(
    folder: Folder,
    data: Annotated[Path, typer.Argument(metavar="DATA", help="Rows with the job's inputs, and any of its outputs.")],
    on: On = None,
    workers: Workers = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A .csv or .parquet file. By default DIR/predicted.csv.")
    ] = None,
    json: Json = False,
    accuracy: Annotated[
        float | None,
        typer.Option(metavar="A", help="Allowed interpolation error over the fit's rmse: 0.01, or 0 to call each row."),
    ] = None,
    bands: Annotated[bool, typer.Option(help="Give standard errors and 95% bands, for some more calls.")] = True,
    posterior: Annotated[bool, typer.Option(help="Make them from DIR's posterior, if it has one.")] = True,
    job: Annotated[Path | None, typer.Option(metavar="FILE", help="The job file, if it has moved.")] = None,
    fresh: Fresh = False,
    missing: Annotated[str | None, typer.Option(metavar="RULE", help="error or drop, as in [data].")] = None,
    where: Annotated[
        str | None, typer.Option(metavar="SQL", help="Only these rows, in place of the job's condition.")
    ] = None,
    hidden_rows: Annotated[str | None, typer.Option(metavar="RULE", help="error, drop or keep, as in [data].")] = None,
    decimal: Annotated[str | None, typer.Option(metavar="MARK", help="As in [data].")] = None,
    encoding: Annotated[str | None, typer.Option(metavar="NAME", help="As in [data].")] = None,
    sheet: Annotated[str | None, typer.Option(metavar="NAME", help="As in [data].")] = None,
    skip_lines: Annotated[list[int] | None, typer.Option(metavar="N", help="As in [data]; once for each.")] = None,
    ca: Ca = None,
    cert: Cert = None,
    key: Key = None,
) -> None:
    """Run the fitted model on other rows, with bands, and show its errors."""
    from lpigd_dist import prediction

    keys: dict[str, Any] = {"on": on or None, "workers": workers, "ca": ca, "cert": cert, "key": key}
    keys |= {"missing": missing, "decimal": decimal, "encoding": encoding, "sheet": sheet, "skip_lines": skip_lines}
    keys |= {"where": where, "hidden_rows": hidden_rows}
    keys |= {"bands": bands, "posterior": None if posterior else False}
    out = out or (folder if folder.is_dir() else folder.parent)
    found = prediction.predict(folder, data, job=job, accuracy=accuracy, out=out, fresh=fresh, progress=True, **keys)
    print(found.to_json() if json else found, flush=True)
    print(f"The predictions are in {found.file}", file=sys.stderr)


def report(folder: Folder) -> None:
    """Write DIR/report.html from a finished or running fit."""
    from lpigd_dist.report.html import write_report

    print(write_report(folder))
