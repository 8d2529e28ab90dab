"""One Evaluate stream: to the scheduler, one worker."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import grpc

from lpigd_dist.calls import Calls, Indices, Replies
from lpigd_dist.errors import LpigdError, WorkerError
from lpigd_dist.service.channels import Target
from lpigd_dist.service.generated import oracle_pb2 as pb
from lpigd_dist.service.generated.oracle_pb2_grpc import OracleStub
from lpigd_dist.service.survey import Unreachable, explain
from lpigd_dist.service.translation import Translation
from lpigd_dist.workers.gather import Gather
from lpigd_dist.workers.protocol import Died, Finished

HEARTBEAT = pb.Reply()


@dataclass(frozen=True)
class Opened:
    stream: "Stream"


@dataclass(frozen=True)
class Answered:
    stream: "Stream"
    outcome: Finished | Died


@dataclass(frozen=True)
class Ended:
    stream: "Stream"
    trouble: LpigdError


Event = Opened | Answered | Ended


class Stream:
    """Takes one batch at a time, and posts events from a thread of its own. Once ended, it is not used again."""

    def __init__(
        self,
        channel: grpc.Channel,
        target: Target,
        server: str,
        number: int,
        translation: Translation,
        post: Callable[[Event], None],
    ) -> None:
        self.name = f"{server}/{number}"
        self.number = number
        self.trouble: LpigdError | None = None  # set when it has ended
        self.sent = 0.0  # when its last batch was, by `time.monotonic`
        self.server = server
        self._translation = translation
        self._post = post
        self._outbox: queue.SimpleQueue[pb.Batch | None] = queue.SimpleQueue()
        self._pieces: deque[tuple[Indices, Calls]] = deque()
        self._batch: Calls | None = None
        self._call = OracleStub(channel).Evaluate(iter(self._next_message, None), metadata=target.metadata)
        post(Opened(self))
        self.thread = threading.Thread(target=self._run, name=self.name, daemon=True)
        self.thread.start()

    def send(self, batch: Calls) -> None:
        runs = list(self._translation.split(batch))
        self._batch, self.sent = batch, time.monotonic()
        pieces = [(run, batch.take(run) if len(runs) > 1 else batch) for run in runs]
        self._pieces.extend(pieces)
        for _, calls in pieces:
            self._outbox.put(self._translation.encode(calls))

    def cancel(self) -> None:
        self._call.cancel()

    def _next_message(self) -> pb.Batch | None:
        try:
            return self._outbox.get(timeout=self._translation.heartbeat_seconds)
        except queue.Empty:
            return pb.Batch(heartbeat=True)

    def _run(self) -> None:
        trouble: LpigdError = Unreachable(f"{self.server}: it ended the stream")
        try:
            self._read()
        except grpc.RpcError as error:
            trouble = explain(error, self.server)
        except ValueError as error:
            trouble = WorkerError(
                f"The server {self.server} does not follow oracle.proto. Its reply is wrong: {error}."
            )
        finally:
            self._call.cancel()
            self._outbox.put(None)
            self._post(Ended(self, trouble))
            self.trouble = trouble

    def _read(self) -> None:
        joined, seconds = pb.Reply(), 0.0
        parts: list[tuple[Indices, Replies]] = []
        for reply in self._call:
            if reply == HEARTBEAT:
                continue
            if not self._pieces:
                raise ValueError("it came without a batch")
            joined.MergeFrom(reply)
            seconds += reply.seconds
            if not reply.last:
                continue
            indices, calls = self._pieces.popleft()
            parts.append((indices, self._translation.decode(calls, joined, self.server)))
            joined = pb.Reply()
            if not self._pieces:
                self._post(Answered(self, self._outcome(parts, seconds)))
                parts, seconds = [], 0.0

    def _outcome(self, parts: list[tuple[Indices, Replies]], seconds: float) -> Finished | Died:
        assert self._batch is not None
        replies = parts[0][1]
        if len(parts) > 1:
            gather = Gather(self._batch, replies.values.shape[1])
            for part in parts:
                gather.put(*part)
            replies = gather.replies()
        crashes = [failure for failure in replies.failures.values() if failure.kind == "crash"]
        if len(crashes) == len(self._batch):
            return Died(self.name, crashes[0].message)
        return Finished(self.name, replies, seconds)
