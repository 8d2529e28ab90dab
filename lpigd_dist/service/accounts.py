"""Who may call, how much, and how much each has."""

import hashlib
import logging
import os
import stat
import tomllib
from dataclasses import dataclass
from pathlib import Path

from lpigd_dist.errors import JobError
from lpigd_dist.service.channels import TOKEN_VARIABLE, checked_token
from lpigd_dist.service.ledger import Ledger, default_path
from lpigd_dist.service.watch import Watch

ENTRY_FORMS = 'NAME = "SECRET" or NAME = { token = "SECRET", quota = 1000 }'
WRITABLE_BY_OTHERS = stat.S_IWGRP | stat.S_IWOTH

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Account:
    """One client's usage since the server started. Only the dispatcher's thread counts."""

    name: str
    ledger: Ledger | None = None
    quota: int | None = None
    spent: int = 0  # of the quota: the ledger's total, which includes earlier runs of the server
    unrecorded: bool = False  # the ledger failed, and the client has yet to be told
    calls: int = 0  # started, whatever came of them
    answered: int = 0
    failed: int = 0
    cancelled: int = 0
    seconds: float = 0.0

    def allowance(self, wanted: int) -> int:
        return wanted if self.quota is None else max(0, min(wanted, self.quota - self.spent))

    def charge(self, calls: int) -> int:
        """Count calls before they start, and return how many may. A negative number refunds calls that did not run."""
        if calls and self.ledger and (quota := self.quota) is not None:
            try:
                calls, self.spent = self.ledger.charge(self.name, calls, quota)
            except JobError as error:
                logger.error("%s", error)
                calls, self.unrecorded = min(calls, 0), True
        self.calls += calls
        return calls

    def usage(self) -> str:
        calls = self.calls if self.quota is None else f"{self.spent} of {self.quota}"
        since = "" if self.quota is None or self.spent == self.calls else f"{self.calls} since the server started, "
        return f"{self.name!r} has used {calls} calls ({since}{self.failed} failed) and {self.seconds:.1f} s"


@dataclass(frozen=True)
class Grant:
    name: str
    quota: int | None = None


class Accounts:
    """Tokens from a file that may change while the server runs; else one token; else none."""

    def __init__(self, file: Path | None, token: str | None, usage: Path | None = None) -> None:
        if usage and not file:
            raise JobError("--usage records the calls charged to quotas, which only --tokens can set.")
        self.needs_token = file is not None or token is not None
        self.broken = False  # the file cannot be read, so nobody is let in: the edit may have been a revocation
        self._accounts: dict[str, Account] = {}
        # By digest, so that the time that a look-up takes says nothing of a token.
        self._grants = {_digest(token): Grant(TOKEN_VARIABLE)} if token else {}
        self._file = file
        self._ledger = Ledger((usage or default_path(file)).absolute()) if file else None
        self._watch = Watch(lambda: _read(file) if file else b"")
        if file is not None:
            self._adopt(_parse(file, self._watch.content))

    def named(self, name: str) -> Account:
        return self._accounts.setdefault(name, Account(name, self._ledger))

    def of_token(self, token: str) -> Account | None:
        grant = self._grants.get(_digest(token))
        return self.named(grant.name) if grant else None

    def all(self) -> list[Account]:
        return list(self._accounts.values())

    def refresh(self) -> bool:
        """Adopt any change to the file. True if there was one."""
        if self._file is None or not self._watch.has_changed():
            return False
        try:
            self._adopt(_parse(self._file, self._watch.content))
        except JobError as error:
            self.broken = True
            logger.error("%s No batch is accepted until it is mended.", error)
        return True

    def _adopt(self, grants: dict[bytes, Grant]) -> None:
        for grant in grants.values():
            account = self.named(grant.name)
            if self._ledger and grant.quota is not None:
                _, account.spent = self._ledger.charge(grant.name, 0, grant.quota)
            account.quota = grant.quota
        self._grants, self.broken = grants, False
        logger.info("Tokens in force: %s", ", ".join(repr(grant.name) for grant in grants.values()) or "none")
        if self._ledger and any(grant.quota is not None for grant in grants.values()):
            logger.info("Quotas are counted in %s", self._ledger.path)


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


def _read(file: Path) -> bytes | str:
    """The file's content, or why it cannot be used."""
    try:
        return _exposure(file) or file.read_bytes()
    except OSError:
        return "is missing or cannot be read"


def _exposure(file: Path) -> str | None:
    """Whoever can write the file, or put another in its place, can grant themselves any number of calls."""
    if os.name != "posix":  # the mode says nothing of other users there
        return None
    status = file.stat()
    if status.st_mode & WRITABLE_BY_OTHERS:
        return f"can be written by other users. Run: chmod go-w {file}"
    for folder in (file.absolute().parent, file.resolve().parent):
        mode = folder.stat().st_mode
        # In a sticky folder, such as /tmp, only a file's owner can replace it.
        protected = mode & stat.S_ISVTX and status.st_uid in (0, os.geteuid())
        if mode & WRITABLE_BY_OTHERS and not protected:
            return f"can be replaced by other users, who can write to its folder. Move it, or run: chmod go-w {folder}"
    return None


def _parse(file: Path, content: bytes | str) -> dict[bytes, Grant]:
    """Errors give places and never text, since a misplaced token could be anywhere in it."""
    if isinstance(content, str):
        raise JobError(f"The tokens file {file} {content}.")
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
