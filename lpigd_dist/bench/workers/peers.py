"""The usual ways to farm calls out, each as its own manual has it: one Ray task or one UM-Bridge request a call."""

import contextlib
import functools
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest.mock import patch

from lpigd_dist.errors import WorkerError

TimeRound = Callable[[int], float]  # the seconds that a round of so many empty calls takes

BOOT = "import sys; sys.path[:] = sys.argv[2:]; from lpigd_dist.bench.workers.peers import host; host(int(sys.argv[1]))"


def ray_tasks() -> TimeRound:
    """On the Ray that this process is connected to. Every task is submitted before any is waited for."""
    import ray

    echo: Any = ray.remote(lambda number: number)
    return _timed(lambda numbers: ray.get([echo.remote(number) for number in numbers]))


@contextlib.contextmanager
def umbridge_requests(workers: int) -> Iterator[TimeRound]:
    """A server that runs `workers` calls at once, and as many threads that send it requests."""
    import umbridge

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        command = [sys.executable, "-c", BOOT, str(listener.fileno()), *sys.path]
        server = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], start_new_session=True)
    with server, ThreadPoolExecutor(workers) as pool, patch.dict(os.environ, no_proxy="127.0.0.1"):
        assert server.stdin
        os.write(server.stdin.fileno(), b"%d\n" % workers)
        model = umbridge.HTTPModel(url, "echo")
        yield _timed(lambda numbers: list(pool.map(lambda number: model([[number]])[0][0], numbers)))


def host(listener: int) -> None:
    """The UM-Bridge server's process. It lives as long as its standard input is open."""
    import umbridge
    from aiohttp import web

    class Echo(umbridge.Model):
        def get_input_sizes(self, config: object) -> list[int]:
            return [1]

        get_output_sizes = get_input_sizes

        def supports_evaluate(self) -> bool:
            return True

        def __call__(self, parameters: list[list[float]], config: object) -> list[list[float]]:
            return parameters

    def follow_parent() -> None:
        sys.stdin.read()
        os._exit(0)

    workers = int(sys.stdin.readline())
    threading.Thread(target=follow_parent, daemon=True).start()
    # serve_models would listen on every interface.
    run_app = functools.partial(web.run_app, sock=socket.socket(fileno=listener), print=None)
    with patch.object(web, "run_app", lambda app, port: run_app(app)):
        umbridge.serve_models([Echo("echo")], max_workers=workers)


def _timed(answer: Callable[[list[float]], list[float]]) -> TimeRound:
    def time_round(count: int) -> float:
        numbers = [float(number) for number in range(count)]
        start = time.perf_counter()
        answers = answer(numbers)
        elapsed = time.perf_counter() - start
        if answers != numbers:
            raise WorkerError("a peer did not answer the benchmark's calls rightly.")
        return elapsed

    return time_round
