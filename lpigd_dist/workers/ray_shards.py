"""Shards on Ray: work over rows goes to the workers' actors, idle between rounds, while that is measured to pay.

The functions are pure and parts keep their order, so where a block is worked on never shows in the answer. Whatever
goes wrong on the cluster is done again here, where an error of the function's own is raised as usual.
"""

import itertools
import pickle
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any, Generic

import cloudpickle
from threadpoolctl import threadpool_limits

from lpigd_dist.shards import Block, Part, Shard

Handle = Any  # of a Ray actor

# Less work than this cannot repay a trial on the cluster, whose actors must first import SciPy.
WORTH_SECONDS = 2.0
# The part of that which a trial may lose, so that one slow wave does not end it.
TRIAL_SHARE = 0.25
# A pass over kept shards costs about this much in messages.
PASS_SECONDS = 0.01
# An actor that takes this many times as long as the coordinator would, plus these seconds, is done without.
LATE_FACTOR, LATE_SECONDS = 10, 30.0


class ShardHolder:
    """The actors' side. Everything travels as pickles of ours, because the arrays of Ray's arrive read-only."""

    def __init__(self) -> None:
        self._shards: defaultdict[int, dict[int, Any]] = defaultdict(dict)

    def work_on(self, work: bytes, block: bytes, place: tuple[int, int] | None) -> bytes:
        """Return the result, or keep it at `place`: a key and an index."""
        function = pickle.loads(work)
        with threadpool_limits(1):
            result = function(pickle.loads(block))
        if place:
            self._shards[place[0]][place[1]], result = result, None
        return bytes(cloudpickle.dumps(result))

    def work_on_kept(self, work: bytes, key: int, indices: list[int]) -> bytes:
        function = pickle.loads(work)
        with threadpool_limits(1):
            return bytes(cloudpickle.dumps([function(self._shards[key][index]) for index in indices]))

    def forget(self, key: int) -> None:
        self._shards.pop(key, None)


class RayShards:
    """`actors` gives those that can take work now, at most one for each real CPU."""

    def __init__(self, actors: Callable[[], list[Handle]]) -> None:
        self.actors = actors
        self.unused: list[tuple[int, list[Handle]]] = []  # keys of shards that nobody refers to, and their holders
        self._keys = itertools.count()

    def map(self, work: Callable[[Block], Part], blocks: Sequence[Block]) -> list[Part]:
        parts, _, _ = self.spread(work, blocks)
        return [parts[index] for index in range(len(blocks))]

    def keep(self, build: Callable[[Block], Shard], blocks: Sequence[Block]) -> "KeptShards[Block, Shard]":
        return KeptShards(self, next(self._keys), build, blocks)

    def spread(
        self, work: Callable[[Block], Part], blocks: Sequence[Block], key: int | None = None
    ) -> tuple[dict[int, Part], dict[int, Handle], float]:
        """Work on blocks here, or in waves on the cluster for as long as those are faster.

        Returns the results, the holders of those kept under `key`, and the seconds that a block takes here.
        """
        self._forget_unused()
        results: dict[int, Part] = {}
        held: dict[int, Handle] = {}
        used: set[Handle] = set()
        waiting, own_times = list(reversed(range(len(blocks)))), []
        each, gain = 0.0, TRIAL_SHARE * WORTH_SECONDS
        while waiting:
            actors = self.actors() if gain >= 0 and (used or each * len(waiting) > WORTH_SECONDS) else []
            start = time.perf_counter()
            wave = [waiting.pop() for _ in range(min(len(waiting), max(1, len(actors))))]
            if len(wave) == 1:
                results[wave[0]] = work(blocks[wave[0]])
                own_times.append(time.perf_counter() - start)
                each = sum(own_times[-8:]) / len(own_times[-8:])
                continue
            answers = _send(work, blocks, dict(zip(wave, actors, strict=False)), key, each)
            for index, actor in zip(wave, actors, strict=False):
                if index not in answers:
                    results[index] = work(blocks[index])
                elif key is None:
                    results[index] = answers[index]
                else:
                    held[index] = actor
            if used.issuperset(actors):  # an actor's first block pays for imports
                gain += each * len(wave) - (time.perf_counter() - start)
            used.update(actors)
        return results, held, each

    def _forget_unused(self) -> None:
        while self.unused:
            key, holders = self.unused.pop()
            for holder in holders:
                _ask(holder.forget, key)


