"""Work over rows as a map over immutable shards, wherever they live."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

Block = TypeVar("Block")
Shard = TypeVar("Shard")
Held = TypeVar("Held", covariant=True)
Part = TypeVar("Part")


class Shards(Protocol[Held]):
    def map(self, work: Callable[[Held], Part]) -> list[Part]:
        """Apply a pure, picklable function to each shard. Parts keep the shards' order, so sums are reproducible."""


class ShardRunner(Protocol):
    def map(self, work: Callable[[Block], Part], blocks: Sequence[Block]) -> list[Part]:
        """One pass that keeps nothing."""

    def keep(self, build: Callable[[Block], Shard], blocks: Sequence[Block]) -> Shards[Shard]:
        """Build a shard from each block and hold it for many passes. `build` is pure, so a lost one is rebuilt."""


@dataclass(frozen=True)
class ShardsInMemory(Generic[Shard]):
    shards: list[Shard]

    def map(self, work: Callable[[Shard], Part]) -> list[Part]:
        return [work(shard) for shard in self.shards]


class InCoordinator:
    """Runs shards in this process."""

    def map(self, work: Callable[[Block], Part], blocks: Sequence[Block]) -> list[Part]:
        return [work(block) for block in blocks]

    def keep(self, build: Callable[[Block], Shard], blocks: Sequence[Block]) -> Shards[Shard]:
        return ShardsInMemory(self.map(build, blocks))
