"""`lpigd check`."""

from lpigd_dist.cli.options import Ca, Cert, JobFile, Json, Key, On, Workers


def check(
    job: JobFile,
    on: On = None,
    workers: Workers = None,
    json: Json = False,
    ca: Ca = None,
    cert: Cert = None,
    key: Key = None,
) -> None:
    """Try a job in a few calls, and forecast its cost."""
    from lpigd_dist.api import load
    from lpigd_dist.check import check_job

    checkup = check_job(load(job, on=on or None, workers=workers, ca=ca, cert=cert, key=key))
    print(checkup.to_json() if json else checkup)
