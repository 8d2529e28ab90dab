"""A solver that names the rows at which the oracle fails, or begins again without them.

Under `failed_rows = "drop"`, a row is set aside if it has never worked, and fails both at the start and at the present
theta, while other rows work. After the fit it is tried at the answer, where it may come back, and far to either side.
Every choice follows from the replies alone, so a resumed fit replays them.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain

import numpy as np
import scipy

from lpigd_dist.calls import Array, Calls, Indices, Replies
from lpigd_dist.errors import OracleError
from lpigd_dist.failed_rows.history import CallHistory
from lpigd_dist.shards import ShardRunner
from lpigd_dist.solver.asking import Asking
from lpigd_dist.solver.driver import Solver, Steps
from lpigd_dist.solver.evaluations import EvaluationFailed, describe_failure
from lpigd_dist.solver.problem import Method, Problem, Solution
from lpigd_dist.solver.space import ParameterSizes
from lpigd_dist.solver.surrogate.sites import EMPTY
from lpigd_dist.text import counted

ALL_TRIED = 1000  # Once a site has failed, a table of no more sites is tried whole, which makes the list complete.
NEIGHBOURS = 8  # In a larger one, the search for more failures begins with this many sites near the first.
FIRST_TRIED = 32  # An oracle that works at none of this many sites, drawn at random, fails everywhere.
FAR, FAR_TRIED = 0.5, 100  # A far theta lies this share of each parameter's size away, and is tried at so many sites.
# An error waits for the rest of its round, up to this many sites, unless the first few show that nothing works.
MOST_NAMED, FIRST_NAMED = 200, 2
NUDGE = 1e-9  # This share of a parameter's size makes a new call that works wherever the old one did.


class RowDroppingSolver:
    """It is used as a `Solver` is."""

    def __init__(
        self,
        problem: Problem,
        method: Method,
        width: int = 1,
        shards: ShardRunner | None = None,
        earlier: Iterable[tuple[Calls, Replies]] = (),
        paths: Iterable[tuple[Array, Array]] = (),
    ) -> None:
        self._problem, self._method, self._width, self._shards = problem, method, width, shards
        self._earlier = earlier
        self._solver = self._new_solver(problem, earlier, paths)
        self._kept = np.ones(len(problem.x), bool)
        self._history = CallHistory(problem, method)
        self._start = self._begun = self._theta = self._history.space.theta(self._history.space.start)
        self._dropped, self._nudges = EMPTY, 0

    def steps(self) -> Steps:
        if self._problem.drops_failed_rows:
            self._history.recall(self._earlier)
        while True:
            dropped = self._dropped
            try:
                yield from self._search()
            except EvaluationFailed as error:
                if np.array_equal(self._begun, self._start):
                    error.args = (f"{error}{(yield from self._advice(error.theta))}",)
                    raise
                self._theta = self._start  # A step before the last beginning may have gone too far.
            else:
                if self._dropped is dropped and not (yield from self._review()):
                    return
            self._begin_again()

    def set_tolerance(self, tolerance: float) -> None:
        self._method = replace(self._method, tolerance=tolerance)
        self._solver.set_tolerance(tolerance)

    def solution(self) -> Solution:
        """A dropped row's fitted values are NaN."""
        solution, kept = self._solver.solution(), self._kept
        if kept.all():
            return solution
        fitted, rows = solution.fitted, self._numbers(np.flatnonzero(~kept))
        if fitted is not None:
            fitted = np.full((len(kept), fitted.shape[1]), np.nan)
            fitted[kept] = solution.fitted
        warning = f"Dropped {len(rows):,} of {len(kept):,} rows at which the oracle always failed: {_listed(rows, 20)}."
        if not self._history.has_worked(np.setdiff1d(np.arange(len(self._history.sites)), self._dropped)).all():
            warning += " Rows at which it was never called are kept."
        return replace(solution, fitted=fitted, failed_rows=tuple(rows), warnings=(warning, *solution.warnings))

    def _begin_again(self) -> None:
        kept, earlier = ~self._history.rows(self._dropped), chain(self._earlier, self._history.for_solver[:])
        problem = self._problem.with_rows(kept).started_at(self._theta)
        # A path that ends here has the new solver take over the nodes that have worked.
        paths = [(self._theta, self._theta)]
        self._solver = self._new_solver(problem, earlier, paths)
        self._kept, self._begun = kept, self._theta

    def _new_solver(
        self, problem: Problem, earlier: Iterable[tuple[Calls, Replies]], paths: Iterable[tuple[Array, Array]]
    ) -> Solver:
        return Solver(problem, self._method, self._width, self._shards, earlier, paths)

    def _search(self) -> Steps:
        """Pass on the solver's steps until it ends, or until more rows are set aside."""
        steps, history, replies = self._solver.steps(), self._history, None
        while True:
            try:
                asked = steps.send(replies)
            except StopIteration:
                return
            if not isinstance(asked, Calls):
                self._theta, replies = asked.theta, (yield asked)
                continue
            successes = history.successes
            replies = yield from history.ask(asked)
            suspects = history.suspects(history.failed) if self._problem.drops_failed_rows else EMPTY
            if (yield from self._set_aside(suspects, successes)):
                return

    def _set_aside(self, ids: Indices, successes: int) -> Asking[bool]:
        """Test these sites, and look for more that fail. The history had so many `successes` before they were met."""
        history, before, least = self._history, self._dropped, NEIGHBOURS
        while len(ids):
            for theta in self._theta, self._start:
                ids = yield from history.failing(ids, theta)
            if not len(ids):
                break
            if history.successes == successes and not (yield from self._works_somewhere()):
                raise self._error(ids[0], self._start, "It fails at every row that was tried, so none is dropped.")
            self._dropped, successes = np.union1d(self._dropped, ids), history.successes
            # The search grows while most of its sites fail, and otherwise dies out.
            ids, least = self._untried_near(ids, max(least, 2 * len(ids))), 0
        return self._dropped is not before

    def _works_somewhere(self) -> Asking[bool]:
        """It must work now, since a lost licence would otherwise pass for a fault of every new row."""
        history, space = self._history, self._history.space
        ids = np.arange(len(history.sites))
        if len(worked := ids[history.has_worked(ids)]):
            self._nudges += 1
            ids, theta = worked[:FIRST_NAMED], self._moved(self._theta, NUDGE * self._nudges, space.room)
        else:
            ids, theta = ids[:FIRST_TRIED], self._theta
        return len((yield from history.failing(ids, theta))) < len(ids)

    def _untried_near(self, failed: Indices, count: int) -> Indices:
        """Failures tend to fill a region, which this covers in a few rounds of growing size."""
        sites = self._history.sites
        ids = np.setdiff1d(np.arange(len(sites)), self._dropped)
        ids = ids[~self._history.has_worked(ids)]
        # Scattered failures may spoil one beginning after another. Trying all sites then at most doubles the cost.
        if len(sites) <= ALL_TRIED or len(ids) <= self._history.successes or not sites.x.size:
            return ids
        x = sites.x / (np.ptp(sites.x, axis=0) + 1e-300)
        distances, _ = scipy.spatial.KDTree(x[failed]).query(x[ids])
        return np.sort(ids[np.argsort(distances, kind="stable")[:count]])

    def _review(self) -> Asking[bool]:
        """Try the rows that were set aside at other thetas. True if some work at the answer, and so come back."""
        if not len(before := self._dropped):
            return False
        history, self._theta = self._history, self._solver.solution().theta
        self._dropped = yield from history.failing(before, self._theta)
        if len(self._dropped) < len(before):
            return True
        for share in FAR, -FAR:
            far, tried = self._moved(self._theta, share, np.ones_like), before[:FAR_TRIED]
            if len(working := np.setdiff1d(tried, (yield from history.failing(tried, far)))):
                rows = _listed(self._numbers(np.flatnonzero(history.rows(working))))
                raise self._error(
                    working[0],
                    self._theta,
                    f"It works for {rows} at theta = {far.tolist()}, and only rows that always fail are dropped. "
                    "Mend the oracle, set bounds within which it works, or leave the rows out with `where`.",
                )
        return False

    def _moved(self, theta: Array, share: float, direction: Callable[[Array], Array]) -> Array:
        space = self._history.space
        z = space.find(theta)
        assert z is not None
        move = share * np.sign(direction(z)) * ParameterSizes.of(space, z).at(z)
        return space.theta(np.clip(z + move, space.low, space.high))

    def _advice(self, theta: Array) -> Asking[str]:
        """What to add to the error of a call that has failed with this theta."""
        history = self._history
        if len(history.sites) == 1:
            return ""
        if self._problem.drops_failed_rows:
            return "\nNo row is dropped for this: only rows that fail at every theta are."
        met, skipped = history.suspects(place for place, _ in history.failures), history.suspects(history.skipped)
        if not history.successes:
            yield from history.failing(skipped[:FIRST_NAMED], theta)
        if history.successes:
            yield from history.failing(np.concatenate([met, np.setdiff1d(skipped, met)])[:MOST_NAMED], theta)
        failed = [site for site in range(len(history.sites)) if history.failure(site, theta)]
        if not (rows := self._numbers(np.flatnonzero(history.rows(np.array(failed, np.intp))))):
            return ""
        return (
            f"\nWith this theta it failed at {_listed(rows)}{'' if history.successes else ', and worked at none'}. "
            'To leave out rows at which it always fails, set failed_rows = "drop" in [data].'
        )

    def _error(self, site: int, theta: Array, advice: str) -> OracleError:
        failure, sites = self._history.failure(site, theta), self._history.sites
        assert failure
        return OracleError(f"{describe_failure(self._problem, sites, site, theta, failure)}\n{advice}")

    def _numbers(self, rows: Indices) -> list[int]:
        return (rows if self._problem.row_numbers is None else self._problem.row_numbers[rows]).tolist()


def _listed(rows: list[int], most: int = MOST_NAMED) -> str:
    rest = f" and {counted(len(rows) - most, 'other')}" if len(rows) > most else ""
    return f"row{'s' * (len(rows) > 1)} {', '.join(map(str, rows[:most]))}{rest}"
