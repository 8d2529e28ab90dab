"""lpigd bench dispatch and scaling."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from lpigd_dist.cli.bench_output import DEFAULT_OUT, Out, make_folder, publish
from lpigd_dist.cli.options import Ca, Cert, Json, Key
from lpigd_dist.errors import JobError

# Beyond these a slip of the keyboard would fill the memory or sleep for days.
MOST_CALLS, MOST_WORKERS, MOST_SECONDS, MOST_SLOWDOWN = 1_000_000, 10_000, 3600, 1000

CallCount = Annotated[int, typer.Option("--calls", min=1, max=MOST_CALLS, help="In a round.")]


def dispatch(
    on: Annotated[
        list[str] | None, typer.Option(metavar="WHERE", help="Only these of local, ray and grpc, all on this machine.")
    ] = None,
    workers: Annotated[int, typer.Option(min=1, max=MOST_WORKERS, help="For each backend and each peer.")] = 2,
    calls: CallCount = 256,
    turns: Annotated[int, typer.Option(min=1, help="Each path times four rounds in a turn.")] = 5,
    out: Out = DEFAULT_OUT,
    as_json: Json = False,
) -> None:
    """Time a round of empty calls, journal included, beside one Ray task or one UM-Bridge request a call."""
    from lpigd_dist.bench.workers import dispatch as bench

    places = list(dict.fromkeys(on or bench.PLACES))
    for place in places:
        if place not in bench.PLACES:
            raise JobError(f"dispatch is not measured on {place!r}. Use one of: {', '.join(bench.PLACES)}.")
    make_folder(out)
    results = bench.measure(places, calls, workers, turns, out)
    publish(out / "dispatch.json", results, None if as_json else bench.table(results), calls=calls, workers=workers)


def scaling(
    on: Annotated[
        list[str] | None,
        typer.Option(
            metavar="WHERE",
            help="local (the default), ray, ray://HOST:PORT, grpc for a server started here, or grpc[s]://HOST:PORT "
            "once for each server that hosts lpigd_dist/bench/workers/sleeper.toml.",
        ),
    ] = None,
    workers: Annotated[
        list[int] | None,
        typer.Option(metavar="N", min=1, max=MOST_WORKERS, help="Repeat it for several. [default: 4, 8, 16, 32]"),
    ] = None,
    calls: CallCount = 256,
    seconds: Annotated[float, typer.Option(min=0.001, max=MOST_SECONDS, help="That each call sleeps.")] = 0.2,
    slowdown: Annotated[float, typer.Option(min=1, max=MOST_SLOWDOWN, help="Of one worker; 1 leaves it out.")] = 20,
    rounds: Annotated[int, typer.Option(min=1, help="Timed for each line, or as many as take 10 s.")] = 5,
    fit: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Time whole fits of this generated problem, with lognormal call times."),
    ] = None,
    spread: Annotated[float, typer.Option(min=0, max=3, help="With --fit: the sd of a call time's logarithm.")] = 0.7,
    ca: Ca = None,
    cert: Cert = None,
    key: Key = None,
    out: Out = DEFAULT_OUT,
    as_json: Json = False,
) -> None:
    """Measure strong and weak scaling with calls that sleep, what one slow worker costs, or whole fits."""
    from lpigd_dist.bench.workers import scaling as bench
    from lpigd_dist.workers.protocol import RunSettings

    settings = RunSettings(on=tuple(on or ["local"]), ca=ca, cert=cert, key=key)
    plan = bench.Workload(tuple(sorted(set(workers or (4, 8, 16, 32)))), calls, seconds, slowdown, rounds)
    if "inline" in settings.on and plan.workers != (1,):
        raise JobError("inline has one worker. Give --workers 1, or another --on.")
    make_folder(out)
    if fit:
        _time_fits(fit, settings.on, plan.workers, seconds, spread, out, as_json)
        return
    points = []
    for point in bench.measure(settings, plan, out):
        typer.echo(f"{point.kind}, {point.workers} workers: {point.efficiency:.1%}", err=True)
        points.append(point)
    points.sort(key=lambda point: (point.kind == "straggler", point.kind, point.workers))
    publish(out / "scaling.json", points, None if as_json else bench.table(points), on=settings.on, **asdict(plan))
    bench.plot(points, plan, " ".join(settings.on), out / "scaling.png")
    typer.echo(f"Wrote {out / 'scaling.png'}", err=True)


def _time_fits(
    names: list[str],
    on: tuple[str, ...],
    counts: tuple[int, ...],
    seconds: float,
    spread: float,
    out: Path,
    as_json: bool,
) -> None:
    from lpigd_dist.bench.calls.suite import problems
    from lpigd_dist.bench.workers.fits import table, time_fit

    if on[0].startswith("grpc"):
        raise JobError("A server hosts its own simulator, so --fit cannot run there. Use local or Ray.")
    cases, fits = [draw(0) for draw in problems(None, names)], []
    for case in cases:
        if not case.is_simulator or case.problem.along is not None:
            raise JobError(f"--fit takes a simulator of single rows, and {case.name} is none.")
    for case in cases:
        for workers in counts:
            fits.append(time_fit(case, seconds, spread, workers, on=on[0]))
            typer.echo(f"{case.name}, {workers} workers: {fits[-1].seconds:.3g} s", err=True)
    publish(out / "fits.json", fits, None if as_json else table(fits), on=on, seconds=seconds, spread=spread)
