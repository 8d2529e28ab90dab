"""The benchmarks' oracles that sleep. sleeper.toml serves the first."""

import random
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

from lpigd_dist.calls import Array
from lpigd_dist.oracles.protocol import Signature

SIGNATURE = Signature("simulator", ("number",), ("echo", "worker"), ("seconds", "slowdown", "slow_worker"))


class Sleeper:
    """Each worker makes one. A worker that starts during a slowdown replaces the slow one, and is as slow."""

    def __init__(self) -> None:
        self._name = float(secrets.randbits(50))
        self._is_replacement = True

    def __call__(self, x: Array, theta: Array) -> tuple[float, float]:
        seconds, slowdown, slow_worker = theta.tolist()
        if slowdown == 1:
            self._is_replacement = False
        if seconds:
            time.sleep(seconds * slowdown if self._is_replacement or self._name == slow_worker else seconds)
        return x[0], self._name


@dataclass(frozen=True)
class Delayed:
    """A model of a block of rows, as a slow simulator of one row. A repeated call takes as long as the first."""

    model: Callable[[Array, Array], Array]
    mean_seconds: float
    spread: float  # the standard deviation of the time's logarithm

    def __call__(self, x: Array, theta: Array) -> Array:
        chance = random.Random(x.tobytes() + theta.tobytes())
        time.sleep(self.mean_seconds * chance.lognormvariate(-(self.spread**2) / 2, self.spread))
        return self.model(x[None], theta)[0]
