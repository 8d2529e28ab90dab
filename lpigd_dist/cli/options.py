"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="A job file, or a folder with a job.toml.")]
On = Annotated[
    list[str] | None,
    typer.Option(
        metavar="WHERE",
        help="local (the default), inline, ray, ray://HOST:PORT, or grpc[s]://HOST:PORT once for each server.",
    ),
]
Workers = Annotated[int | None, typer.Option(metavar="N", help="Calls at once. By default, one for each CPU.")]
Ca = Annotated[Path | None, typer.Option(metavar="FILE", help="Certificate authority that signed the gRPC servers'.")]
Cert = Annotated[Path | None, typer.Option(metavar="FILE", help="Client certificate for gRPC servers.")]
Key = Annotated[Path | None, typer.Option(metavar="FILE", help="The client certificate's private key.")]
Fresh = Annotated[bool, typer.Option("--fresh", help="Set the journal aside rather than resume from it.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")]
