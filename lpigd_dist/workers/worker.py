"""What runs inside a worker process. Every worker imports it, so it needs NumPy and nothing heavier.

The worker says None, is sent the oracle, and says None again when it is set up, or the error if it cannot be.
From then on it answers each batch with its replies and seconds, until the channel closes.
"""

import contextlib
import faulthandler
import io
import pickle
import signal
import sys
import time
import traceback
from multiprocessing.connection import Connection

from lpigd_dist import system
from lpigd_dist.calls import Calls, Replies
from lpigd_dist.errors import JobError, LpigdError, OracleError
from lpigd_dist.oracles.protocol import Evaluate, Oracle
from lpigd_dist.workers.stopping import Stopping


def timed(evaluate: Evaluate, batch: Calls) -> tuple[Replies, float]:
    start = time.perf_counter()
    replies = evaluate(batch)
    return replies, time.perf_counter() - start


def main(descriptor: int) -> None:
    del sys.argv[1:]  # a model that reads its command line must not find ours
    for stream in sys.stdout, sys.stderr:
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # a call must not fail on printing a θ
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    channel = Connection(system.take_channel(descriptor))
    stopping = Stopping()
    with stopping.listening(), contextlib.suppress(EOFError, ConnectionError):
        channel.send(None)
        packed, folder = channel.recv()
        try:
            evaluate = stopping.stack.enter_context(_unpack(packed).open(folder))
        except LpigdError as error:
            channel.send(error)
            return
        except Exception:
            channel.send(OracleError(f"the oracle's set-up failed in a worker:\n{traceback.format_exc()}"))
            return
        stopping.is_set_up = True
        answer = None
        while True:
            stopping.check()
            channel.send(answer)
            answer = timed(evaluate, channel.recv())


def _unpack(packed: bytes) -> Oracle:
    try:
        oracle: Oracle = pickle.loads(packed)
    except Exception as error:
        raise JobError(
            f"a worker could not load the oracle: {type(error).__name__}: {error}. "
            "What it imports must be installed where the workers run."
        ) from None
    return oracle
