"""Linux and macOS."""

import contextlib
import ctypes
import fcntl
import os
import resource
import shlex
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

assert sys.platform != "win32"

# How a service manager or a scheduler asks a program to end.
TERMINATE = signal.SIGTERM
# A file's time comes from a clock that may lag by one tick of the kernel.
TICK_NANOSECONDS = 10_000_000
# How the paths of the system's own files begin.
SYSTEM_PATHS: tuple[str, ...] = ("/proc/", "/sys/", "/dev/", "/etc/", "/run/", "/usr/lib", "/usr/share/", "/var/cache/")
if sys.platform == "darwin":
    SYSTEM_PATHS += ("/System/", "/private/etc/", os.path.expanduser("~/Library/Caches/"))  # noqa: PTH111
# The usual name of Python on the PATH.
PYTHON = "python3"
# Advice on a file that is no program.
MAKE_EXECUTABLE = "Run chmod +x on it"


# Workers


def socket_pair(send_seconds: int = 0) -> tuple[socket.socket, socket.socket]:
    """Two connected, blocking sockets. A send on the first fails if it makes no progress for so long."""
    ours, theirs = socket.socketpair()
    ours.setblocking(True)  # whatever the default timeout of sockets is
    theirs.setblocking(True)
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", send_seconds, 0))
    return ours, theirs


def start_keeper(
    arguments: Sequence[str], ends: Sequence[socket.socket], log: Path | None, env: Mapping[str, str], shielded: bool
) -> subprocess.Popen[bytes]:
    """Run Python with these arguments, under a keeper. `ends` are their ends of the lifeline and of the channel."""
    numbers = [end.fileno() for end in ends]
    keeper = [sys.executable, "-P", str(Path(__file__).with_name("posix_keeper.py")), *map(str, (*numbers, +shielded))]
    with log.open("ab") if log else contextlib.nullcontext(2) as prints:
        return subprocess.Popen(
            [*keeper, sys.executable, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=prints,
            stderr=prints,
            pass_fds=numbers,
            env=env,
            # A terminal's Ctrl-C is for the owner. A whole new session would escape `nice` on Linux.
            process_group=0,
        )


def kill_keeper(keeper: subprocess.Popen[bytes]) -> None:
    """Kill it and its worker, in case it was itself killed or frozen."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(keeper.pid, signal.SIGKILL)


def take_channel(descriptor: int) -> int:
    """In a worker: its end of the channel, which had this number in the owner. Its children will not inherit it."""
    os.set_inheritable(descriptor, False)
    return descriptor


def listen_for_stop(handler: Callable[[int, FrameType | None], None]) -> Callable[[], None]:
    """Run the handler in the main thread when the keeper asks this worker to stop.

    Returns a function for another thread, which waits for that request and tells the keeper that it was heard.
    """
    signals, alarm = os.pipe()
    os.set_blocking(alarm, False)
    signal.set_wakeup_fd(alarm)
    signal.signal(signal.SIGTERM, handler)
    os.register_at_fork(after_in_child=stop_listening)  # the model's own children end in the usual way
    keeper = os.getppid()

    def answer() -> None:
        while signal.SIGTERM not in os.read(signals, 64):
            pass
        if os.getppid() == keeper:
            os.kill(keeper, signal.SIGUSR1)

    return answer


def stop_listening() -> None:
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def flush_compiled_prints() -> None:
    ctypes.CDLL(None).fflush(None)


def peak_memory() -> int:
    """The most bytes that this process has had in memory."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


# Programs


def is_executable(path: Path) -> bool:
    return os.access(path, os.X_OK)


def program_file(path: Path) -> Path:
    """The file that runs when a command names this path."""
    return path


def start_program(command: Sequence[str], folder: Path, env: Mapping[str, str], **streams: Any) -> subprocess.Popen:
    """Run it in the folder, without a shell. The program is sought from there, and on the PATH of `env`."""
    return subprocess.Popen(command, cwd=folder, env=env, **streams)


def wait_for(process: subprocess.Popen) -> int:
    """Its exit status. Signal handlers run meanwhile."""
    return process.wait()


def status_text(status: int) -> str:
    """An exit status that is not a signal's."""
    return str(status)


def quoted(word: str) -> str:
    """As the user would type it in a shell."""
    return shlex.quote(word)


# Files


def link(path: Path, target: Path) -> None:
    path.symlink_to(target)


def replace(source: Path, target: Path) -> None:
    source.replace(target)


def remove_folder(folder: Path) -> None:
    """As much of it as can be removed."""
    shutil.rmtree(folder, ignore_errors=True)


def relative_name(path: str | Path, start: str | Path) -> str:
    """The way from `start` to `path`, written alike on every system; the whole path if it is on another drive."""
    return os.path.relpath(path, start)


def open_descriptors() -> Iterable[int]:
    """This process's open files, and perhaps some that are closed."""
    return [int(entry.name) for entry in Path("/dev/fd").iterdir()]


# Locks. The system drops each when its process ends, however it ends.


def lock_file(descriptor: int) -> None:
    """Hold it until it is closed. Raises BlockingIOError if another does."""
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def folder_in_use(folder: Path) -> contextlib.AbstractContextManager[object]:
    """Mark it, so that it is not taken for abandoned. It may still be renamed or removed."""
    return _locked_folder(folder, fcntl.LOCK_EX)


@contextlib.contextmanager
def abandoned_folder(folder: Path) -> Iterator[None]:
    """Raises OSError if it is in use, or another user's."""
    with _locked_folder(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
        if folder.lstat().st_uid != os.getuid():
            raise PermissionError(folder)
        yield


@contextlib.contextmanager
def _locked_folder(folder: Path, how: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)


def open_users_file(name: str) -> int:
    """A temporary file that this user's processes share. Raises OSError if another user has made it."""
    path = Path(tempfile.gettempdir(), f"{name}-{os.getuid()}")
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    if os.fstat(descriptor).st_uid != os.getuid():
        os.close(descriptor)
        raise PermissionError(path)
    return descriptor


def share_byte(descriptor: int, offset: int) -> None:
    """Lock it, together with any other process that does."""
    fcntl.lockf(descriptor, fcntl.LOCK_SH, 1, offset)


def release_byte(descriptor: int, offset: int) -> None:
    fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, offset)


def is_locked(descriptor: int, offset: int, length: int) -> bool:
    """Whether a process holds any of these bytes. This one must hold none."""
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, length, offset)
    except (BlockingIOError, PermissionError):
        return True
    fcntl.lockf(descriptor, fcntl.LOCK_UN, length, offset)
    return False
