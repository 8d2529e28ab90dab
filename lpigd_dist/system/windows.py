"""Windows, through pywin32. `posix.py` says what each name is for."""

import contextlib
import ctypes
import errno
import io
import msvcrt
import os
import re
import shutil
import signal
import socket
import stat
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import ntsecuritycon
import pywintypes
import win32event
import win32file
import win32process

from lpigd_dist.system import windows_keeper

assert sys.platform == "win32"

TERMINATE = signal.SIGBREAK  # Ctrl-Break, since no process can send another SIGTERM
TICK_NANOSECONDS = 16_000_000
# The first is for devices and pipes. The rest of the Windows folder holds services' temporary files too.
SYSTEM_PATHS = ("\\\\.\\", *(rf"{os.environ['SYSTEMROOT']}\{name}" for name in ("System32", "WinSxS", "Fonts")))
PYTHON = "python"  # `python3` is often a stub that opens the Microsoft Store
MAKE_EXECUTABLE = "Name an .exe, .bat or .cmd file"

_PROGRAMS, _BATCH_FILES = (".com", ".exe"), (".bat", ".cmd")
# A virus scanner or an indexer holds a new file for a moment, and meanwhile it cannot be replaced.
_REPLACE_SECONDS = 1.0
_SHARE_ALL = win32file.FILE_SHARE_READ | win32file.FILE_SHARE_WRITE | win32file.FILE_SHARE_DELETE
_FAIL_IMMEDIATELY, _EXCLUSIVE, _ERROR_LOCK_VIOLATION = 1, 2, 33  # for LockFileEx, from minwinbase.h and winerror.h
_CRASHES = {
    0xC0000005: "an access violation",
    0xC00000FD: "a stack overflow",
    0xC0000135: "a DLL that it needs was not found",
}


@contextlib.contextmanager
def _os_errors() -> Iterator[None]:
    """The errors of pywin32 are no OSError."""
    try:
        yield
    except pywintypes.error as error:
        if error.winerror == _ERROR_LOCK_VIOLATION:
            raise BlockingIOError(errno.EAGAIN, error.strerror) from None
        raise OSError(None, error.strerror, None, error.winerror) from None


# Workers


def socket_pair(send_seconds: int = 0) -> tuple[socket.socket, socket.socket]:
    ours, theirs = socket.socketpair()
    # This is TCP on loopback, and some releases of Python 3.11 and 3.12 accept whoever connects first.
    if ours.getpeername() != theirs.getsockname():
        raise ConnectionError("another program connected in a worker's place")
    for end in ours, theirs:
        end.setblocking(True)
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, 1000 * send_seconds)
    return ours, theirs


def start_keeper(
    arguments: Sequence[str], ends: Sequence[socket.socket], log: Path | None, env: Mapping[str, str], shielded: bool
) -> subprocess.Popen[bytes]:
    with _appending(log) if log else contextlib.nullcontext(subprocess.PIPE) as prints:
        keeper = windows_keeper.start_python(
            ["-P", windows_keeper.__file__, *arguments],
            ends,
            env,
            stdout=prints,
            stderr=subprocess.STDOUT,
            # In a hidden console of its own, Ctrl-C and Ctrl-Break do not reach it, and its programs open no windows.
            creationflags=subprocess.CREATE_NO_WINDOW,
        )
    if keeper.stdout:
        threading.Thread(target=_relay, args=(keeper.stdout,), daemon=True).start()
    return keeper


@_os_errors()
def _appending(log: Path) -> io.FileIO:
    """A child ignores Python's append mode, so workers would write over each other's prints."""
    access = ntsecuritycon.FILE_GENERIC_WRITE & ~ntsecuritycon.FILE_WRITE_DATA | ntsecuritycon.FILE_READ_ATTRIBUTES
    handle = win32file.CreateFile(str(log), access, _SHARE_ALL, None, win32file.OPEN_ALWAYS, 0, None)
    return io.FileIO(msvcrt.open_osfhandle(handle.Detach(), os.O_NOINHERIT), "w")


def _relay(prints: Any) -> None:
    """A process cannot write to a console that is not its own."""
    with io.TextIOWrapper(prints, encoding="utf-8", errors="replace") as lines:
        for line in lines:
            with contextlib.suppress(OSError, ValueError):  # a worker must not block when our own stream is closed
                print(line, end="", file=sys.stderr)


def kill_keeper(keeper: subprocess.Popen[bytes]) -> None:
    keeper.kill()


def take_channel(descriptor: int) -> int:
    (channel,) = windows_keeper.take_sockets()
    return channel.detach()


def listen_for_stop(handler: Callable[[int, FrameType | None], None]) -> Callable[[], None]:
    asked, heard = map(int, os.environ.pop(windows_keeper.STOP_EVENTS).split())
    signal.signal(signal.SIGINT, handler)  # the only signal that cuts `time.sleep` short

    def answer() -> None:
        win32event.WaitForSingleObject(asked, win32event.INFINITE)
        win32event.SetEvent(heard)
        signal.raise_signal(signal.SIGINT)

    return answer


def stop_listening() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def flush_compiled_prints() -> None:
    for runtime in "ucrtbase", "msvcrt":  # Microsoft's compilers use the first, and MinGW often the second
        ctypes.CDLL(runtime).fflush(None)


