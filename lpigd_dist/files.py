"""Writing to the output folder so that a kill or a full disk loses nothing."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from lpigd_dist import system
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
            system.replace(partial, path)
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


def numbered(path: Path, number: int) -> Path:
    return path.with_suffix(f".{number}{path.suffix}")


def free_number(*paths: Path) -> int:
    """The first N for which none of these has a `name.N.ext`."""
    return next(n for n in itertools.count(1) if not any(numbered(path, n).exists() for path in paths))


def set_aside(path: Path) -> Path:
    """Rename `name.ext` to the first free `name.N.ext`."""
    return path.rename(numbered(path, free_number(path)))
