"""The two RPCs: who is asking, whether they may, and their batches' way to the dispatcher and back."""

import asyncio
import itertools
import logging
import math
import time
from collections import deque
from dataclasses import dataclass

import grpc
from grpc import StatusCode
from grpc.aio import ServicerContext

from lpigd_dist.service.accounts import Account, Accounts
from lpigd_dist.service.admission import Admission, Malformed, Request, runs
from lpigd_dist.service.dispatcher import Dispatcher, Order, Part, not_run
from lpigd_dist.service.generated import oracle_pb2 as pb
from lpigd_dist.service.generated.oracle_pb2_grpc import OracleServicer

# A stream has one batch at a time, so these bound the queue: room for this many fits on one token.
STREAMS_PER_WORKER, FEWEST_STREAMS = 16, 64
# A stream whose client has taken no reply for the first time starts no further call, and at the second is ended.
PAUSE_SECONDS, STALL_SECONDS = 1.0, 30.0

logger = logging.getLogger(__name__)


class Refusal(Exception):
    def __init__(self, code: StatusCode, details: str) -> None:
        self.code, self.details = code, details


@dataclass(eq=False)
class _Session:
    """An open Evaluate stream."""

    context: ServicerContext
    task: asyncio.Task[None]
    busy: bool = False
    refusal: Refusal | None = None
    writing_since: float = math.inf

    async def write(self, reply: pb.Reply) -> None:
        """This waits for as long as the client leaves earlier replies unread."""
        self.writing_since = time.monotonic()
        await self.context.write(reply)
        self.writing_since = math.inf

    def is_unread(self, seconds: float = PAUSE_SECONDS) -> bool:
        return time.monotonic() > self.writing_since + seconds

    def end(self, refusal: Refusal) -> None:
        self.refusal = refusal
        self.task.cancel()