def peak_memory() -> int:
    return win32process.GetProcessMemoryInfo(win32process.GetCurrentProcess())["PeakWorkingSetSize"]


# Programs


def is_executable(path: Path) -> bool:
    return path.suffix.lower() in (*_PROGRAMS, *_BATCH_FILES)


def program_file(path: Path) -> Path:
    files = (Path(f"{path}{suffix}") for suffix in (*_PROGRAMS, *_BATCH_FILES))
    return path if is_executable(path) else next(filter(os.path.isfile, files), path)


def start_program(command: Sequence[str], folder: Path, env: Mapping[str, str], **streams: Any) -> subprocess.Popen:
    env = {name.upper(): value for name, value in env.items()}  # Windows takes Path and PATH for one name
    # Windows itself would seek the program from our folder, and on our PATH.
    name, *arguments = command
    is_bare = Path(name).name == name
    program = Path(shutil.which(name, path=env.get("PATH")) or name) if is_bare else program_file(folder / name)
    # Windows runs a batch file in cmd.exe, where no quoting makes these characters plain text.
    for argument in arguments if program.suffix.lower() in _BATCH_FILES else ():
        if special := re.search(r'["%!^&|<>\r\n]', argument):
            advice = "Pass it in a template's file instead"
            raise OSError(f"a batch file would take {special[0]!r} in {argument!r} for part of a command. {advice}")
    return subprocess.Popen([str(program.absolute()), *arguments], cwd=folder, env=env, **streams)


def wait_for(process: subprocess.Popen) -> int:
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.wait(0.1)


def status_text(status: int) -> str:
    if status < 0xC0000000:
        return str(status)
    return f"0x{status:X} ({_CRASHES[status]})" if status in _CRASHES else f"0x{status:X}"


def quoted(word: str) -> str:
    return word if re.fullmatch(r"[\w.:\\/-]+", word) else f'"{word}"'


# Files


def link(path: Path, target: Path) -> None:
    """A hard link needs both on one drive, and a symbolic one needs a privilege. A copy always serves."""
    # A hard link to a read-only file could be removed only by making the file itself writable.
    for make in (path.hardlink_to, path.symlink_to) if os.access(target, os.W_OK) else (path.symlink_to,):
        with contextlib.suppress(OSError):
            return make(target)
    shutil.copyfile(target, path)
    return None


def replace(source: Path, target: Path) -> None:
    deadline = time.monotonic() + _REPLACE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(0.05)
    raise PermissionError(errno.EACCES, "it is read-only, or open in another program, such as Excel")


def remove_folder(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    for parent, _, names in os.walk(folder):  # read-only files are left
        for path in (Path(parent, name) for name in names):
            with contextlib.suppress(OSError):
                if not path.is_symlink() and path.resolve().is_relative_to(folder.resolve()):
                    path.chmod(stat.S_IWRITE)
    shutil.rmtree(folder, ignore_errors=True)


def relative_name(path: str | Path, start: str | Path) -> str:
    with contextlib.suppress(ValueError):
        path = os.path.relpath(path, start)
    return Path(path).as_posix()


def open_descriptors() -> Iterable[int]:
    return range(3, 256)  # Windows has no list of them, and gives out the lowest that is free


# Locks


@_os_errors()
def _lock(descriptor: int, how: int, offset: int, length: int) -> None:
    win32file.LockFileEx(msvcrt.get_osfhandle(descriptor), how, *_range(offset, length))


@_os_errors()
def _unlock(descriptor: int, offset: int, length: int) -> None:
    win32file.UnlockFileEx(msvcrt.get_osfhandle(descriptor), *_range(offset, length))


def _range(offset: int, length: int) -> tuple[int, int, Any]:
    start = pywintypes.OVERLAPPED()
    start.OffsetHigh, start.Offset = divmod(offset, 2**32)
    return length, 0, start


def lock_file(descriptor: int) -> None:
    _lock(descriptor, _EXCLUSIVE | _FAIL_IMMEDIATELY, 0, 1)


def folder_in_use(folder: Path) -> contextlib.AbstractContextManager[object]:
    return contextlib.closing(_open_folder(folder, _SHARE_ALL))


@contextlib.contextmanager
def abandoned_folder(folder: Path) -> Iterator[None]:
    _open_folder(folder, sharing=0).close()  # this fails while any process has it open
    yield


@_os_errors()
def _open_folder(folder: Path, sharing: int) -> Any:
    flags = win32file.FILE_FLAG_BACKUP_SEMANTICS
    return win32file.CreateFile(
        str(folder), win32file.GENERIC_READ, sharing, None, win32file.OPEN_EXISTING, flags, None
    )


def open_users_file(name: str) -> int:
    return os.open(Path(tempfile.gettempdir(), name), os.O_RDWR | os.O_CREAT)  # each user has such a folder


def share_byte(descriptor: int, offset: int) -> None:
    _lock(descriptor, 0, offset, 1)


def release_byte(descriptor: int, offset: int) -> None:
    _unlock(descriptor, offset, 1)


def is_locked(descriptor: int, offset: int, length: int) -> bool:
    try:
        _lock(descriptor, _EXCLUSIVE | _FAIL_IMMEDIATELY, offset, length)
    except BlockingIOError:
        return True
    _unlock(descriptor, offset, length)
    return False
