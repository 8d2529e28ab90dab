"""Any executable as a simulator: write its input in a fresh folder, run it without a shell, read its outputs."""

import contextlib
import errno
import functools
import os
import re
import shutil
import signal
import socket
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lpigd_dist import system
from lpigd_dist.calls import Array
from lpigd_dist.errors import JobError
from lpigd_dist.oracles.answers import answer_each, not_finite
from lpigd_dist.oracles.bundle import Bundle, normal_name
from lpigd_dist.oracles.observables import observing
from lpigd_dist.oracles.output_file import OutputFile
from lpigd_dist.oracles.printouts import Reader, read_outputs
from lpigd_dist.oracles.protocol import SECRETS, CallFailed, Evaluate, Signature
from lpigd_dist.oracles.scratch import call_folder, keep, sweep
from lpigd_dist.oracles.templates import TemplateBlock, with_summaries

STDOUT, STDERR = "lpigd.stdout", "lpigd.stderr"
# A failure shows this much of the end of the error output: about a screen.
TAIL_LINES, TAIL_BYTES = 20, 4000
# The oracle's log gets this much of the end of each call's error output, so that a loud solver cannot fill the disk.
LOGGED_BYTES = 2**20
# A cancelled command has this long after SIGTERM, to return a licence, and is then killed.
TERMINATE_SECONDS = 1.0


@dataclass(frozen=True)
class CommandOracle:
    signature: Signature
    program: Path | str  # a file of the bundle, or a name for the system to find
    arguments: tuple[TemplateBlock | Path, ...]
    env: Mapping[str, TemplateBlock]
    templates: Mapping[str, tuple[TemplateBlock, ...]]  # these three by the name in the call's folder
    copies: Mapping[str, Path]
    links: Mapping[str, Path]
    executables: frozenset[Path]
    readers: Mapping[str, Reader]
    fail_pattern: str | None
    retry_exit_codes: tuple[int, ...]
    scratch: str | None
    timeout: float | None
    folder: Path  # the job's
    bundle: Bundle
    formats: Mapping[str, str]
    digest: str

    def fingerprint(self) -> str:
        return self.digest

    def files(self) -> tuple[Path | None, tuple[Path, ...]]:
        return self.bundle.files()

    @contextlib.contextmanager
    def open(self, folder: Path | None = None) -> Iterator[Evaluate]:
        runner = _Runner(self, folder)
        sweep(runner.scratch)
        try:
            call = observing(runner.call, self.signature) if self.signature.labels else runner.call
            yield functools.partial(answer_each, call, self.signature)
        finally:
            sweep(runner.scratch)


