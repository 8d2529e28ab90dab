"""The calls that each method needs to reach F - F* <= epsilon, at its best setting in hindsight.

Every method is the product's own solver under another `Method`, and every call that it asks for is counted. A goal is
reached with the calls made before the method first asks about, or accepts, a theta that meets it.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from lpigd_dist.bench.paper.problem import L1, MU, Cusped
from lpigd_dist.calls import Array, Calls
from lpigd_dist.solver.driver import Solver
from lpigd_dist.solver.grid.surrogate import SENSIBLE_NODES
from lpigd_dist.solver.problem import Iteration, Method

BASELINES = ("gd", "sgd", "minibatch", "svrg")
FIXED_GRIDS = ("lpi-gd", "lpi-nesterov")
METHODS = (*BASELINES, *FIXED_GRIDS, "lpi-growing", "default")

DESCENT_STEPS = (1 / L1, 2 / (L1 + MU))  # the textbook's, and the best for a quadratic
DESCENT_ITERATIONS = 100  # at sigma = 10 these shrink the gap by 1e9
ENDLESS = 10**12  # iterations, for a method that is stopped from outside
GRID_GROWTH = 1.15  # between the grids tried
TUNING_ROWS, TUNING_ROUNDS = 20_000, 3_000  # settings are compared within these, and the best runs on
SELF_TUNING_ROUNDS = 500  # ten times what the problems need; these rounds cost the coordinator most
CHECK_SPACING = 1.03  # the rounds grow by this factor between looks at the gap
HOLD = 1.5  # a stochastic method must stay within a goal while its rounds grow by this factor: no lucky dip counts


@dataclass(frozen=True)
class Limits:
    seeds: int  # a stochastic method's gap is the mean over these, as its bounds are in expectation
    rounds: int
    calls: int


@dataclass(frozen=True)
class Reach:
    calls: int
    rounds: int
    method: Method


def run_solver(case: Cusped, method: Method) -> Iterator[Calls | Iteration]:
    """Each round before it is answered, and each accepted theta."""
    steps, replies = Solver(case.problem, method).steps(), None
    while True:
        try:
            step = steps.send(replies)
        except StopIteration:
            return
        yield step
        replies = case.answer(step) if isinstance(step, Calls) else None


def _progress(case: Cusped, method: Method) -> Iterator[tuple[int, int, Array]]:
    """Calls and rounds so far, and the theta that they led to."""
    calls = rounds = due = 0
    for step in run_solver(case, method):
        if isinstance(step, Iteration):
            if method.iterations is None:
                yield calls, rounds, step.theta
            continue
        if rounds >= due and method.iterations is not None:
            due = math.ceil(CHECK_SPACING * rounds)
            yield calls, rounds, step.thetas[0]
        calls, rounds = calls + len(step), rounds + 1


def algorithm_1(case: Cusped, points: int) -> Method:
    """With l = ceil(eta) - 1. The bandwidth is left to the product, which takes it in proportion to 1/m as in (27)."""
    degree = math.ceil(case.eta) - 1
    return Method(
        nodes="grid", optimizer="gd", points=points, degree=degree, step=1 / L1, iterations=DESCENT_ITERATIONS
    )


def _baselines(name: str) -> list[Method]:
    """The textbook's setting first. SGD's step t is 1 / (1 / step + mu t)."""
    exact = Method(nodes="all", step=1 / L1, mu=MU, iterations=ENDLESS)
    if name == "gd":
        return [replace(exact, optimizer="gd", step=step) for step in DESCENT_STEPS]
    if name == "svrg":
        return [replace(exact, optimizer="svrg", step=share / L1) for share in (0.1, 0.02, 0.5)]
    # The nodes only watch SGD, so a single one keeps their calls out of its count.
    watched = replace(exact, nodes="grid", points=1, degree=0)
    if name == "sgd":
        return [replace(watched, optimizer="sgd", mu=mu) for mu in (MU, MU / 2, 2 * MU)]
    return [replace(watched, optimizer="minibatch", batch=batch, mu=mu) for batch in (64, 8) for mu in (MU, 2 * MU)]


@dataclass
class PaperContest:
    """One method on one problem. Its goals share runs wherever the method does not need to know them."""

    name: str
    case: Cusped
    goals: Sequence[float]
    limits: Limits
    best: dict[float, Reach] = field(default_factory=dict)  # of the goals that were met within the limits

    def run(self) -> dict[float, Reach]:
        if self.name not in (*BASELINES, *FIXED_GRIDS):
            growing = replace(algorithm_1(self.case, 0), points=None, iterations=None, mu=MU)
            methods = [Method()] if self.name == "default" else [replace(growing, step=s) for s in DESCENT_STEPS]
            self.limits = replace(self.limits, rounds=SELF_TUNING_ROUNDS)
            for goal, method in itertools.product(self.goals, methods):
                self._try(replace(method, epsilon=goal), [goal])
            return self.best
        case = self.case if self.case.n <= TUNING_ROWS else replace(self.case, n=TUNING_ROWS)
        tuned = PaperContest(self.name, case, self.goals, replace(self.limits, rounds=TUNING_ROUNDS))._tune()
        self.best = dict(tuned) if case is self.case else {}
        for goal in sorted(set(self.goals) - set(self.best)):
            if self.name in FIXED_GRIDS and goal in tuned:
                self._try_grids(tuned[goal].method, goal)
            elif self.name in BASELINES and goal not in self.best:
                self._try(tuned[min(tuned)].method if tuned else _baselines(self.name)[0], self.goals)
        return self.best

    def _tune(self) -> dict[float, Reach]:
        if self.name in BASELINES:
            for method in _baselines(self.name):
                self._try(method, self.goals)
            return self.best
        first = algorithm_1(self.case, math.ceil(self.case.eta) + 1)
        self._try_grids(
            first if self.name == "lpi-gd" else replace(first, optimizer="nesterov", mu=MU), min(self.goals)
        )
        if self.name == "lpi-gd":  # the step changes how soon a goal is met, not whether
            for method in dict.fromkeys(reach.method for reach in self.best.values()):
                self._try(replace(method, step=DESCENT_STEPS[1]), self.goals)
        return self.best

    def _try_grids(self, method: Method, goal: float) -> None:
        """From this method's grid to the first that meets the goal."""
        points = method.points or 1
        while points**self.case.d <= SENSIBLE_NODES:
            self._try(replace(method, points=points), self.goals)
            if goal in self.best:
                return
            points = math.ceil(GRID_GROWTH * points)

    def _try(self, method: Method, goals: Sequence[float]) -> None:
        """Run until no goal can be met in fewer calls than the best so far."""
        seeds, hold = (self.limits.seeds, HOLD) if method.optimizer in BASELINES[1:] else (1, 1.0)
        met: dict[float, Reach] = {}
        for together in zip(*(_progress(self.case, replace(method, seed=s)) for s in range(seeds)), strict=False):
            calls, rounds = round(np.mean([calls for calls, _, _ in together])), together[0][1]
            if calls > self.limits.calls or rounds > self.limits.rounds:
                return
            gap = np.mean([self.case.gap(theta) for _, _, theta in together])
            now = Reach(calls, rounds, method)
            met = {goal: met.get(goal, now) for goal in goals if gap <= goal}
            for goal, reach in met.items():
                if rounds >= hold * reach.rounds and self._beats(goal, reach):
                    self.best[goal] = reach
            goals = [goal for goal in goals if self._beats(goal, met.get(goal, now))]
            if not goals:
                return

    def _beats(self, goal: float, reach: Reach) -> bool:
        return goal not in self.best or reach.calls < self.best[goal].calls
