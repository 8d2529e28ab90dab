"""lpigd bench honesty."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from lpigd_dist.cli.bench_calls import LEAST_TOLERANCE, MOST_TOLERANCE, Problems, Width
from lpigd_dist.cli.bench_output import DEFAULT_OUT, Out, Processes, make_folder, publish
from lpigd_dist.cli.options import Json
from lpigd_dist.errors import JobError


def honesty(
    jobs: Annotated[
        Path | None, typer.Argument(metavar="[JOBS_DIR]", help="Resample the jobs in this folder, and draw nothing.")
    ] = None,
    draws: Annotated[int, typer.Option(min=1, max=1_000_000, help="How many problems to draw at random.")] = 100,
    first: Annotated[int, typer.Option(min=0, help="The first draw's number, which decides all about it.")] = 0,
    draw: Annotated[
        list[int] | None, typer.Option(metavar="NUMBER", min=0, help="Only this draw; repeat it for several.")
    ] = None,
    groups: Annotated[bool, typer.Option("--groups", help="Draw problems with parameters for each group.")] = False,
    seconds: Annotated[float, typer.Option(min=0, help="CPU time after which a draw's fit is given up.")] = 10,
    processes: Processes = 1,
    problem: Problems = None,
    seeds: Annotated[int, typer.Option(min=1, help="Resamples of each job or --problem.")] = 20,
    first_seed: Annotated[int, typer.Option(min=0, help="Seed 0 has a job's own rows; the others resample them.")] = 0,
    tolerance: Annotated[
        list[float] | None,
        typer.Option(
            min=LEAST_TOLERANCE,
            max=MOST_TOLERANCE,
            help="Repeat it for several. [default: 0.1 for draws; 1, 0.1 and 0.01 for resamples]",
        ),
    ] = None,
    width: Width = 2,
    out: Out = DEFAULT_OUT,
    as_json: Json = False,
) -> None:
    """Measure how often a converged fit is truly within its tolerance.

    It draws problems at random. With JOBS_DIR or --problem it resamples those instead.
    """
    tolerances = list(dict.fromkeys(tolerance or ()))
    if jobs or problem:
        if draw or groups:
            raise JobError("--draw and --groups pick random problems. Leave out JOBS_DIR and --problem.")
        _resample(
            jobs, problem, tolerances or [1.0, 0.1, 0.01], range(first_seed, first_seed + seeds), width, out, as_json
        )
        return
    from lpigd_dist.bench.honesty.contest import run_draw, summary
    from lpigd_dist.bench.processes import spread

    make_folder(out)
    results = []
    for each in tolerances or [0.1]:
        run = partial(run_draw, tolerance=each, width=width, seconds=seconds, groups=groups)
        for result in spread(run, draw or range(first, first + draws), processes):
            typer.echo(result, err=True)
            results.append(result)
    publish(out / "honesty.json", results, None if as_json else summary(results), width=width)


def _resample(
    jobs: Path | None,
    names: list[str] | None,
    tolerances: list[float],
    seeds: range,
    width: int,
    out: Path,
    as_json: bool,
) -> None:
    from lpigd_dist.bench.calls import display, judge, suite
    from lpigd_dist.bench.calls.honesty import Trial, run_trials, summarise

    summaries = []
    make_folder(out)
    for draw in suite.problems(jobs, names):
        trials: list[Trial] = []
        for seed in seeds:
            case = draw(seed)
            latest = list(run_trials(case, judge.find_optimum(case, out / "optima"), tolerances, width))
            typer.echo(f"{case.name}, seed {seed}: {'; '.join(map(str, latest))}", err=True)
            trials += latest
        summaries += [summarise(case.name, each, trials) for each in tolerances]
    publish(out / "honesty.json", summaries, None if as_json else display.honesty_table(summaries), width=width)
