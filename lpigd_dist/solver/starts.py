"""Several searches in the same rounds, until it is clear which has found the best minimum."""

import numpy as np
import scipy

from lpigd_dist.calls import Array, Calls, Replies
from lpigd_dist.errors import OracleError
from lpigd_dist.solver.caller import Asking
from lpigd_dist.solver.search import Ending, Run, Search, Standing
from lpigd_dist.solver.setting import Setting

ROUGH = 2.0  # standard errors from its minimum at which a search's loss can be compared
MOST_STEPS = 60  # for a search to get there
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
    endings: dict[int, Ending] = {}
    errors: dict[int, OracleError] = {}
    replies: dict[int, Replies | None] = dict.fromkeys(range(len(runs)))
    while replies:
        asked = {}
        for index, reply in replies.items():
            try:
                step = runs[index].send(reply)
                while isinstance(step, Standing) and step.error > ROUGH and searches[index].steps < MOST_STEPS:
                    step = next(runs[index])
                if isinstance(step, Calls):
                    asked[index] = step
            except StopIteration as end:
                endings[index] = end.value
            except OracleError as error:
                errors[index] = error
        replies = dict(zip(asked, (yield from _together(list(asked.values()))), strict=True)) if asked else {}
    if len(errors) == len(runs):
        raise errors[0]
    best = min(set(range(len(runs))) - set(errors), key=lambda index: misfit(searches[index]))
    return best, endings.get(best)


def misfit(search: Search) -> float:
    """Minus the log-likelihood, with the price of the estimated scale, so that searches can be compared."""
    survey = search.standing.survey if search.standing else None
    if survey is None or survey.reducer is None or survey.sums.tally is None:
        return np.inf
    return survey.loss + float(survey.sums.tally.count @ np.log(survey.reducer.scale))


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
