"""`lpigd fit` and `lpigd demo`."""

import gc
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lpigd_dist.cli.options import Ca, Cert, Fresh, JobFile, Json, Key, On, Workers
from lpigd_dist.cli.status import OF_RESULT
from lpigd_dist.imports import importing

if TYPE_CHECKING:
    from lpigd_dist.job.job import Job
    from lpigd_dist.report.result import Result

Seed = Annotated[int | None, typer.Option(metavar="N", help="Seed of the fit's random choices.")]


def fit(
    job: JobFile,
    on: On = None,
    workers: Workers = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Journal, result and report. By default lpigd-out/NAME.")
    ] = None,
    json: Json = False,
    tolerance: Annotated[
        float | None, typer.Option(metavar="T", help="Allowed distance from the all-rows optimum, in standard errors.")
    ] = None,
    max_calls: Annotated[int | None, typer.Option(metavar="N", help="Stop at N calls, counted across resumes.")] = None,
    seed: Seed = None,
    start: Annotated[
        Path | None, typer.Option(metavar="RESULT", help="Start from an earlier fit's folder or result.json.")
    ] = None,
    fresh: Fresh = False,
    nodes: Annotated[str | None, typer.Option(metavar="KIND", help="adaptive, grid or all.")] = None,
    optimizer: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="By default auto. An unknown name lists them all."),
    ] = None,
    starts: Annotated[int | None, typer.Option(metavar="N", help="Search from N starts, against local minima.")] = None,
    ca: Ca = None,
    cert: Cert = None,
    key: Key = None,
) -> None:
    """Fit a job. The same command again resumes it."""
    with importing():
        from lpigd_dist.api import load_to_fit

    gc.freeze()  # or a tenth of a small fit goes to looking for garbage among these imports
    method = {"tolerance": tolerance, "max_calls": max_calls, "seed": seed, "nodes": nodes, "optimizer": optimizer}
    loaded = load_to_fit(job, on=on or None, workers=workers, ca=ca, cert=cert, key=key, starts=starts, **method)
    out = out or Path("lpigd-out", loaded.name)
    result = _fit(loaded, out, start, fresh)
    _show(result, json, out)
    raise typer.Exit(OF_RESULT[result.status])


def demo(
    on: On = None,
    workers: Workers = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Also write the result and a report here.")] = None,
    json: Json = False,
    seed: Seed = None,
) -> None:
    """Fit a built-in ODE simulator to 100,000 rows."""
    from lpigd_dist.examples import demo as reactor

    print(reactor.INTRODUCTION, file=sys.stderr)
    result = _fit(reactor.job(on=on or None, workers=workers, seed=seed), out)
    _show(result, json, out)
    if result.status == "converged":
        print(f"\n{reactor.comparison(result)}", file=sys.stderr if json else sys.stdout)
    raise typer.Exit(OF_RESULT[result.status])


def _fit(job: "Job", out: Path | None, start: Path | None = None, fresh: bool = False) -> "Result":
    """The result, also of a fit that was interrupted."""
    from lpigd_dist.api import launch_job

    try:
        return launch_job(job, out=out, start=start, fresh=fresh, progress=True)
    except KeyboardInterrupt as stop:
        if not hasattr(stop, "result"):
            raise
        return stop.result


def _show(result: "Result", json: bool, out: Path | None) -> None:
    print(result.to_json() if json else result, flush=True)
    if out is not None:
        print(f"The result and the report are in {out}", file=sys.stderr)