class Servicer(OracleServicer):
    """For the event loop's thread."""

    def __init__(self, admission: Admission, accounts: Accounts, dispatcher: Dispatcher) -> None:
        self._admission = admission
        self._accounts = accounts
        self._dispatcher = dispatcher
        self._description = admission.description.to_message()
        self._most_streams = max(FEWEST_STREAMS, STREAMS_PER_WORKER * admission.description.capacity)
        self._sessions: dict[Account, set[_Session]] = {}
        self._failures = itertools.count(1)
        self._draining = False

    @property
    def clients(self) -> list[Account]:
        """Those with a stream open."""
        return list(self._sessions)

    def streams(self, account: Account) -> int:
        return len(self._sessions.get(account, ()))

    def end_stalled(self) -> None:
        """Drop what clients do not read, which would otherwise hold memory and block a drain for ever."""
        for account, sessions in self._sessions.items():
            for session in sessions:
                if session.is_unread(STALL_SECONDS) and not session.refusal:
                    why = f"the client read no reply for {STALL_SECONDS:g} s"
                    logger.warning("Ending a stream of %r: %s", account.name, why)
                    session.end(Refusal(StatusCode.UNAVAILABLE, why))

    def drain(self) -> None:
        """Let running calls end and be answered, and take no others."""
        self._draining = True
        self._dispatcher.drain()
        self.review()

    def review(self) -> None:
        """End the streams that would no longer be let in. Only a revoked token loses its running calls."""
        for sessions in self._sessions.values():
            for session in sessions:
                try:
                    self._admit(session.context)
                except Refusal as refusal:
                    if refusal.code is StatusCode.UNAUTHENTICATED or not session.busy:
                        session.end(refusal)

    async def Describe(self, request: pb.DescribeRequest, context: ServicerContext) -> pb.Description:
        try:
            self._require_room(self._admit(context))  # so that a client opens no stream only to lose it
        except Refusal as refusal:
            await _refuse(context, refusal)
        return self._description

    async def Evaluate(self, request_iterator: object, context: ServicerContext) -> None:
        task = asyncio.current_task()
        assert task is not None
        session = _Session(context, task)
        try:
            # Left to the first reply, the headers would wait with it, and gRPC could then send no status.
            await context.send_initial_metadata(())
            await self._attend(session, self._admit(context))
        except Refusal as refusal:
            await _refuse(context, refusal)
        except asyncio.CancelledError:
            if session.refusal is None:
                raise
        except Exception:
            # gRPC would send the exception's text to the client.
            logger.exception("Could not answer %s", context.peer())
            await context.abort(StatusCode.INTERNAL, "the server failed; its log has the details")
        # Outside the handler, whose traceback holds the batch's replies: a client that does not read makes this wait.
        if session.refusal:
            await _refuse(context, session.refusal)

    def _admit(self, context: ServicerContext) -> Account:
        if self._accounts.broken:
            raise Refusal(StatusCode.UNAVAILABLE, "the server cannot check tokens just now")
        if self._accounts.needs_token:
            scheme, _, token = str(dict(context.invocation_metadata()).get("authorization", "")).partition(" ")
            account = self._accounts.of_token(token) if scheme.lower() == "bearer" else None
            if account is None:
                why = "the token is unknown or revoked" if token else "it needs a token"
                raise Refusal(StatusCode.UNAUTHENTICATED, why)
        else:
            names = context.auth_context().get("x509_common_name") or [b"anonymous"]
            account = self._accounts.named(next(iter(names)).decode(errors="replace"))
        if self._draining:
            raise Refusal(StatusCode.UNAVAILABLE, "it is shutting down")
        return account

    def _require_room(self, account: Account) -> None:
        if self.streams(account) >= self._most_streams:
            raise Refusal(StatusCode.UNAVAILABLE, f"the queue is full: the limit is {self._most_streams} streams")

    async def _attend(self, session: _Session, account: Account) -> None:
        context = session.context
        self._require_room(account)
        sessions = self._sessions.setdefault(account, set())
        if not sessions:
            logger.info("%r connected from %s", account.name, context.peer())
        sessions.add(session)
        try:
            while (batch := await context.read()) is not grpc.aio.EOF:
                if batch.heartbeat:
                    await session.write(pb.Reply())
                    continue
                session.busy = True
                await self._answer(session, account, self._accept(account, batch))
                session.busy = False
                if self._draining or self._accounts.broken:
                    self._admit(context)
        finally:
            sessions.remove(session)
            if not sessions:
                del self._sessions[account]
                logger.info("%s; disconnected", account.usage())

    def _accept(self, account: Account, batch: pb.Batch) -> Request:
        if batch.fingerprint not in ("", self._description.fingerprint):
            raise Refusal(StatusCode.FAILED_PRECONDITION, "the batch is meant for a different oracle")
        if account.unrecorded:
            account.unrecorded = False
            raise Refusal(StatusCode.RESOURCE_EXHAUSTED, "it cannot record the use of this token's quota")
        if not account.allowance(1):
            raise Refusal(StatusCode.RESOURCE_EXHAUSTED, f"this token's quota of {account.quota} calls is spent")
        try:
            return self._admission.decode(batch)
        except Malformed as error:
            raise Refusal(StatusCode.INVALID_ARGUMENT, str(error)) from None

    async def _answer(self, session: _Session, account: Account, request: Request) -> None:
        arrivals: asyncio.Queue[Part] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def deliver(part: Part) -> None:
            loop.call_soon_threadsafe(arrivals.put_nowait, part)

        peer = session.context.peer()
        order = Order(account, peer, request.calls, request.timeout, deque(), deliver, session.is_unread)
        parts: dict[int, Part] = {}
        for refused, span in runs(request):
            if refused:
                parts[span.start] = not_run(request.calls, span, 0)
            else:
                order.waiting.append(span)
        if order.waiting:
            self._dispatcher.submit(order)
        sent = 0
        try:
            while sent < len(request.calls):
                try:
                    async with asyncio.timeout(self._description.heartbeat_seconds):
                        while sent not in parts:
                            part = await arrivals.get()
                            parts[part.span.start] = part
                except TimeoutError:
                    await session.write(pb.Reply())
                    continue
                part = parts.pop(sent)
                await self._send(session, request, part, self._log_failures(account, request, part))
                sent = part.span.stop
        except BaseException:
            self._dispatcher.withdraw(order)
            raise

    async def _send(self, session: _Session, request: Request, part: Part, note: str) -> None:
        seconds = part.seconds
        for reply in self._admission.encode(request, part.span, part.replies, note):
            reply.seconds, seconds = seconds, 0.0
            await session.write(reply)

    def _log_failures(self, account: Account, request: Request, part: Part) -> str:
        """Log the part's first failure in full, and return the words by which the client can refer to it."""
        failures = {call: f for call, f in part.replies.failures.items() if f.kind not in ("skipped", "busy")}
        if not failures:
            return ""
        number, first, calls = next(self._failures), min(failures), request.calls
        call = part.span[first]
        logger.warning(
            "Failure %d: %d of %d calls for %r, the first at x = %s, theta = %s:\n%s",
            *(number, len(failures), len(part.span), account.name),
            *(calls.x[call].tolist(), calls.thetas[calls.theta_index[call]].tolist(), failures[first].message),
        )
        return f"; the server's log has the details as failure {number}"


async def _refuse(context: ServicerContext, refusal: Refusal) -> None:
    if refusal.code is not StatusCode.UNAVAILABLE:
        logger.warning("Refused %s: %s", context.peer(), refusal.details)
    await context.abort(refusal.code, refusal.details)
