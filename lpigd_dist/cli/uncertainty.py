"""`lpigd profile`, `lpigd sample` and `lpigd compare`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from lpigd_dist.cli.options import Ca, Cert, Json, Key, On, Workers
from lpigd_dist.cli.results import Folder
from lpigd_dist.cli.status import OF_RESULT

MaxCalls = Annotated[int | None, typer.Option(metavar="N", help="Stop at N calls, counted across resumes.")]
Seed = Annotated[int | None, typer.Option(metavar="N", help="Seed of the random choices.")]
Plain = Annotated[bool, typer.Option("--plain", help="Do not widen the likelihood to match the robust errors.")]


def profile(
    folder: Folder,
    parameter: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this one; repeat it for more.")
    ] = None,
    level: Annotated[float, typer.Option(metavar="L", help="The intervals' confidence.")] = 0.95,
    plain: Plain = False,
    on: On = None,
    workers: Workers = None,
    max_calls: MaxCalls = None,
    seed: Seed = None,
    json: Json = False,
    ca: Ca = None,
    cert: Cert = None,
    key: Key = None,
) -> None:
    """Find each parameter's profile likelihood and interval."""
    from lpigd_dist.uncertainty import profiles

    keys: dict[str, Any] = {"on": on or None, "workers": workers, "ca": ca, "cert": cert, "key": key, "seed": seed}
    _end(profiles.profile(folder, parameter, level, robust=not plain, progress=True, max_calls=max_calls, **keys), json)


def sample(
    folder: Folder,
    draws: Annotated[int, typer.Option(metavar="N", help="How many to write.")] = 4000,
    plain: Plain = False,
    on: On = None,
    workers: Workers = None,
    max_calls: MaxCalls = None,
    seed: Seed = None,
    json: Json = False,
    ca: Ca = None,
    cert: Cert = None,
    key: Key = None,
) -> None:
    """Draw from the posterior, into DIR/posterior.parquet."""
    from lpigd_dist.uncertainty import posteriors

    keys: dict[str, Any] = {"on": on or None, "workers": workers, "ca": ca, "cert": cert, "key": key, "seed": seed}
    _end(posteriors.sample(folder, draws, robust=not plain, progress=True, max_calls=max_calls, **keys), json)


def compare(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR DIR...", help="Output folders of fits to the same data.")
    ],
    on: On = None,
    workers: Workers = None,
    max_calls: MaxCalls = None,
    json: Json = False,
    ca: Ca = None,
    cert: Cert = None,
    key: Key = None,
) -> None:
    """Rank fits to the same measurements by AIC."""
    from lpigd_dist.uncertainty import comparison

    keys: dict[str, Any] = {"on": on or None, "workers": workers, "ca": ca, "cert": cert, "key": key}
    _end(comparison.compare(folders, progress=True, max_calls=max_calls, **keys), json)


def _end(outcome: Any, json: bool) -> None:
    print(outcome.to_json() if json else outcome, flush=True)
    raise typer.Exit(OF_RESULT[outcome.status])
