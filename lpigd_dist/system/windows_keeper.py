"""A worker's parent on Windows, which lets nothing below it outlive the worker or its owner.

Run as `python windows_keeper.py ARGUMENTS...`, with the lifeline and the channel shared on its standard input. It
joins a job object, which every descendant is then in too, and which Windows empties if the keeper is killed. Like
`posix_keeper.py`, it imports nothing of the package.
"""

import contextlib
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import pywintypes
import win32api
import win32con
import win32event
import win32job

assert sys.platform == "win32"

# A worker that is asked to stop has the first of these to answer, and then the second to undo its set-up.
# One whose compiled code holds the GIL cannot answer.
ANSWER_SECONDS, UNDO_SECONDS = 1, 4
# This variable tells the worker of two events: the request to stop, and its answer.
STOP_EVENTS = "LPIGD_STOP_EVENTS"


def start_python(
    arguments: Sequence[str], sockets: Sequence[socket.socket], env: Mapping[str, str], **options: Any
) -> subprocess.Popen[bytes]:
    """Start this Python again, and hand it the sockets."""
    # A socket is shared with one process, so a virtual environment's launcher is skipped, as multiprocessing does.
    python = getattr(sys, "_base_executable", sys.executable)
    launcher = {"__PYVENV_LAUNCHER__": sys.executable} if python != sys.executable else {}
    process = subprocess.Popen([python, *arguments], stdin=subprocess.PIPE, env={**env, **launcher}, **options)
    assert process.stdin is not None
    with process.stdin:
        process.stdin.write(" ".join(each.share(process.pid).hex() for each in sockets).encode())
    return process


def take_sockets() -> list[socket.socket]:
    """The other side of `start_python`."""
    sockets = [socket.fromshare(bytes.fromhex(word)) for word in sys.stdin.read().split()]
    for each in sockets:
        each.set_inheritable(False)
    return sockets


def join_job() -> int:
    job = win32job.CreateJobObject(None, "")
    limits = win32job.QueryInformationJobObject(job, win32job.JobObjectExtendedLimitInformation)
    # With the second flag, a program that crashes ends at once and shows no dialog.
    limits["BasicLimitInformation"]["LimitFlags"] = (
        win32job.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE | win32job.JOB_OBJECT_LIMIT_DIE_ON_UNHANDLED_EXCEPTION
    )
    win32job.SetInformationJobObject(job, win32job.JobObjectExtendedLimitInformation, limits)
    win32job.AssignProcessToJobObject(job, win32api.GetCurrentProcess())
    return job.Detach()  # closing it would kill this process too


def stop_when_closed(lifeline: socket.socket, worker: subprocess.Popen[bytes], asked: Any, heard: Any) -> None:
    with contextlib.suppress(OSError):
        lifeline.recv(1)
    win32event.SetEvent(asked)
    if win32event.WaitForSingleObject(heard, 1000 * ANSWER_SECONDS) == win32event.WAIT_OBJECT_0:
        with contextlib.suppress(subprocess.TimeoutExpired):
            worker.wait(UNDO_SECONDS)
    worker.kill()


def kill_tree(job: int) -> None:
    """Kill the job's other processes, and wait until they have gone. One that starts meanwhile is for the next pass."""
    access = win32con.PROCESS_TERMINATE | win32con.PROCESS_QUERY_INFORMATION | win32con.SYNCHRONIZE
    tried = {os.getpid()}
    while others := set(win32job.QueryInformationJobObject(job, win32job.JobObjectBasicProcessIdList)) - tried:
        tried |= others
        killed = []
        for pid in others:
            with contextlib.suppress(pywintypes.error):  # it has ended
                process = win32api.OpenProcess(access, False, pid)
                if win32job.IsProcessInJob(process, job):  # or its number has passed to a stranger
                    win32api.TerminateProcess(process, 1)
                    killed.append(process)
        for process in killed:
            win32event.WaitForSingleObject(process, 1000 * UNDO_SECONDS)


def main() -> None:
    lifeline, channel = take_sockets()
    job = join_job()
    asked, heard = (win32event.CreateEvent(None, True, False, None) for _ in range(2))
    handles = [int(asked), int(heard)]
    for handle in handles:
        os.set_handle_inheritable(handle, True)
    env = {**os.environ, STOP_EVENTS: " ".join(map(str, handles))}
    inherited = subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles})
    worker = start_python(sys.argv[1:], [channel], env, stdout=1, stderr=2, startupinfo=inherited)
    threading.Thread(target=stop_when_closed, args=(lifeline, worker, asked, heard), daemon=True).start()
    code = worker.wait()
    kill_tree(job)
    with contextlib.suppress(OSError):
        lifeline.sendall(str(code).encode())
        channel.shutdown(socket.SHUT_RDWR)
    # A socket is reset when the last process that has it ends, and the owner would lose what it has not yet read.
    win32event.WaitForSingleObject(asked, win32event.INFINITE)


if __name__ == "__main__":
    main()
