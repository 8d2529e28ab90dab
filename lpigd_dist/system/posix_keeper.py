"""A worker's parent on Linux and macOS, which lets nothing below it outlive the worker or its owner.

Run as `python posix_keeper.py LIFELINE CHANNEL SHIELDED COMMAND...`, in a process group of its own. It is a process
because an oracle may hold the GIL or corrupt its own, and a parent because Linux can then hand it every orphan,
also those that called setsid. It imports nothing of the package, so it starts in milliseconds.
"""

import contextlib
import ctypes
import os
import select
import signal
import sys
import time

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36  # from linux/prctl.h
# A fork of the owner keeps the lifeline open, so the owner is also looked for this often.
WATCH_SECONDS = 1.0
# A worker that is sent SIGTERM has the first of these to answer with SIGUSR1, and then the second to undo its set-up.
# One whose compiled code holds the GIL cannot answer.
ANSWER_SECONDS, UNDO_SECONDS = 1.0, 4.0


def keep(lifeline: int, channel: int, command: list[str]) -> None:
    """Run the command until it ends or the lifeline closes, and write its exit code to the lifeline."""
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    signals, alarm = os.pipe()
    os.set_blocking(alarm, False)
    signal.set_wakeup_fd(alarm)
    # A signal to the whole job must not stop the cleaning up. The worker inherits no handler.
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
    # Ignored, these no longer stop a background group that touches the terminal. The worker inherits that.
    for number in (signal.SIGTTIN, signal.SIGTTOU):
        signal.signal(number, signal.SIG_IGN)
    owner = os.getppid()
    os.set_inheritable(lifeline, False)
    if not (worker := os.fork()):
        prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # no worker runs unkept
        os.execv(command[0], command)
    os.close(channel)
    heard: set[int] = set()
    while os.getppid() == owner:
        ready, _, _ = select.select([lifeline, signals], [], [], WATCH_SECONDS)
        if lifeline in ready:
            break
        if ready:
            heard.update(os.read(signals, 4096))
        if (code := reap(worker)) is not None:
            os.write(lifeline, str(code).encode())
            return
    os.kill(worker, signal.SIGTERM)
    asked = time.monotonic()
    while (left := asked + (UNDO_SECONDS if signal.SIGUSR1 in heard else ANSWER_SECONDS) - time.monotonic()) > 0:
        if select.select([signals], [], [], left)[0]:
            heard.update(os.read(signals, 4096))
        if reap(worker) is not None:
            return
    if sys.platform == "linux":  # elsewhere its children can be found only while it lives
        os.kill(worker, signal.SIGKILL)
        os.waitpid(worker, 0)


def prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def reap(worker: int) -> int | None:
    """Collect the children that have ended, and return the worker's exit code if it is among them."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == worker:
            return os.waitstatus_to_exitcode(ended[1])
    return None


def kill_tree() -> None:
    """Kill every descendant. One that forks meanwhile leaves its children to us, for the next pass."""
    with contextlib.suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            import psutil  # a worker without children never pays for this import

            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    process.kill()
            os.wait()


def main() -> None:
    lifeline, channel, shielded = map(int, sys.argv[1:4])
    if shielded and os.fork():
        # Ray kills a dying actor's direct children: this one is there to take the blow.
        os.close(lifeline)
        os.close(channel)
        os.wait()
        return
    try:
        with contextlib.suppress(BrokenPipeError):
            keep(lifeline, channel, sys.argv[4:])
    finally:
        kill_tree()
    # Without a subreaper, as on macOS, orphans can be reached only through the group.
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
