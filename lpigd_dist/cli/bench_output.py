"""Where a benchmark's results go."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from lpigd_dist.errors import JobError

DEFAULT_OUT = Path("lpigd-out/bench")
Out = Annotated[Path, typer.Option(metavar="DIR", help="Where the JSON and any plot go.")]
Processes = Annotated[int, typer.Option(min=1, max=256, help="That share the problems. Only times depend on it.")]


def make_folder(out: Path) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise JobError(f"Cannot make the folder {out}: {error.strerror}. Give another with --out.") from error


def publish(file: Path, results: Sequence[Any], table: str | None, **settings: object) -> None:
    """Write the JSON, and print the table if there is one, else the JSON."""
    text = json.dumps({"format": 1, **settings, "results": [asdict(result) for result in results]})
    # A value that does not exist is null, as in a fit's result.
    text = json.dumps(json.loads(text, parse_constant=lambda _: None), indent=1)
    file.write_text(text + "\n")
    typer.echo(table or text)
    typer.echo(f"Wrote {file}", err=True)
