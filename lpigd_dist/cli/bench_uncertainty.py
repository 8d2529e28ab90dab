"""lpigd bench uncertainty."""

import importlib.util
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from lpigd_dist.cli.bench_output import DEFAULT_OUT, Out, Processes, make_folder, publish
from lpigd_dist.cli.options import Json
from lpigd_dist.errors import JobError

Names = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only these; repeat it or use commas.")]


def uncertainty(
    jobs: Annotated[
        Path | None, typer.Argument(metavar="DIR", help="A folder of jobs. By default, generated problems.")
    ] = None,
    problem: Names = None,
    bands: Annotated[
        bool, typer.Option("--bands", help="Measure the bands' cover over repeated data instead.")
    ] = False,
    repeats: Annotated[int, typer.Option(min=2, max=1_000_000, help="Data sets for each scenario of --bands.")] = 200,
    peer_seconds: Annotated[
        float,
        typer.Option(min=0, help="Where all rows would take the peers longer, they run on a corrected surrogate."),
    ] = 60,
    steps: Annotated[
        int, typer.Option(min=100, help="Of emcee, whose calls are scaled to 2,000 effective draws.")
    ] = 5000,
    seed: Annotated[int, typer.Option(min=0, help="Of the generated data and of every method.")] = 0,
    processes: Processes = 1,
    out: Out = DEFAULT_OUT,
    as_json: Json = False,
) -> None:
    """Measure profiles beside MINOS, posteriors beside emcee, and the bands' cover."""
    from lpigd_dist.bench.calls.suite import choose
    from lpigd_dist.bench.processes import spread
    from lpigd_dist.bench.uncertainty import bands as cover
    from lpigd_dist.bench.uncertainty import contest, problems

    make_folder(out)
    if bands:
        seeds = range(seed * repeats, (seed + 1) * repeats)
        names = choose(problem, cover.NAMES, "scenario")
        covers = [cover.tally(name, list(spread(partial(cover.repeat, name), seeds, processes))) for name in names]
        publish(out / "bands.json", covers, None if as_json else cover.table(covers), seed=seed)
        return
    if not importlib.util.find_spec("iminuit"):
        raise JobError('MINOS is iminuit\'s, which is not installed. Run: pip install "lpigd-dist[iminuit]"')
    results = []
    for case in problems.cases(jobs, problem, seed):
        results.append(found := contest.contest(case, peer_seconds, steps, seed))
        typer.echo("\n".join(contest.table([found]).splitlines()[1::3]), err=True)
    if not results:
        raise JobError(f"{jobs} has no job of a simulator, and a gradient oracle has no likelihood.")
    publish(out / "uncertainty.json", results, None if as_json else contest.table(results), seed=seed)
