"""Where the oracle has worked and failed in one fit, across the solvers that it begins."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np

from lpigd_dist.calls import Array, Calls, Failure, Indices, Mask, Replies
from lpigd_dist.solver.asking import Asking
from lpigd_dist.solver.evaluations import failures_in
from lpigd_dist.solver.losses import LOSSES
from lpigd_dist.solver.losses.link import GradientReading, OutputLink, Reading
from lpigd_dist.solver.problem import Method, Problem
from lpigd_dist.solver.space import Space
from lpigd_dist.solver.surrogate.sites import Sites
from lpigd_dist.solver.trajectories import own_sites
from lpigd_dist.workers.gather import Gather, take_replies

Place = tuple[bytes, bytes]  # This is a call's x and its trajectory.

TESTING = "failed rows: a test of where the oracle fails"


class CallHistory:
    def __init__(self, problem: Problem, method: Method) -> None:
        self._problem, self._seed, self.space = problem, method.seed, Space(problem.parameters)
        self._reading: Reading = (
            GradientReading(self.space)
            if problem.y is None
            else OutputLink.of(LOSSES[method.loss], problem.transform, problem.y.shape[1])
        )
        self.for_solver: list[tuple[Calls, Replies]] = []  # These leave out the tests, whose sites are no nodes.
        self._rounds: list[tuple[Calls, Replies]] = []  # These are kept only where rows may be dropped.
        self.successes = 0
        self.failures: dict[tuple[Place, bytes], Failure] = {}  # The second key is theta.
        self.failed: list[Place] = []  # These are of the last round, as are the next.
        self.skipped: list[Place] = []
        self._worked: set[Place] = set()
        self._answers: dict[tuple[Place, bytes], tuple[int, int]] = {}  # This says where `_rounds` has a call.

    @cached_property
    def sites(self) -> Sites:
        return own_sites(self._problem, self._seed)

    def recall(self, earlier: Iterable[tuple[Calls, Replies]]) -> None:
        """Note where the calls of other fits have worked."""
        for calls, replies in earlier:
            failures = failures_in(self._problem, self._reading, calls, replies)
            self._worked.update(place for call, place in enumerate(_places(calls)) if call not in failures)

    def ask(self, calls: Calls) -> Asking[Replies]:
        """Where rows may be dropped, no call is made twice, and every call at a new place is made to its end."""
        thetas = [theta.tobytes() for theta in calls.thetas]
        keys = [(place, thetas[index]) for place, index in zip(_places(calls), calls.theta_index.tolist(), strict=True)]
        if self._problem.drops_failed_rows and not calls.repeat:
            needs_all = calls.needs_all and all(place in self._worked for place, _ in keys)
            replies = yield from self._once(replace(calls, needs_all=needs_all), keys)
        else:
            replies = yield calls
        may_begin_again = self._problem.drops_failed_rows or self._problem.population
        if may_begin_again and not calls.repeat and calls.reason != TESTING:
            self.for_solver.append((calls, replies))
        failures, self.failed, self.skipped = failures_in(self._problem, self._reading, calls, replies), [], []
        self._worked.update(place for call, (place, _) in enumerate(keys) if call not in failures)
        self.successes += len(calls) - len(failures)
        for call, failure in sorted(failures.items()):
            (self.skipped if failure.kind == "skipped" else self.failed).append(keys[call][0])
            if failure.kind != "skipped":
                self.failures[keys[call]] = failure
        return replies

    def _once(self, calls: Calls, keys: list[tuple[Place, bytes]]) -> Asking[Replies]:
        known = np.array([self._answers.get(key, (-1, -1)) for key in keys])
        if len(new := np.flatnonzero(known[:, 0] < 0)):
            rest = calls.take(new) if len(new) < len(calls) else calls
            replies = yield rest
            known[new] = np.column_stack([np.full(len(new), len(self._rounds)), np.arange(len(new))])
            skipped = {call for call, failure in replies.failures.items() if failure.kind == "skipped"}
            self._answers.update(
                {keys[i]: (len(self._rounds), call) for call, i in enumerate(new) if call not in skipped}
            )
            self._rounds.append((rest, replies))
        gather = Gather(calls, self._rounds[0][1].values.shape[1])
        for index in np.unique(known[:, 0]):
            served = np.flatnonzero(known[:, 0] == index)
            gather.put(served, take_replies(*self._rounds[index], known[served, 1]))
        return gather.replies()

    def failing(self, ids: Indices, theta: Array) -> Asking[Indices]:
        """Those of these sites at which the oracle fails with this theta."""
        if len(untried := ids[[self.failure(site, theta) is None for site in ids]] if len(ids) else ids):
            yield from self.ask(self._calls(untried, theta))
        return ids[[self.failure(site, theta) is not None for site in ids]] if len(ids) else ids

    def failure(self, site: int, theta: Array) -> Failure | None:
        return self.failures.get((self._site_places[site], theta.tobytes()))

    def has_worked(self, ids: Indices) -> Mask:
        return np.array([self._site_places[site] in self._worked for site in ids], bool)

    def suspects(self, places: Iterable[Place]) -> Indices:
        """The sites of these calls that have never worked. A run over shared steps stands for every site at its x."""
        found = set()
        for x, along in set(places) - self._worked:
            at_x = self._sites_at.get(x, [])
            found.update([site for site in at_x if self._site_places[site][1] == along] or at_x)
        ids = np.array(sorted(found), np.intp)
        return ids[~self.has_worked(ids)]

    def rows(self, ids: Indices) -> Mask:
        """(n,): the rows that these sites serve."""
        chosen = np.zeros(len(self.sites.rows), bool)
        chosen[self.sites.rows] = np.isin(self.sites.owners(self.sites.row_line), ids)
        return chosen

    def _calls(self, ids: Indices, theta: Array) -> Calls:
        sites = self.sites
        along = None if sites.along is None else tuple(sites.along[family] for family in sites.family[ids])
        return Calls(sites.x[ids], theta[None], np.zeros(len(ids), np.intp), along, reason=TESTING)

    @cached_property
    def _site_places(self) -> list[Place]:
        return _places(self._calls(np.arange(len(self.sites)), np.zeros(0)))

    @cached_property
    def _sites_at(self) -> dict[bytes, list[int]]:
        found: dict[bytes, list[int]] = {}
        for site, (x, _) in enumerate(self._site_places):
            found.setdefault(x, []).append(site)
        return found


def _places(calls: Calls) -> list[Place]:
    x, size = calls.x.tobytes(), calls.x.itemsize * calls.x.shape[1]
    return [(x[i * size : (i + 1) * size], calls.along[i].tobytes() if calls.along else b"") for i in range(len(calls))]
