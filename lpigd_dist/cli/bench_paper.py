"""`lpigd bench paper`."""

from dataclasses import asdict
from functools import partial
from typing import Annotated

import typer

from lpigd_dist.cli.bench_output import DEFAULT_OUT, Out, make_folder, publish
from lpigd_dist.cli.options import Json


def paper(
    quick: Annotated[bool, typer.Option("--quick", help="Shorter sweeps, in about two minutes.")] = False,
    out: Out = DEFAULT_OUT,
    as_json: Json = False,
) -> None:
    """Check the paper's claims: calls to reach F - F* <= epsilon beside GD, SGD, mini-batch SGD and SVRG."""
    from lpigd_dist.bench.paper import checks, display, sweeps

    extent, say = sweeps.QUICK if quick else sweeps.FULL, partial(typer.echo, err=True)
    make_folder(out)
    results = sweeps.run_sweeps(sweeps.plans(extent), extent.limits, say)
    descents = [checks.lemma_4(points) for points in checks.DESCENT_POINTS]
    speeds = [checks.weight_speed(d) for d in checks.TIMED_GRIDS]
    publish(
        out / "paper.json",
        results,
        None if as_json else display.report(results, descents, speeds),
        limits=asdict(extent.limits),
        lemma_4=[asdict(descent) for descent in descents],
        weight_speed=[asdict(speed) for speed in speeds],
    )
    display.plot_sweeps(results, out / "paper.png")
    display.plot_lemma_4(descents, out / "paper-lemma-4.png")
    say(f"Wrote {out / 'paper.png'} and {out / 'paper-lemma-4.png'}")
