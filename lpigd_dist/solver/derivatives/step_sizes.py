"""The first difference step of each parameter, and its size, from the oracle's response.

A parameter's value is only a first guess of its size: a date is huge against the day that matters, and a start of 0
says nothing. A step is good if the outputs change by a small share of their own variation, by far more than their
rounding, and in proportion to the step.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lpigd_dist.calls import Array, Mask
from lpigd_dist.solver.asking import Asking
from lpigd_dist.solver.tuning import TUNING

TRIES = 16  # With jumps that square themselves, this many cover every size that a double can have.


@dataclass(frozen=True)
class StepRange:
    """Responses are shares of the outputs' variation."""

    shortest: float
    longest: float
    least_response: float
    aim: float
    most_response: float


def find_step(respond: Callable[[float], Asking[float]], step: float, allowed: StepRange) -> Asking[float | None]:
    """A step whose response lies within the range, or else the longest with a smaller one. None if there is none.

    `respond` gives a step's response, which is infinite if the oracle fails there.
    """
    short, long, jump, best = 0.0, np.inf, 1 / TUNING.first_step, None
    for _ in range(TRIES):
        response = yield from respond(step)
        if response <= allowed.most_response:
            short, best = step, step if response else best
            if response >= allowed.least_response:
                break
        else:
            long = step
        # A response that is zero or saturated does not say how far to go, so each jump is the square of the last.
        factor = allowed.aim / response if 0 < response < np.inf else 1 / jump if response else jump
        factor = min(factor, 1 / jump) if response > allowed.most_response and jump > 1 / TUNING.first_step else factor
        following, jump = float(np.clip(step * factor, allowed.shortest, allowed.longest)), min(jump**2, 1e24)
        if not 1.5 * short < following < long / 1.5:
            following = float(np.sqrt(max(short, allowed.shortest)) * np.sqrt(min(long, allowed.longest)))
        if not 1.5 * short < following < long / 1.5:
            break
        step = following
    return best


def unsaturated_step(respond: Callable[[float], Asking[float]], step: float, allowed: StepRange) -> Asking[float]:
    """For a step whose response is small but not linear. That is noise if it grows with the step, else saturation."""
    response, longer = (yield from respond(step)), min(10 * step, allowed.longest)
    if longer > 5 * step and 2.5 * response < (yield from respond(longer)) < np.inf:
        return step
    aim = TUNING.first_step * 10 * response
    within = StepRange(allowed.shortest, step, max(aim / 100, allowed.least_response), aim, 5 * aim)
    return (yield from find_step(respond, max(step * aim / response, allowed.shortest), within)) or step


def growing_step(respond: Callable[[float], Asking[float]], step: float, allowed: StepRange) -> Asking[float]:
    """For a response that may be only noise: a longer step if the response grows with it, and else 0."""
    response, longer = (yield from respond(step)), min(TUNING.legible_change * step, allowed.longest)
    grown = (yield from respond(longer)) if longer > 5 * step else np.inf
    return step if grown == np.inf else longer * (grown > TUNING.surprising * response)


def suspects(changes: Array, miss: Array) -> Mask:
    """Which of the (steps, values) changes are not linear, if a move that mixes them misses their sum by `miss`."""
    sizes, overlap = np.linalg.norm(changes, axis=1), np.abs(changes @ miss)
    return (
        (overlap > TUNING.nonlinear_miss * sizes**2)
        & (overlap > np.linalg.norm(miss) * sizes / 2)
        & (np.linalg.norm(miss) < 2 * sizes)
    )
