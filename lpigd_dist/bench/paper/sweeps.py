"""The sweeps over n, p, d and eta, with each method's fitted exponent beside the predicted one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lpigd_dist.bench.paper.contest import BASELINES, METHODS, Limits, PaperContest, Reach
from lpigd_dist.bench.paper.problem import Cusped

# The bounds that carry a factor log(1 / epsilon). A growing grid's costs are a geometric series, which has none.
LOGARITHMIC = ("gd", "svrg", "lpi-gd", "lpi-nesterov")


@dataclass(frozen=True)
class SweepPoint:
    value: float  # of the swept variable
    case: Cusped
    epsilon: float


@dataclass(frozen=True)
class Plan:
    title: str
    variable: str
    points: list[SweepPoint]
    powers: tuple[float, float, float]  # n, p and 1 / epsilon, as powers of the variable

    def predicted(self, method: str) -> float | None:
        """Table 1 and Propositions 3 and 4: n for GD and SVRG, p / epsilon for SGD, its power d / (2 eta) for LPI."""
        n, p, accuracy = self.powers
        if method in BASELINES:
            return n if method in ("gd", "svrg") else p + accuracy
        case = self.points[0].case
        return None if method == "default" else (p + accuracy) * case.d / (2 * case.eta)


@dataclass(frozen=True)
class Curve:
    reaches: list[Reach | None]  # at each point; None where the limits came first
    exponent: float | None
    exponent_without_log: float | None  # after dividing by the bound's factor log(gap / epsilon), where it has one
    predicted: float | None


@dataclass(frozen=True)
class Sweep:
    title: str
    variable: str
    points: list[SweepPoint]
    curves: dict[str, Curve]

    def winner(self, index: int, among: Sequence[str]) -> tuple[float, str]:
        """The fewest calls at one point, and the method that made them."""
        reaches = {name: self.curves[name].reaches[index] for name in among}
        return min((reach.calls if reach else math.inf, name) for name, reach in reaches.items())


@dataclass(frozen=True)
class Extent:
    rows: Sequence[int]
    parameters: Sequence[int]
    epsilons: Sequence[float]  # of the sweeps over d and eta
    etas: Sequence[float]
    fixed_rows: int  # of the sweeps that do not vary n
    limits: Limits


FULL = Extent(
    rows=(1_000, 10_000, 100_000, 1_000_000),
    parameters=(4, 16, 64, 256),
    epsilons=(1e-2, 1e-3, 1e-4, 1e-5),
    etas=(1.5, 3.5, 5.5),
    fixed_rows=20_000,
    limits=Limits(seeds=2, rounds=1_500_000, calls=10**8),
)
QUICK = Extent(
    rows=(1_000, 5_000, 25_000),
    parameters=(4, 16, 64),
    epsilons=(1e-2, 1e-3, 1e-4),
    etas=(1.5, 3.5),
    fixed_rows=5_000,
    limits=Limits(seeds=2, rounds=150_000, calls=10**7),
)


def plans(extent: Extent) -> list[Plan]:
    def over_n(power: float, text: str) -> Plan:
        points = [SweepPoint(n, Cusped(n), n**-power) for n in extent.rows]
        return Plan(f"rows, epsilon = {text}", "n", points, (1, 0, power))

    def over_epsilon(case: Cusped) -> Plan:
        points = [SweepPoint(1 / epsilon, case, epsilon) for epsilon in extent.epsilons]
        return Plan(f"accuracy, d = {case.d}, eta = {case.eta:g}", "1/epsilon", points, (0, 0, 1))

    n, epsilon = extent.fixed_rows, extent.epsilons[1]
    widening = [SweepPoint(rows, Cusped(rows, p=round(rows**0.25)), rows**-0.5) for rows in extent.rows]
    over_p = [SweepPoint(p, Cusped(n, p=p), epsilon) for p in extent.parameters]
    return [
        over_n(0.5, "n^-1/2"),
        Plan("rows, epsilon = n^-1/2, p = n^1/4", "n", widening, (1, 0.25, 0.5)),
        over_n(1, "1/n"),
        Plan(f"parameters, epsilon = {epsilon:g}", "p", over_p, (0, 1, 0)),
        *(over_epsilon(Cusped(n, d=d)) for d in (1, 2, 3, 4)),
        *(over_epsilon(Cusped(n, eta=eta)) for eta in extent.etas),
    ]


def run_sweeps(chosen: Sequence[Plan], limits: Limits, say: Callable[[str], None]) -> list[Sweep]:
    goals: dict[Cusped, list[float]] = {}
    for point in (point for plan in chosen for point in plan.points):
        goals.setdefault(point.case, []).append(point.epsilon)
    reached: dict[tuple[Cusped, str], dict[float, Reach]] = {}
    for number, (case, epsilons) in enumerate(goals.items(), 1):
        say(f"Problem {number} of {len(goals)}: n = {case.n:,}, d = {case.d}, p = {case.p}, eta = {case.eta:g}")
        reached |= {(case, name): PaperContest(name, case, epsilons, limits).run() for name in METHODS}

    def curve(plan: Plan, name: str) -> Curve:
        return _curve(plan, name, [reached[point.case, name].get(point.epsilon) for point in plan.points])

    return [Sweep(p.title, p.variable, p.points, {name: curve(p, name) for name in METHODS}) for p in chosen]


def _curve(plan: Plan, method: str, reaches: list[Reach | None]) -> Curve:
    met = [(point, reach.calls) for point, reach in zip(plan.points, reaches, strict=True) if reach]
    if len(met) < 2:
        return Curve(reaches, None, None, plan.predicted(method))
    values, calls = np.log([point.value for point, _ in met]), np.log([calls for _, calls in met])
    factors = np.log([math.log(point.case.gap(np.zeros(point.case.p)) / point.epsilon) for point, _ in met])
    slopes = np.polyfit(values, np.column_stack([calls, calls - factors * (method in LOGARITHMIC)]), 1)[0]
    return Curve(reaches, float(slopes[0]), float(slopes[1]), plan.predicted(method))