class _Runner:
    """A command oracle in one worker."""

    def __init__(self, oracle: CommandOracle, shipped: Path | None) -> None:
        self.oracle = oracle
        self.shipped = shipped
        self.locate = functools.partial(oracle.bundle.locate, shipped=shipped)
        self.stamps: list[tuple[int, int]] = []
        self._verify()
        for path in map(self.locate, oracle.executables if shipped else ()):
            path.chmod(path.stat().st_mode | stat.S_IXUSR)  # an archive does not carry it
        self.environment = {key: value for key, value in os.environ.items() if key not in SECRETS}
        self.program = self._program()
        self.scratch = self._scratch()

    def _program(self) -> str:
        program = self.oracle.program
        if isinstance(program, Path):
            return str(self.locate(program))
        if normal_name(program) in self.oracle.templates or "PATH" in self.oracle.env:
            return program
        found = shutil.which(program)
        if found is None:
            hint = " Give each argument its own place in the list." if " " in program else ""
            raise JobError(f"[oracle] command: {program!r} is not a program on {socket.gethostname()}'s PATH.{hint}")
        return str(Path(found).absolute())

    def _scratch(self) -> Path:
        named = os.path.expandvars(self.oracle.scratch or tempfile.gettempdir())
        if self.oracle.scratch and re.search(r"\$|%\w+%", named):
            raise JobError(f"[oracle] scratch: a variable in {named!r} is not set on {socket.gethostname()}.")
        scratch = self.locate(self.oracle.folder) / Path(named).expanduser()
        try:
            scratch.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise JobError(f"[oracle] scratch: cannot make {scratch}: {error.strerror}.") from None
        return scratch

    def _verify(self) -> None:
        """Every call reads the files anew, so a solver rebuilt during a fit would mix two models' values."""
        stats = [self.locate(path).stat() for path in self.oracle.bundle.digests if self.locate(path).exists()]
        stamps = [(each.st_mtime_ns, each.st_size) for each in stats]
        if stamps != self.stamps or len(stamps) < len(self.oracle.bundle.digests):
            self.oracle.bundle.verify(self.shipped)
            self.stamps = stamps

    def call(self, x: Array, theta: Array, along: Array | None, labels: Sequence[str] = ()) -> object:
        """The outputs, or for a long table those of each of these labels."""
        signature = self.oracle.signature.of_one_label
        values = with_summaries(signature.by_name(x, theta, along), signature)
        try:
            self._verify()
            with call_folder(self.scratch, self.oracle.timeout) as folder:
                self._prepare(folder, values)
                return self._outputs(folder, self._run(folder, values), along, labels)
        except (OSError, JobError) as error:
            raise CallFailed("error", f"The command could not be run: {error}") from None

    def _prepare(self, folder: Path, values: Mapping[str, Any]) -> None:
        oracle = self.oracle
        for parent in {Path(name).parent for name in (*oracle.copies, *oracle.links, *oracle.templates)}:
            (folder / parent).mkdir(parents=True, exist_ok=True)
        for name, path in oracle.copies.items():
            shutil.copy(self.locate(path), folder / name)
        for name, path in oracle.links.items():
            system.link(folder / name, self.locate(path))
        for name, blocks in oracle.templates.items():
            text = "".join(line for block in blocks for line in block.render(values))
            (folder / name).write_bytes(text.encode(errors="surrogateescape"))
            if name == normal_name(self.program):
                (folder / name).chmod(stat.S_IRWXU)

    def _run(self, folder: Path, values: Mapping[str, Any]) -> int:
        arguments = [self.program]
        for argument in self.oracle.arguments:
            arguments += [str(self.locate(argument))] if isinstance(argument, Path) else argument.render(values)
        own = {key: " ".join(block.render(values)) for key, block in self.oracle.env.items()}
        env = {**self.environment, "PWD": str(folder), **own}
        # Files, not pipes: a helper that outlives the command would hold a pipe open.
        with (folder / STDOUT).open("wb") as out, (folder / STDERR).open("wb") as err:
            try:
                process = system.start_program(arguments, folder, env, stdin=subprocess.DEVNULL, stdout=out, stderr=err)
            except OSError as error:
                hint = self._line_ends(folder) or _interpreter(folder / self.program, error)
                raise CallFailed("error", f"The command could not be run: {error}.{hint}") from None
        try:
            return system.wait_for(process)
        except BaseException:
            _end_tree(process)
            raise

    def _line_ends(self, folder: Path) -> str:
        """Advice if a script has Windows line ends, whose carriage return a shell takes for part of a word."""
        oracle = self.oracle
        names: list[str | Path] = [*oracle.copies, *oracle.links, *oracle.templates]
        names += [self.locate(each) for each in oracle.arguments if isinstance(each, Path)]
        shell_scripts = [folder / name for name in names if Path(name).suffix in (".sh", ".bash")]
        for script in folder / self.program, *shell_scripts:
            line = _first_line(script)
            if line.endswith(b"\r\n") and (line.startswith(b"#!") or script in shell_scripts):
                return f" {script.name} has Windows line ends (CRLF). Save it with Unix ones (LF), as dos2unix does."
        return ""

    def _outputs(self, folder: Path, status: int, along: Array | None, labels: Sequence[str]) -> object:
        oracle, names, readers = self.oracle, self.oracle.signature.outputs, self.oracle.readers
        if labels:
            observable = oracle.signature.along[-1]
            readers = {
                f"{name} of {label!r}": readers[name].for_label(observable, label) for label in labels for name in names
            }
            names = tuple(readers)
        if status in oracle.retry_exit_codes:
            raise CallFailed("busy", f"The command exited with status {status}: wait and retry.{_ending(folder)}")
        file_of = functools.partial(_file, folder)
        try:
            self._judge(folder, status, readers)
            times = None if along is None else along[:, 0]
            outputs = read_outputs(names, readers, file_of, times)
            if not labels and (fault := not_finite(outputs, oracle.signature)):
                raise CallFailed("invalid", fault)
        except CallFailed as error:
            message = f"{error}{self._line_ends(folder)}{_ending(folder)}\nIts folder is kept: {keep(folder)}"
            raise CallFailed(error.kind, message) from None
        sys.stderr.write(file_of(STDERR).ending(LOGGED_BYTES))  # the solver's warnings belong in the oracle's log
        return dict(zip(labels, np.split(outputs, len(labels), axis=-1), strict=True)) if labels else outputs

    def _judge(self, folder: Path, status: int, readers: Mapping[str, Reader]) -> None:
        name = Path(self.program).name
        if status < 0:
            raise CallFailed("error", f"{name} was ended by signal {-status} ({signal.strsignal(-status)}).")
        if status:
            raise CallFailed("error", f"{name} exited with status {system.status_text(status)}.")
        if self.oracle.fail_pattern is None:
            return
        written = [each.file for each in readers.values() if each.file and (folder / each.file).is_file()]
        for file in dict.fromkeys([None, STDERR, *written]):
            if match := next(_file(folder, file).matches(self.oracle.fail_pattern), None):
                raise CallFailed("error", f"{name} wrote {match[0][:200]!r}, which `fail_pattern` marks as a failure.")


def _end_tree(process: subprocess.Popen[bytes]) -> None:
    """Stop a cancelled command and its children, so that none writes into the folder while it is removed."""
    import psutil

    with contextlib.suppress(psutil.Error):
        root = psutil.Process(process.pid)
        tree = [root, *root.children(recursive=True)]
        for end in psutil.Process.terminate, psutil.Process.kill:
            for each in tree:
                with contextlib.suppress(psutil.Error):
                    end(each)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(TERMINATE_SECONDS)


def _file(folder: Path, name: str | None) -> OutputFile:
    return OutputFile(folder / (name or STDOUT), name or "standard output")


def _first_line(script: Path) -> bytes:
    with contextlib.suppress(OSError), script.open("rb") as file:
        return file.readline(TAIL_BYTES)
    return b""


def _interpreter(program: Path, error: OSError) -> str:
    """The system blames a script for what is wrong with its first line."""
    if error.errno == errno.ENOEXEC:
        return " A script needs a #! line, with nothing before it."
    line = _first_line(program)
    if error.errno == errno.ENOENT and line.startswith(b"#!"):
        return f" The interpreter in its line {line.decode(errors='replace').strip()!r} is not on this machine."
    return ""


def _ending(folder: Path) -> str:
    """The end of the error output, or of standard output, where many solvers report their errors."""
    for name, title in (STDERR, "error output"), (STDOUT, "standard output"):
        with contextlib.suppress(CallFailed):
            if lines := _file(folder, name).ending(TAIL_BYTES).strip().splitlines()[-TAIL_LINES:]:
                shown = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", "\n".join(f"  {line}" for line in lines))
                return f"\nThe end of its {title}:\n{shown}"
    return ""
