"""The files that an oracle is made of: found once, hashed, and found again wherever they are shipped."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from lpigd_dist import system
from lpigd_dist.errors import JobError
from lpigd_dist.oracles.protocol import Signature


@dataclass(frozen=True)
class Bundle:
    """Paths are absolute, as on the machine that read the job."""

    root: Path  # the deepest folder that holds the job's folder and every file on its drive
    digests: Mapping[Path, str]

    @classmethod
    def of(cls, folder: Path, files: Iterable[Path]) -> "Bundle":
        digests = {path: file_digest(path) for path in sorted(set(files))}
        folders = [path.parent for path in digests if path.is_relative_to(folder.anchor)]
        return cls(Path(os.path.commonpath([folder, *folders])), digests)

    def files(self) -> tuple[Path | None, tuple[Path, ...]]:
        return (self.root, tuple(self.digests)) if self.digests else (None, ())

    def locate(self, path: Path, shipped: Path | None) -> Path:
        """Where `path` is on this worker."""
        return shipped / path.relative_to(self.root) if shipped and path.is_relative_to(self.root) else path

    def verify(self, shipped: Path | None) -> None:
        """Keep a worker that starts late from filing an edited model's values under the old fingerprint."""
        for path, expected in self.digests.items():
            if file_digest(self.locate(path, shipped)) != expected:
                raise JobError(f"{path} changed while it was in use. Undo the change to resume, or run again with it.")

    def contents(self, folder: Path) -> list[tuple[str, str]]:
        """Names and digests that stay the same when the job's folder moves."""
        return sorted(
            (path.relative_to(folder).as_posix() if path.is_relative_to(folder) else path.name, digest)
            for path, digest in self.digests.items()
        )


def absolute(folder: Path, name: str | Path) -> Path:
    """Symbolic links stay as they are, so that a linked file is shipped under the name that the job uses."""
    return Path(os.path.normpath(folder.absolute() / name))


def normal_name(name: str) -> str:
    """A path as a job file has it, written alike on every system: ./mesh/../case.in as case.in."""
    return Path(os.path.normpath(name)).as_posix()


def listed_files(folder: Path, patterns: Iterable[str]) -> list[Path]:
    """The files that the job's `files` names: files, whole folders and glob patterns."""
    found: list[Path] = []
    for pattern in patterns:
        path = absolute(folder, pattern)
        matches = [path] if path.exists() or Path(pattern).is_absolute() else sorted(folder.glob(pattern))
        if not any(match.exists() for match in matches):
            raise JobError(f"[oracle]: nothing matches {pattern!r} in {folder}. Paths are relative to the job file.")
        for match in matches:
            found += _below(match) if match.is_dir() else [match]
    return [absolute(folder, path) for path in found if not _is_by_product(path, folder)]


def _is_by_product(path: Path, folder: Path) -> bool:
    """What a fit itself leaves beside the job, which `files = ["*"]` must not make a part of the model."""
    parts = Path(system.relative_name(path, folder)).parts[:-1]
    return any(part.startswith(("__pycache__", "lpigd-out", "lpigd-call-", "lpigd-failed-")) for part in parts)


def _below(folder: Path) -> list[Path]:
    return [Path(parent, name) for parent, _, names in os.walk(folder, followlinks=True) for name in names]


def file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise JobError(f"Cannot read {path}, which the oracle needs: {error.strerror}.") from None


def fingerprint_of(signature: Signature, version: str | None, *parts: object) -> str:
    """One digest of an oracle's parts, which must be JSON values."""
    names = [signature.kind, signature.inputs, signature.outputs, signature.parameters, signature.along]
    text = json.dumps([names, dict(signature.categories), version, parts], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()
