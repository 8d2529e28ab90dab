"""Writing to the output folder so that a kill or a full disk loses nothing."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from lpigd_dist.errors import WorkerError

LOG_FILE = "oracle.log"


def cannot_write(path: Path, reason: object) -> WorkerError:
    return WorkerError(
        f"Cannot write {path}: {reason}. If the disk or a quota is full, free some space. "
        "Then run the same command again: a fit resumes from its journal."
    )


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file that readers see whole or not at all."""
    # Named for the process, since `lpigd report` may write beside a running fit.
    partial = path.with_name(f".{path.name}.{os.getpid()}.lpigd-partial")
    try:
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise cannot_write(path, error.strerror or error) from None


def remove_partial_files(folder: Path) -> None:
    for path in folder.glob(".*.lpigd-partial"):
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))  # a folder's name need not be UTF-8


def set_aside(path: Path) -> Path:
    """Rename `name.ext` to the first free `name.N.ext`."""
    names = (path.with_suffix(f".{n}{path.suffix}") for n in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))
