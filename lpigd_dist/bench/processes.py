"""Independent measurements, spread over processes."""

import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import TypeVar

from threadpoolctl import threadpool_limits

Item = TypeVar("Item")
Measured = TypeVar("Measured")


def spread(measure: Callable[[Item], Measured], items: Iterable[Item], processes: int) -> Iterator[Measured]:
    """Results in the items' order. One process means this one, where a debugger or a profiler can follow."""
    measure = partial(_on_one_thread, measure)
    if processes == 1:
        yield from map(measure, items)
        return
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(measure, items)


def _on_one_thread(measure: Callable[[Item], Measured], item: Item) -> Measured:
    with threadpool_limits(limits=1, user_api="blas"):
        return measure(item)
