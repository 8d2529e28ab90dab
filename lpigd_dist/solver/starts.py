"""Several searches in the same rounds, until it is clear which has found the best minimum."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import scipy

from lpigd_dist.calls import Array, Calls, Replies
from lpigd_dist.errors import OracleError
from lpigd_dist.interpolation.sites import EMPTY
from lpigd_dist.solver import goal
from lpigd_dist.solver.caller import Asking, Outcome
from lpigd_dist.solver.search import Ending, Run, Search, Standing
from lpigd_dist.solver.setting import Setting

ROUGH = 2.0  # standard errors from its minimum at which a search's loss can be compared
MOST_STEPS = 60  # for a search to get there
TIE = 2.0  # of log-likelihood: minima that differ by less fit equally well
CLOSER, MOST_COMPARISONS = 0.25, 20  # the share of the values' error that one comparison leaves to the next
UNBOUNDED_REACH = 2.0  # of a parameter's size, on a side that has no bound


def draw_starts(setting: Setting) -> Array:
    """The job's start, then a Latin hypercube within the bounds."""
    space = setting.space
    reach = UNBOUNDED_REACH * space.sizes(space.start)
    low = np.where(np.isfinite(space.low), space.low, space.start - reach)
    high = np.where(np.isfinite(space.high), space.high, space.start + reach)
    cube = scipy.stats.qmc.LatinHypercube(len(space), seed=setting.method.seed).random(setting.method.starts - 1)
    return np.array([space.start, *map(space.snapped, low + cube * (high - low))])


def race(searches: list[Search], runs: list[Run]) -> Asking[tuple[int, Ending | None]]:
    """The best search, and its ending if it has already ended. The others are left where they are."""
    outcomes = yield from _alongside({index: _approach(searches[index], run) for index, run in enumerate(runs)})
    if all(isinstance(outcome, OracleError) for outcome in outcomes.values()):
        raise cast(OracleError, outcomes[0])
    endings = {index: outcome for index, outcome in outcomes.items() if not isinstance(outcome, OracleError)}
    left = {index: searches[index] for index in sorted(endings)}
    yield from _alongside({index: search.look() for index, search in left.items() if search.nodes.widen()})
    for _ in range(MOST_COMPARISONS):
        rivals = _too_close_to_call(left)
        shared = np.unique(np.concatenate([EMPTY, *(search.nodes.refine_loss(CLOSER) for search in rivals.values())]))
        if not len(shared):
            break
        for search in rivals.values():
            search.nodes.adopt(shared)
        looks = yield from _alongside({index: search.look() for index, search in rivals.items()})
        failed = [index for index, look in looks.items() if isinstance(look, OracleError)]
        if len(failed) == len(left):
            raise cast(OracleError, looks[failed[0]])
        left = {index: search for index, search in left.items() if index not in failed}
    best = min(left, key=lambda index: misfit(left[index]))
    return best, endings[best]


def misfit(search: Search) -> float:
    """Minus the log-likelihood at its answer, with the price of the estimated scale, to compare searches by."""
    standing = search.standing
    if standing is None or (survey := standing.survey).reducer is None or survey.sums.tally is None:
        return np.inf
    loss = survey.loss - survey.quadratic.decrease(standing.z - survey.z)
    return (loss + float(survey.sums.tally.count @ np.log(survey.reducer.scale))) / survey.doubt.share


def _approach(search: Search, run: Run) -> Asking[Ending | None]:
    """Run a search until its loss can be compared."""
    replies = None
    while True:
        try:
            step = run.send(replies)
        except StopIteration as end:
            return cast(Ending, end.value)
        if isinstance(step, Standing) and (
            step.error <= max(ROUGH, goal.tolerance(search.surveyor)) or search.steps >= MOST_STEPS
        ):
            return None
        replies = (yield step) if isinstance(step, Calls) else None


def _too_close_to_call(searches: dict[int, Search]) -> dict[int, Search]:
    """One search at each minimum that may be the lowest, for all that the nodes can tell. None if that is clear."""
    ranked = sorted(searches, key=lambda index: misfit(searches[index]))
    rivals: dict[int, Search] = {ranked[0]: (best := searches[ranked[0]])}
    for index in ranked[1:]:
        survey = searches[index].surveyor.survey
        doubt = survey.doubt.loss + best.surveyor.survey.doubt.loss
        apart = all(
            rival.surveyor.survey.quadratic.length(survey.z - rival.surveyor.survey.z) > 2 * ROUGH
            for rival in rivals.values()
        )
        if apart and doubt > max(misfit(searches[index]) - misfit(best), TIE):
            rivals[index] = searches[index]
    return rivals if len(rivals) > 1 else {}


def _alongside(askings: Mapping[int, Asking[Outcome]]) -> Asking[dict[int, Outcome | OracleError]]:
    """Run them all in the same rounds."""
    outcomes: dict[int, Outcome | OracleError] = {}
    replies: dict[int, Any] = dict.fromkeys(askings)
    while replies:
        asked = {}
        for index, reply in replies.items():
            try:
                asked[index] = askings[index].send(reply)
            except StopIteration as end:
                outcomes[index] = end.value
            except OracleError as error:
                outcomes[index] = error
        replies = dict(zip(asked, (yield from _together(list(asked.values()))), strict=True)) if asked else {}
    return outcomes


def _together(rounds: list[Calls]) -> Asking[list[Replies]]:
    first_theta = np.cumsum([0, *(len(calls.thetas) for calls in rounds)])
    joined = Calls(
        np.vstack([calls.x for calls in rounds]),
        np.vstack([calls.thetas for calls in rounds]),
        np.concatenate([calls.theta_index + first for calls, first in zip(rounds, first_theta, strict=False)]),
        None if rounds[0].along is None else tuple(steps for calls in rounds for steps in calls.along or ()),
    )
    replies, parts, start = (yield joined), [], 0
    for calls in rounds:
        stop = start + len(calls)
        lines = slice(*joined.offsets[[start, stop]])
        failures = {call - start: failure for call, failure in replies.failures.items() if start <= call < stop}
        parts.append(
            Replies(replies.values[lines], None if replies.jacobians is None else replies.jacobians[lines], failures)
        )
        start = stop
    return parts
