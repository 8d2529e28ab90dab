"""One call of a function in a process of its own."""

import multiprocessing
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lpigd_dist import system

# Unlike multiprocessing's spawn, this never imports the user's script.
BOOT = """import pathlib, pickle, sys
file, sys.path[:] = pathlib.Path(sys.argv[1]), sys.argv[2:]
file.with_name("value").write_bytes(pickle.dumps(pickle.loads(file.read_bytes())()))"""


def in_new_process(function: Callable[[], Any]) -> Any:
    """The function and its value must pickle. Raises ChildProcessError, with the exit status, if there is no value."""
    # Windows cannot fork, and the system libraries of macOS do not survive it.
    return _forked(function) if sys.platform == "linux" else _spawned(function)


def _forked(function: Callable[[], Any]) -> Any:
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=lambda: theirs.send(function()))
    with ours:
        with theirs:
            child.start()
        try:
            return ours.recv()
        except EOFError:
            child.join()
            raise ChildProcessError(child.exitcode) from None
        finally:
            child.kill()
            child.join()


def _spawned(function: Callable[[], Any]) -> Any:
    with tempfile.TemporaryDirectory(prefix="lpigd-") as folder:
        call, value = Path(folder, "call"), Path(folder, "value")
        call.write_bytes(pickle.dumps(function))
        with subprocess.Popen([sys.executable, "-P", "-c", BOOT, call, *sys.path], stdout=1, stderr=2) as child:
            try:
                status = system.wait_for(child)
            finally:
                child.kill()
        if not value.exists():
            raise ChildProcessError(system.status_text(status))
        return pickle.loads(value.read_bytes())
