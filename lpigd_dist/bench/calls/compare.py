"""Calls, rounds and true error of each method on one problem."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from lpigd_dist.bench.calls.baseline import StandIn, all_rows, fit_scipy
from lpigd_dist.bench.calls.case import Case, Counter, solve
from lpigd_dist.bench.calls.judge import Optimum
from lpigd_dist.bench.calls.shortcuts import SHORTCUTS
from lpigd_dist.calls import Array
from lpigd_dist.errors import LpigdError

METHODS = ("default", "grid", "scipy", *SHORTCUTS)
# Each point of a curve costs the judge one pass over all rows.
CURVE_POINTS = 8


@dataclass(frozen=True)
class Outcome:
    problem: str
    method: str
    calls: int
    rounds: int
    error: float | None  # None where the method gave no answer
    estimate: float | None = None  # what our solver claims
    status: str = ""
    note: str = ""
    curve: list[tuple[int, float]] = field(default_factory=list)  # calls and error: along the fit, or for each size

    def __str__(self) -> str:
        error = "" if self.error is None else f", {self.error:.2g} away"
        return f"{self.problem}, {self.method}: {self.status} in {self.calls:,} calls and {self.rounds:,} rounds{error}"


@dataclass(frozen=True)
class Contest:
    """One problem, and the terms on which every method meets it."""

    case: Case
    optimum: Optimum
    tolerance: float
    width: int
    seconds: float = np.inf  # CPU time for the grid, and for each shortcut's search for its size

    def run(self, methods: Sequence[str]) -> Iterator[Outcome]:
        if "default" in methods:
            yield self._ours("default")
        if "grid" in methods:
            yield self._ours("grid")
        if set(methods) <= {"default", "grid"}:
            return
        rows = all_rows(self.case, self.optimum.spread)
        scipy, differences = self._scipy(rows)
        if "scipy" in methods:
            yield scipy
        for name in SHORTCUTS:
            if name in methods:
                yield self._shortcut(name, rows, differences)

    def _ours(self, name: str) -> Outcome:
        counter, method = Counter(self.case), replace(self.case.method, tolerance=self.tolerance)
        try:
            if name == "grid":
                solution = solve(counter, replace(method, nodes="grid"), self.width, self.seconds)
            else:
                solution = solve(counter, method, self.width)
        except LpigdError as error:
            return Outcome(self.case.name, name, counter.calls, counter.rounds, None, None, "failed", str(error))
        outcome = self._judged(name, counter, solution.theta, f"{len(solution.nodes):,} nodes")
        return self._traced(replace(outcome, estimate=solution.error_estimate, status=solution.status), counter)

    def _scipy(self, rows: StandIn) -> tuple[Outcome, str]:
        """SciPy's default differences, or central ones where those miss the tolerance. The shortcuts get the same."""
        tried = []
        for differences in ("2-point", "3-point") if self.case.loss is None else ("2-point",):
            counter = Counter(self.case)
            theta = fit_scipy(counter, rows, self.case.start, differences)
            outcome = self._judged("scipy", counter, theta, "central differences" * (differences == "3-point"))
            tried.append((outcome, counter, differences))
            if outcome.status == "reached":
                break
        outcome, counter, differences = min(tried, key=lambda attempt: attempt[0].error or 0)
        return self._traced(outcome, counter), differences

    def _shortcut(self, name: str, rows: StandIn, differences: str) -> Outcome:
        """The smallest size that reaches the tolerance, else the nearest miss. Other sizes' calls are not counted."""
        deadline, tried = time.process_time() + self.seconds, []
        for smaller in SHORTCUTS[name](rows):
            counter = Counter(self.case)
            try:
                theta = fit_scipy(counter, smaller, self.case.start, differences)
            except (ValueError, np.linalg.LinAlgError):
                continue  # The oracle has no value at a node that is not a row.
            tried.append(self._judged(name, counter, theta, f"{len(smaller.nodes):,} nodes"))
            if tried[-1].status == "reached" or time.process_time() > deadline:
                break
        if not tried:
            return Outcome(self.case.name, name, 0, 0, None, None, "failed", "no size is feasible")
        best = min(tried, key=lambda outcome: outcome.error or 0)
        if best.status != "reached" and time.process_time() > deadline:
            best = replace(best, note=f"{best.note}; out of time at {tried[-1].note}")
        return replace(best, curve=sorted((outcome.calls, outcome.error or 0) for outcome in tried))

    def _judged(self, method: str, counter: Counter, theta: Array, note: str) -> Outcome:
        error = self.optimum.error(self.case, theta)
        status = "reached" if error <= self.tolerance else "missed"
        return Outcome(self.case.name, method, counter.calls, counter.rounds, error, None, status, note)

    def _traced(self, outcome: Outcome, counter: Counter) -> Outcome:
        path = counter.path[:: 1 + len(counter.path) // CURVE_POINTS]
        curve = [(calls, self.optimum.error(self.case, theta)) for calls, theta in path]
        return replace(outcome, curve=[*curve, (outcome.calls, outcome.error or 0)])
