"""lpigd bench calls, nist and rows."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from lpigd_dist.cli.bench_output import DEFAULT_OUT, Out, make_folder, publish
from lpigd_dist.cli.options import Json
from lpigd_dist.errors import JobError

# Beyond these the solver's and the judge's rounding decide the outcome, or the start already meets the tolerance.
LEAST_TOLERANCE, MOST_TOLERANCE = 1e-9, 1e3

Jobs = Annotated[
    Path | None,
    typer.Argument(
        metavar="[JOBS_DIR]",
        help="A folder of job folders. Without one, built-in generated problems that the solver was not tuned on.",
    ),
]
Problems = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME",
        help="Only these; repeat it or use commas. Without a folder: any generated problem, "
        "or the sets 'tuning', 'held_out' and 'one_run'.",
    ),
]
Tolerance = Annotated[float, typer.Option(min=LEAST_TOLERANCE, max=MOST_TOLERANCE, help="In standard errors.")]
Width = Annotated[int, typer.Option(min=1, help="The workers that the solver plans for. No process is started.")]


def calls(
    jobs: Jobs = None,
    problem: Problems = None,
    method: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Only these of default, grid, scipy and dfols; of the shortcuts for SciPy, subsample, kmeans, "
            "coreset, chebyshev and polynomial; and of those for DFO-LS, such as dfols+polynomial.",
        ),
    ] = None,
    tolerance: Tolerance = 0.1,
    width: Width = 2,
    seed: Annotated[int, typer.Option(min=0, help="Above 0, other rows and another seed for the solver.")] = 0,
    seconds: Annotated[
        float, typer.Option(min=0, help="CPU time for the grid, and for each shortcut to find its best size.")
    ] = 30,
    out: Out = DEFAULT_OUT,
    as_json: Json = False,
) -> None:
    """Count our calls beside SciPy's and DFO-LS's, on all rows and under shortcuts, with each one's true error."""
    from lpigd_dist.bench.calls import compare, display, judge, suite

    methods, outcomes = suite.choose(method, compare.METHODS, "method"), []
    if any(name.startswith("dfols") for name in methods) and not find_spec("dfols"):
        if method:
            raise JobError("DFO-LS is not installed. Install lpigd-dist[dfols].")
        typer.echo("DFO-LS is left out. To include it, install lpigd-dist[dfols].", err=True)
        methods = [name for name in methods if not name.startswith("dfols")]
    make_folder(out)
    for draw in suite.problems(jobs, problem):
        case = draw(seed)
        contest = compare.Contest(case, judge.find_optimum(case, out / "optima"), tolerance, width, seconds)
        for outcome in contest.run(methods):
            typer.echo(outcome, err=True)
            outcomes.append(outcome)
    table = display.calls_table(outcomes)
    publish(out / "calls.json", outcomes, None if as_json else table, tolerance=tolerance, width=width, seed=seed)
    display.plot_calls(outcomes, tolerance, out / "calls.png")
    typer.echo(f"Wrote {out / 'calls.png'}", err=True)


def nist(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="NIST's nonlinear regression files, *.dat.")],
    problem: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only these; repeat it or use commas.")
    ] = None,
    tolerance: Tolerance = 1e-5,
    width: Width = 2,
    out: Out = DEFAULT_OUT,
    as_json: Json = False,
) -> None:
    """Fit NIST's certified problems from both starts, and count the digits that are right."""
    from lpigd_dist.bench.calls import display, suite
    from lpigd_dist.bench.calls.nist import attempts, read_certified

    files = {file.stem: file for file in sorted(folder.glob("*.dat"))}
    if not files:
        raise JobError(f"{folder} holds no .dat files. Name the folder with NIST's nonlinear regression data sets.")
    problems = [read_certified(files[name]) for name in suite.choose(problem, list(files), "problem")]
    make_folder(out)
    results = [attempt for certified in problems for attempt in attempts(certified, tolerance, width)]
    table = display.nist_table(results)
    publish(out / "nist.json", results, None if as_json else table, tolerance=tolerance, width=width)


def rows(
    sizes: Annotated[
        list[int] | None,
        typer.Option("--rows", min=100, help="Repeat it for several. [default: 10,000, 1,000,000 and 10,000,000]"),
    ] = None,
    parameters: Annotated[int, typer.Option(min=0, help="Of the gradient oracle; 0 leaves it out.")] = 10_000,
    parquet: Annotated[bool, typer.Option("--parquet", help="Fit from a Parquet folder, written into --out.")] = False,
    width: Width = 2,
    out: Out = DEFAULT_OUT,
    as_json: Json = False,
) -> None:
    """Measure the coordinator's time and memory with many rows, and with many parameters."""
    from lpigd_dist.bench.calls import display
    from lpigd_dist.bench.calls.rows import measure_parameters, measure_parquet, measure_rows

    make_folder(out)
    scales = []
    for n in sizes or (10_000, 1_000_000, 10_000_000):
        typer.echo(f"Fitting {n:,} rows", err=True)
        scales.append(measure_parquet(n, width, out) if parquet else measure_rows(n, width))
    if parameters:
        typer.echo(f"Fitting {parameters:,} parameters", err=True)
        scales.append(measure_parameters(parameters, width))
    publish(out / "rows.json", scales, None if as_json else display.rows_table(scales), width=width)
