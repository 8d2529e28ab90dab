"""Who may call, how much, and how much each has."""

import hashlib
import logging
import tomllib
from dataclasses import dataclass
from pathlib import Path

from lpigd_dist.errors import JobError
from lpigd_dist.service.channels import TOKEN_VARIABLE, checked_token

ENTRY_FORMS = 'NAME = "SECRET" or NAME = { token = "SECRET", quota = 1000 }'

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Account:
    """One client's usage since the server started. Only the dispatcher's thread counts."""

    name: str
    quota: int | None = None
    calls: int = 0  # started, whatever came of them
    failed: int = 0
    seconds: float = 0.0

    def allowance(self, wanted: int) -> int:
        return wanted if self.quota is None else max(0, min(wanted, self.quota - self.calls))

    def usage(self) -> str:
        quota = "" if self.quota is None else f" of {self.quota}"
        return f"{self.name!r} has used {self.calls}{quota} calls ({self.failed} failed) and {self.seconds:.1f} s"


@dataclass(frozen=True)
class Grant:
    name: str
    quota: int | None = None


class Accounts:
    """Tokens from a file that may change while the server runs; else one token; else none."""

    def __init__(self, file: Path | None, token: str | None) -> None:
        self.needs_token = file is not None or token is not None
        self.broken = False  # the file cannot be read, so nobody is let in: the edit may have been a revocation
        self._file = file
        self._accounts: dict[str, Account] = {}
        # By digest, so that the time that a look-up takes says nothing of a token.
        self._grants = {_digest(token): Grant(TOKEN_VARIABLE)} if token else {}
        if file is not None:
            self._adopted = self._last_read = _read(file)
            self._adopt(_parse(file, self._adopted))

    def named(self, name: str) -> Account:
        return self._accounts.setdefault(name, Account(name))

    def of_token(self, token: str) -> Account | None:
        grant = self._grants.get(_digest(token))
        return self.named(grant.name) if grant else None

    def all(self) -> list[Account]:
        return list(self._accounts.values())

    def refresh(self) -> bool:
        """Adopt a change once two reads agree, as an editor's save first empties the file. True if it did."""
        if self._file is None:
            return False
        previous, self._last_read = self._last_read, _read(self._file)
        if self._last_read != previous or self._last_read == self._adopted:
            return False
        self._adopted = self._last_read
        try:
            self._adopt(_parse(self._file, self._adopted))
        except JobError as error:
            self.broken = True
            logger.error("%s No batch is accepted until it is mended.", error)
        return True

    def _adopt(self, grants: dict[bytes, Grant]) -> None:
        self._grants, self.broken = grants, False
        for grant in grants.values():
            self.named(grant.name).quota = grant.quota
        logger.info("Tokens in force: %s", ", ".join(repr(grant.name) for grant in grants.values()) or "none")


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


def _read(file: Path) -> bytes | None:
    try:
        return file.read_bytes()
    except OSError:
        return None


def _parse(file: Path, content: bytes | None) -> dict[bytes, Grant]:
    """Errors give places and never text, since a misplaced token could be anywhere in it."""
    if content is None:
        raise JobError(f"The tokens file {file} is missing or cannot be read.")
    try:
        table = tomllib.loads(content.decode())
    except ValueError as error:
        _, found, place = str(error).rpartition(" (at ")
        raise JobError(
            f"The tokens file {file} is not valid TOML{found and found + place}. Each line is {ENTRY_FORMS}."
        ) from None
    grants: dict[bytes, Grant] = {}
    for number, (name, entry) in enumerate(table.items(), 1):
        where = f"Entry {number} of the tokens file {file}"
        fields = entry if isinstance(entry, dict) else {"token": entry}
        token, quota = fields.get("token"), fields.get("quota")
        valid_quota = quota is None or (type(quota) is int and quota >= 0)
        if not isinstance(token, str) or not valid_quota or set(fields) - {"token", "quota"}:
            raise JobError(f"{where} must be {ENTRY_FORMS}.")
        digest = _digest(checked_token(token, where))
        if digest in grants:
            raise JobError(f"{where} repeats an earlier token, so neither could be revoked. Give each its own.")
        grants[digest] = Grant(name, quota)
    return grants
