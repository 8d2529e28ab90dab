"""The calls that each method needs to reach F - F* <= epsilon, at its best setting in hindsight.

Every method is the product's own solver under another `Method`, and every call that it asks for is counted.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from lpigd_dist.bench.paper.problem import L1, MU, Cusped
from lpigd_dist.calls import Array, Calls
from lpigd_dist.solver.driver import Solver
from lpigd_dist.solver.problem import Method, Problem

BASELINES = ("gd", "sgd", "minibatch", "svrg")
METHODS = (*BASELINES, "lpi-gd", "lpi-nesterov", "lpi-growing", "default")

DESCENT_STEPS = (1 / L1, 2 / (L1 + MU))  # the textbook's, and the best for a quadratic
DESCENT_ITERATIONS = 150  # at sigma = 10 these shrink the gap by 1e7 even at the textbook's rate
GRID_GROWTH = 1.2  # between the grids tried
MOST_NODES = 1_000_000
ENDLESS = 10**12  # iterations: a stochastic method is stopped from outside


@dataclass(frozen=True)
class Limits:
    seeds: int  # a stochastic method's gap is the mean over these, as its bounds are in expectation
    rounds: int
    calls: int


@dataclass(frozen=True)
class Reach:
    calls: int
    rounds: int
    setting: str


@dataclass(frozen=True)
class Standing:
    calls: int
    rounds: int
    theta: Array


def standings(case: Cusped, problem: Problem, method: Method) -> Iterator[Standing]:
    """One fit's cost so far at each accepted theta."""
    steps, calls, rounds, replies = Solver(problem, method).steps(), 0, 0, None
    while True:
        try:
            asked = steps.send(replies)
        except StopIteration:
            return
        if isinstance(asked, Calls):
            calls, rounds, replies = calls + len(asked), rounds + 1, case.answer(asked)
        else:
            replies = None
            yield Standing(calls, rounds, asked.theta)


def fixed_grid(case: Cusped, points: int) -> Method:
    """Algorithm 1 with l = ceil(eta) - 1 and, as in (27), h in proportion to 1/m."""
    degree = math.ceil(case.eta) - 1
    return Method(
        nodes="grid",
        optimizer="gd",
        points=points,
        degree=degree,
        bandwidth=min((degree + 2) / (2 * points), 0.5),
        step=1 / L1,
        iterations=DESCENT_ITERATIONS,
    )


class Contest:
    """One problem and several goals, which share runs wherever a method does not need to know its goal."""

    def __init__(self, case: Cusped, epsilons: Sequence[float], limits: Limits) -> None:
        self.case, self.problem, self.epsilons, self.limits = case, case.problem(), epsilons, limits

    def run(self, name: str) -> dict[float, Reach]:
        """The best reach of each goal that was met within the limits."""
        best: dict[float, Reach] = {}
        if name in BASELINES:
            for method in self._baselines(name):
                self._try(method, self.epsilons, best, seeds=1 if name == "gd" else self.limits.seeds)
        elif name in ("lpi-gd", "lpi-nesterov"):
            self._try_grids(name, best)
        else:
            for epsilon in self.epsilons:
                for method in self._self_tuning(name):
                    self._try(replace(method, epsilon=epsilon), [epsilon], best)
        return best

    def _baselines(self, name: str) -> list[Method]:
        """The textbook's setting first. SGD's step t is 1 / (1 / step + mu t)."""
        base = Method(nodes="all", step=1 / L1, mu=MU, iterations=ENDLESS)
        if name == "gd":
            return [replace(base, optimizer="gd", step=step, iterations=DESCENT_ITERATIONS) for step in DESCENT_STEPS]
        if name == "sgd":
            return [replace(base, optimizer="sgd", mu=mu) for mu in (MU, MU / 2, 2 * MU)]
        if name == "minibatch":
            return [replace(base, optimizer="minibatch", batch=b, mu=mu) for b in (64, 8) for mu in (MU, MU / 2)]
        return [replace(base, optimizer="svrg", step=share / L1) for share in (0.1, 0.02, 0.5)]

    def _self_tuning(self, name: str) -> list[Method]:
        if name == "default":
            return [Method()]
        degree = math.ceil(self.case.eta) - 1
        return [Method(nodes="grid", optimizer="gd", degree=degree, step=step, mu=MU) for step in DESCENT_STEPS]

    def _try_grids(self, name: str, best: dict[float, Reach]) -> None:
        points = math.ceil(self.case.eta) + 1
        while len(best) < len(self.epsilons) and points**self.case.d <= MOST_NODES:
            method, before = fixed_grid(self.case, points), len(best)
            if name == "lpi-nesterov":
                method = replace(method, optimizer="nesterov", mu=MU)
            self._try(method, self.epsilons, best)
            if name == "lpi-gd" and len(best) > before:  # the step changes how soon a goal is met, not whether
                self._try(replace(method, step=DESCENT_STEPS[1]), self.epsilons, best)
            points = math.ceil(GRID_GROWTH * points)

    def _try(self, method: Method, goals: Sequence[float], best: dict[float, Reach], seeds: int = 1) -> None:
        """Run until no goal can be met in fewer calls than `best` holds."""
        runs = [standings(self.case, self.problem, replace(method, seed=seed)) for seed in range(seeds)]
        for together in zip(*runs, strict=False):
            calls, rounds = together[0].calls, together[0].rounds
            goals = [goal for goal in goals if goal not in best or calls < best[goal].calls]
            if not goals or calls > self.limits.calls or rounds > self.limits.rounds:
                return
            gap = np.mean([self.case.gap(standing.theta) for standing in together])
            best |= {goal: Reach(calls, rounds, _describe(method)) for goal in goals if gap <= goal}


def _describe(method: Method) -> str:
    chosen = {field.name: getattr(method, field.name) for field in fields(method)}
    shown = ("points", "degree", "bandwidth", "step", "mu", "batch")
    return ", ".join(f"{key} = {chosen[key]:.4g}" for key in shown if chosen[key] is not None)
