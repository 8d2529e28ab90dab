"""`lpigd init`."""

from pathlib import Path
from typing import Annotated

import typer


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to write the job in.")],
    oracle: Annotated[
        str,
        typer.Option(metavar="KIND", help="simulate, gradient, trajectory, groups (Python), command, umbridge or fmu."),
    ] = "simulate",
) -> None:
    """Write a small job that runs, to edit."""
    from lpigd_dist.examples.starter import write_starter
    from lpigd_dist.system import quoted

    names = write_starter(folder, "simulate" if oracle == "python" else oracle)
    print(f"Wrote {', '.join(names)} in {folder}. The measurements are generated. Next:\n")
    if oracle == "umbridge":
        print(f"  python {quoted(str(folder / 'server.py'))}    # in another terminal")
    for command in ("check", "fit"):
        print(f"  lpigd {command} {quoted(str(folder / 'job.toml'))}")
