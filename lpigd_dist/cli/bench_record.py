"""lpigd bench record."""

from pathlib import Path
from typing import Annotated

import typer

from lpigd_dist.cli.bench_output import DEFAULT_OUT, Out, Processes, make_folder, publish
from lpigd_dist.cli.options import Json
from lpigd_dist.errors import JobError


def record(
    jobs: Annotated[
        Path | None,
        typer.Argument(metavar="[JOBS_DIR]", help="A folder of job folders, beside the generated problems."),
    ] = None,
    problem: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Only these, or the sets tuning, held_out, one_run, jobs; repeat it or use commas."
        ),
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, max=3, help="Only the first of the record's three seeds.")] = 3,
    wide: Annotated[bool, typer.Option(help="Also fit seed 0 for 64 workers.")] = True,
    seconds: Annotated[float, typer.Option(min=0, help="CPU time after which a fit is given up.")] = 300,
    write: Annotated[bool, typer.Option("--write", help="Put these results into the record.")] = False,
    cache: Annotated[Path, typer.Option(metavar="DIR", help="Keeps the judge's optima between runs.")] = Path(
        "~/.cache/lpigd-dist/optima"
    ),
    processes: Processes = 1,
    out: Out = DEFAULT_OUT,
    as_json: Json = False,
) -> None:
    """Rerun the benchmark problems, and compare calls, rounds, errors and CPU time with the committed record."""
    from lpigd_dist.bench import record as bench
    from lpigd_dist.bench.processes import spread

    if write and (seeds < bench.SEEDS or not wide):
        raise JobError("--write needs whole entries. Leave out --seeds and --no-wide.")
    rerun, costs = bench.Rerun(jobs, seeds, wide, cache.expanduser(), seconds), []
    names = rerun.names(problem)
    if not names:
        raise JobError("The set 'jobs' needs JOBS_DIR, the folder that holds them.")
    make_folder(out)
    for cost in spread(rerun.measure, names, processes):
        typer.echo(cost, err=True)
        costs.append(cost)
    publish(out / "record.json", costs, None if as_json else bench.table(costs, bench.read_record()))
    if write:
        bench.write_record(costs)
        typer.echo(f"Wrote {bench.RECORD}", err=True)
