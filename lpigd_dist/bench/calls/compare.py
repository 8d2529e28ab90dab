"""Calls, rounds and true error of each method on one problem."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from lpigd_dist.bench.calls.axes import Model
from lpigd_dist.bench.calls.baseline import StandIn, all_rows, fit_dfols, fit_scipy
from lpigd_dist.bench.calls.case import Case, Counter, solve
from lpigd_dist.bench.calls.judge import Optimum
from lpigd_dist.bench.calls.shortcuts import SHORTCUTS, Ladder, Rung
from lpigd_dist.calls import Array
from lpigd_dist.errors import LpigdError

# Each peer's method on all rows, and under each shortcut.
PEERS = {"scipy": {name: name for name in SHORTCUTS}, "dfols": {f"dfols+{name}": name for name in SHORTCUTS}}
METHODS = ("default", "grid", *(method for peer, shortcuts in PEERS.items() for method in (peer, *shortcuts)))
# Where DFO-LS stops, in each parameter's size, from the cheapest to its default.
LAST_RADII = 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-8
# Each point of a curve costs the judge one pass over all rows.
CURVE_POINTS = 8
# The ratio between a shortcut's sizes in each pass of the search. The first finds an answer soon; the rest better it.
PASSES = 2.0, 1.4, 1.15, 1.04
# A stand-in up to this many times larger than one that is enough may cost less, by needing fewer iterations.
LARGER = 1.3

PeerFit = Callable[[Counter, StandIn, Array], Array]  # from a start to the theta at which it stops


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
    curve: list[tuple[int, float]] = field(default_factory=list)  # calls and error: along the fit, or the best by size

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
        rows = all_rows(self.case, self.optimum.spread)
        for peer, shortcuts in PEERS.items():
            # The shortcuts save rows, which are not calls where one call gives a trajectory.
            wanted = [method for method in shortcuts if method in methods and self.case.problem.along is None]
            if peer not in methods and not wanted:
                continue
            outcome, fit = self._on_all_rows(peer, rows)
            if peer in methods:
                yield outcome
            for method in wanted:
                yield self._shortcut(method, SHORTCUTS[shortcuts[method]](rows, self._model_at_optimum(rows)), fit)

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

    def _settings(self, peer: str) -> dict[str, PeerFit]:
        """A peer's settings from the cheapest on, by the note that names them."""
        if peer == "dfols":
            return {f"rhoend {radius:g}": partial(fit_dfols, last_radius=radius) for radius in LAST_RADII}
        central = {"central differences": partial(fit_scipy, differences="3-point")} if self.case.loss is None else {}
        return {"": fit_scipy, **central}

    def _on_all_rows(self, peer: str, rows: StandIn) -> tuple[Outcome, PeerFit]:
        """The first setting that reaches the tolerance, else the nearest miss. The shortcuts get the same."""
        tried = []
        for note, fit in self._settings(peer).items():
            counter = Counter(self.case)
            outcome = self._judged(peer, counter, fit(counter, rows, self.case.start), note)
            tried.append((outcome, counter, fit))
            if outcome.status == "reached":
                break
        outcome, counter, fit = min(tried, key=lambda attempt: attempt[0].error or 0)
        return self._traced(outcome, counter), fit

    def _shortcut(self, name: str, ladders: Sequence[Ladder], fit: PeerFit) -> Outcome:
        """The cheapest fit that reaches the tolerance, else the nearest miss. The others' calls are not counted."""
        deadline, largest, remark = time.process_time() + self.seconds, np.inf, ""
        tried: list[Outcome] = []
        for rung in _coarse_to_fine(ladders):
            if rung.size > largest:
                continue
            if tried and time.process_time() > deadline:
                remark = "; out of time"
                break
            counter, smaller = Counter(self.case), rung.build()
            try:
                theta = fit(counter, smaller, self.case.start)
            except (ValueError, np.linalg.LinAlgError):
                continue  # The oracle has no value at a node that is not a row.
            tried.append(self._judged(name, counter, theta, f"{len(smaller.nodes):,} nodes"))
            if tried[-1].status == "reached":
                largest = min(largest, LARGER * rung.size)
        if not tried:
            return Outcome(self.case.name, name, 0, 0, None, None, "failed", "no size is feasible")
        front: list[Outcome] = []
        for outcome in sorted(tried, key=lambda outcome: (outcome.calls, outcome.error)):
            if not front or (front[-1].status != "reached" and (outcome.error or 0) < (front[-1].error or 0)):
                front.append(outcome)
        curve = [(outcome.calls, outcome.error or 0) for outcome in front]
        return replace(front[-1], note=front[-1].note + remark, curve=curve)

    def _model_at_optimum(self, rows: StandIn) -> Model:
        """Outputs in units of their noise, or gradients in units of their spread over the rows."""
        case, counter, theta = self.case, Counter(self.case), self.case.natural(self.optimum.z)
        if case.is_simulator:
            scale = np.sqrt(rows.weights.mean(axis=0))
            return np.errstate(all="ignore")(lambda x: scale * case.transformed(counter(x, theta)))
        spread = rows.gradients(counter, self.optimum.z).std(axis=0)
        return lambda x: counter(x, theta)[:, case.free] / np.where(spread > 0, spread, 1)

    def _judged(self, method: str, counter: Counter, theta: Array, note: str) -> Outcome:
        error = self.optimum.error(self.case, theta)
        status = "reached" if error <= self.tolerance else "missed"
        return Outcome(self.case.name, method, counter.calls, counter.rounds, error, None, status, note)

    def _traced(self, outcome: Outcome, counter: Counter) -> Outcome:
        path = counter.path[:: 1 + len(counter.path) // CURVE_POINTS]
        curve = [(calls, self.optimum.error(self.case, theta)) for calls, theta in path]
        return replace(outcome, curve=[*curve, (outcome.calls, outcome.error or 0)])


def _coarse_to_fine(ladders: Sequence[Ladder]) -> list[Rung]:
    """Each pass climbs all the ladders together, and adds the rungs that the passes before it stepped over."""
    order: list[Rung] = []
    for growth in PASSES:
        order += sorted((rung for ladder in ladders for rung in _thinned(ladder, growth)), key=lambda rung: rung.size)
    return list(dict.fromkeys(order))


def _thinned(ladder: Ladder, growth: float) -> Iterator[Rung]:
    least = 0.0
    for rung in ladder:
        if rung.size >= least or rung is ladder[-1]:
            least = growth * rung.size
            yield rung
