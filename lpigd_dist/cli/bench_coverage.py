"""lpigd bench coverage."""

from functools import partial
from typing import Annotated

import typer

from lpigd_dist.cli.bench_calls import Width
from lpigd_dist.cli.bench_output import DEFAULT_OUT, Out, Processes, make_folder, publish
from lpigd_dist.cli.options import Json


def coverage(
    scenario: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only these; repeat it or use commas.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=2, max=1_000_000, help="Data sets for each scenario.")] = 200,
    first_seed: Annotated[int, typer.Option(min=0, help="Of the first data set.")] = 0,
    width: Width = 2,
    processes: Processes = 1,
    out: Out = DEFAULT_OUT,
    as_json: Json = False,
) -> None:
    """Measure how often the 95% intervals hold the true parameters, over repeated data."""
    from lpigd_dist.bench import coverage as bench
    from lpigd_dist.bench.calls.suite import choose
    from lpigd_dist.bench.processes import spread

    names, results = choose(scenario, list(bench.SCENARIOS), "scenario"), []
    make_folder(out)
    for name in names:
        fits = spread(partial(bench.repeat, name, width), range(first_seed, first_seed + repeats), processes)
        results.append(bench.tally(name, list(fits)))
        typer.echo(f"{name}: {', '.join(f'{share:.0%}' for share in results[-1].shares)}", err=True)
    publish(out / "coverage.json", results, None if as_json else bench.table(results), width=width)
