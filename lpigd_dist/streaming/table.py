"""A table of many rows, as shards that can be read anywhere, and which jobs are fitted that way."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from lpigd_dist.calls import Array
from lpigd_dist.job.job import Job
from lpigd_dist.shards import Part, ShardRunner
from lpigd_dist.solver.losses import LOSSES
from lpigd_dist.solver.problem import Method, Population, Problem

FEWEST_ROWS = 2**20  # With fewer, every row can be a site.
SHARD_ROWS = 2**18  # A shard takes some tenths of a second, which repays its journey to another machine.
MAPPED_SHARDS = 256  # The results of this many are in memory at once.


class NeedsEveryRow(Exception):
    """A sample cannot stand for this table. The text says why."""


class Shard(Protocol):
    def read(self) -> Problem: ...


@dataclass(frozen=True)
class HeldShard:
    problem: Problem

    def read(self) -> Problem:
        return self.problem


@dataclass(frozen=True)
class Table:
    shards: Sequence[Shard]  # None is empty.
    starts: Sequence[int]  # This is the position of each shard's first row.
    population: Population
    sample: Problem  # Its `row_numbers` are set.
    shares: Array  # Each row of the sample stands for this many.
    whole: Problem | None = None  # This is there if the table is in memory anyway.

    def map(self, runner: ShardRunner, work: Callable[[Problem, int], Part]) -> Iterator[Part]:
        """`work` gets each shard's rows and their start. The parts keep the shards' order."""
        placed = list(zip(self.shards, self.starts, strict=True))
        for first in range(0, len(placed), MAPPED_SHARDS):
            yield from runner.map(partial(_read_and_work, work), placed[first : first + MAPPED_SHARDS])


def _read_and_work(work: Callable[[Problem, int], Part], placed: tuple[Shard, int]) -> Part:
    return work(placed[0].read(), placed[1])


@dataclass(frozen=True)
class StreamedJob(Job):
    """Its problem holds the table's sample."""

    table: Table = field(kw_only=True)


def can_stream(method: Method) -> bool:
    """The other methods, and a median, need all the rows at once."""
    is_default = (method.nodes, method.optimizer, method.starts) == ("adaptive", "auto", 1)
    return is_default and LOSSES[method.loss].scale_from != "median"


def is_streamed(problem: Problem, method: Method) -> bool:
    """Whether rows that are in memory are fitted as shards."""
    plain = all(each is None for each in (problem.along, problem.group, problem.censored)) and problem.y is not None
    return plain and len(problem.x) > FEWEST_ROWS and not problem.drops_failed_rows and can_stream(method)


def held_shards(problem: Problem) -> list[HeldShard]:
    numbers = np.arange(len(problem.x)) if problem.row_numbers is None else problem.row_numbers
    numbered = replace(problem, row_numbers=numbers)
    return [HeldShard(taken(numbered, slice(at, at + SHARD_ROWS))) for at in range(0, len(numbers), SHARD_ROWS)]


def taken(problem: Problem, rows: np.ndarray | slice) -> Problem:
    arrays = problem.by_row
    for name, each in arrays.items():
        arrays[name] = each[rows] if isinstance(rows, slice) else each.take(rows, axis=0)
    return replace(problem, **arrays)


def joined(parts: Sequence[Problem]) -> Problem:
    """A sigma that all rows share has one line, and so has a shard of one row."""
    names = max(parts, key=lambda part: len(part.x)).by_row
    arrays: dict[str, Any] = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
    return replace(parts[0], **arrays)
