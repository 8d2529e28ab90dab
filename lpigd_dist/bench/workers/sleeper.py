"""The benchmarks' oracle, which only sleeps. sleeper.toml serves it."""

import secrets
import time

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