def _send(
    work: Callable[[Block], Any], blocks: Sequence[Block], actors: Mapping[int, Handle], key: int | None, seconds: float
) -> dict[int, Any]:
    """Give each block to its actor, and return the answers that come."""
    packed = cloudpickle.dumps(work)
    futures = {}
    for index, actor in actors.items():
        place = None if key is None else (key, index)
        futures[index] = _ask(actor.work_on, packed, cloudpickle.dumps(blocks[index]), place)
    return _answers(futures, seconds)


def _ask(method: Any, *arguments: object) -> Future[bytes]:
    future: Future[bytes] = Future()
    try:
        future = method.remote(*arguments).future()
    except Exception as error:  # a lost ray:// connection raises no narrower kind
        future.set_exception(error)
    return future


def _answers(futures: Mapping[int, Future[bytes]], seconds: float) -> dict[int, Any]:
    done, _ = wait(futures.values(), LATE_FACTOR * seconds + LATE_SECONDS)
    return {
        n: pickle.loads(future.result()) for n, future in futures.items() if future in done and not future.exception()
    }


class KeptShards(Generic[Block, Shard]):
    """Each shard is here or with an actor. The first is always here, as the measure of the coordinator's speed."""

    def __init__(self, runner: RayShards, key: int, build: Callable[[Block], Shard], blocks: Sequence[Block]) -> None:
        self._runner, self._key, self._build, self._blocks = runner, key, build, blocks
        self._held: dict[int, Handle] = {}  # for the finaliser, should the build raise
        self._here, self._held, self._build_seconds = runner.spread(build, blocks, key)
        self._regret = 0.0  # seconds lost, over the passes, by having the shards where they are
        self._home_for_good = False

    def __del__(self) -> None:
        self._release()

    def map(self, work: Callable[[Shard], Part]) -> list[Part]:
        start = time.perf_counter()
        shares: defaultdict[Handle, list[int]] = defaultdict(list)
        for index, holder in self._held.items():
            shares[holder].append(index)
        packed = cloudpickle.dumps(work) if shares else b""
        futures = {own[0]: _ask(holder.work_on_kept, packed, self._key, own) for holder, own in shares.items()}
        own_start = time.perf_counter()
        parts = {index: work(shard) for index, shard in self._here.items()}
        all_here = (time.perf_counter() - own_start) / max(1, len(parts)) * len(self._blocks)
        answers = _answers(futures, all_here)
        for own in shares.values():
            parts.update(zip(own, answers.get(own[0], ()), strict=False))
        if lost := [index for index in self._held if index not in parts]:
            self._bring_home(lost)
            parts.update({index: work(self._here[index]) for index in lost})
            self._send_out(lost, avoid={holder for holder, own in shares.items() if own[0] not in answers})
        else:
            self._reconsider(time.perf_counter() - start, all_here)
        return [parts[index] for index in range(len(self._blocks))]

    def _reconsider(self, seconds: float, all_here: float) -> None:
        """Move the shards once their place has cost more than a move would: out at most once, and home for good."""
        if self._home_for_good or len(self._blocks) < 3:
            return
        elsewhere = all_here if self._held else all_here / 2 + PASS_SECONDS
        self._regret = max(0.0, self._regret + seconds - elsewhere)
        if self._regret < max(WORTH_SECONDS, self._build_seconds * len(self._blocks)):
            return
        self._regret = 0.0
        if self._held:
            self._release()
            self._bring_home(list(self._held))
            self._home_for_good = True
        else:
            self._send_out(range(1, len(self._blocks)), avoid=set())

    def _bring_home(self, indices: Sequence[int]) -> None:
        for index in indices:
            self._here[index] = self._build(self._blocks[index])
            del self._held[index]

    def _send_out(self, indices: Sequence[int], avoid: set[Handle]) -> None:
        actors = [actor for actor in self._runner.actors() if actor not in avoid]
        for first in range(0, len(indices), len(actors)) if len(actors) > 1 else ():
            wave = dict(zip(indices[first:], actors, strict=False))
            for index in _send(self._build, self._blocks, wave, self._key, self._build_seconds):
                self._held[index] = wave[index]
                del self._here[index]

    def _release(self) -> None:
        # A finaliser may run at any moment, also after Ray has shut down, so it only leaves a note.
        if self._held:
            self._runner.unused.append((self._key, list(set(self._held.values()))))
