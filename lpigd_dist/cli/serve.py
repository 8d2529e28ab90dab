"""lpigd serve."""

from pathlib import Path
from typing import Annotated

import typer

from lpigd_dist.cli.options import JobFile, Workers


def serve(
    job: JobFile,
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Beyond loopback, it needs TLS and a token or client certificates.")
    ] = "127.0.0.1:50051",
    workers: Workers = None,
    tls_cert: Annotated[Path | None, typer.Option(metavar="FILE", help="The server's certificate, in PEM.")] = None,
    tls_key: Annotated[Path | None, typer.Option(metavar="FILE", help="Its private key.")] = None,
    client_ca: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Require client certificates signed by this authority.")
    ] = None,
    tokens: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Named tokens and quotas, in place of LPIGD_TOKEN. Edits hold at once."),
    ] = None,
    insecure: Annotated[bool, typer.Option("--insecure", help="Listen beyond loopback without protection.")] = False,
    health_listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="A second port, without TLS, for health checks alone.")
    ] = None,
    oracle_log: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="For the oracle's prints. By default they join the server's log."),
    ] = None,
    usage: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Where calls are charged to quotas. By default in the user's state folder."),
    ] = None,
    metrics_listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="A port for Prometheus, without TLS or a token.")
    ] = None,
    heartbeat: Annotated[
        float, typer.Option(metavar="SECONDS", help="The longest silence on a stream. Keep it below a proxy's timeout.")
    ] = 10.0,
    keep_failed: Annotated[
        int, typer.Option(metavar="N", min=1, help="Of a command's failed calls, the last N keep their folders.")
    ] = 10,
) -> None:
    """Host a job's oracle for fits that run elsewhere. It needs no data file, and prints its URL when ready."""
    import logging

    from lpigd_dist.job.load import load_hosted
    from lpigd_dist.service import server
    from lpigd_dist.service.listening import ServeSettings

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s", force=True)
    settings = ServeSettings(
        listen,
        tls_cert,
        tls_key,
        client_ca,
        tokens,
        insecure,
        health_listen,
        oracle_log,
        usage,
        metrics_listen,
        heartbeat,
        keep_failed,
    )
    server.serve(load_hosted(job, workers=workers), settings, typer.echo)
