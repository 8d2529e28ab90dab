"""job.json: what `predict` builds the fit's oracle from."""

import json
import tomllib
from pathlib import Path

from lpigd_dist.errors import JobError
from lpigd_dist.files import write_text
from lpigd_dist.job.job import Job, Source
from lpigd_dist.job.load import SAME_ORACLE, read_source
from lpigd_dist.report.result import read_stored

FILE = "job.json"
FORMAT = 2


def write_job(folder: Path, job: Job) -> None:
    """Folders get shared, and `env` holds passwords. A job that has it is not copied, but read again when needed."""
    if job.source is None:
        (folder / FILE).unlink(missing_ok=True)
        return
    text = job.source.text
    kept = {"data": _data_keys(text)} if "env" in tomllib.loads(text).get("oracle", {}) else {"text": text}
    stored = {"format": FORMAT, "path": str(job.source.path), "fingerprint": job.oracle.fingerprint()}
    write_text(folder / FILE, json.dumps(stored | kept))


def read_job(folder: Path) -> tuple[Source, str]:
    """The job file as it was fitted, and its oracle's fingerprint then."""
    stored = read_stored(folder / FILE, FORMAT)
    path = Path(stored["path"])
    if not (path.parent.is_dir() if "text" in stored else path.is_file()):
        raise JobError(f"The job of this fit was {path}, which has moved. Name it (--job FILE, or job=...).")
    if "text" in stored:
        return Source(path, stored["text"]), stored["fingerprint"]
    source = read_source(path)
    try:
        is_same = _data_keys(source.text) == stored["data"]
    except tomllib.TOMLDecodeError as error:
        raise JobError(f"{path} is not valid TOML: {error}. Correct that line.") from None
    if not is_same:
        raise JobError(
            f"[data] in {path} has changed since the fit. Fit again, or to use the parameters anyway "
            f"give --job {path} (job=...)."
        )
    return source, stored["fingerprint"]


def _data_keys(text: str) -> str:
    """Those that say how a row becomes a call. The oracle's own keys are in its fingerprint."""
    data = tomllib.loads(text).get("data", {})
    return json.dumps({key: data[key] for key in data if key not in SAME_ORACLE}, sort_keys=True, default=str)
