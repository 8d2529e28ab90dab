"""Whether the oracle still gives the journal's values, which catches the changes that a fingerprint cannot see."""

from collections.abc import Generator, Iterable, Sequence
from decimal import Decimal

import numpy as np

from lpigd_dist.calls import Array, Calls, Replies
from lpigd_dist.errors import OracleError
from lpigd_dist.journal.database import Sample

# Another processor's rounding, even carried through a long solve, stays below this relative difference.
ROUNDING = 1e-9
# A difference is weighed on this many distinct calls, so that each can follow a larger and a smaller one.
CALLS = 4
# They are run at most this often. With fewer runs, an unchanged noisy oracle would often be taken for a changed one.
RUNS = 8
# A difference of up to this many times the range of the runs is the oracle's own: about 7 standard deviations.
RANGES = 2.0
# Newton's method mostly overshoots its tolerance by far, so one call's error can be this many times the range seen.
RARE_RANGES = 1e3
# Such an error is still taken to be below this share of how much the calls differ from each other.
LOOSEST_TOLERANCE = 1e-4
# Values with fewer significant digits than this are exact, such as counts, and were not rounded for printing.
FEWEST_DIGITS = 4
# So many lines of a long trajectory are enough to show its digits.
LINES_FOR_DIGITS = 50

REASON = "checking that the model is still the journal's"


def unchanged(samples: Sequence[Sample], others: Iterable[Sample]) -> Generator[Calls, Replies, bool]:
    """Run the samples again. If they differ, measure whether the oracle differs from itself by as much.

    A solver that starts from its last solution repeats a call exactly, unless other calls come between. So the
    samples are joined by `others`, and run in one order after another.
    """
    old = np.concatenate([sample.values for sample in samples])
    if (np.abs(np.concatenate((yield from _run(samples))) - old) <= _arithmetic(old)).all():
        return True
    # Such a solver errs to the side that it comes from, so the others with the most extreme values are taken first.
    ranked = sorted(others, key=lambda each: each.values.mean())
    samples = _distinct([*samples, *ranked[:1], *reversed(ranked)])
    old = np.concatenate([sample.values for sample in samples])
    runs: list[Array] = []
    order, random = np.arange(len(samples)), np.random.default_rng(0)
    while len(runs) < RUNS:
        order = order[::-1] if len(runs) % 2 else random.permutation(order)
        values = yield from _run([samples[index] for index in order])
        runs.append(np.concatenate([values[place] for place in np.argsort(order)]))
        spread = np.ptp(runs, axis=0)
        if _is_explained(old, np.median(runs, axis=0), spread, runs[-1]):
            return True
        if len(runs) > 1 and not spread.any():
            break
    return False


def _distinct(samples: Iterable[Sample]) -> list[Sample]:
    found: dict[tuple[bytes, ...], Sample] = {}
    for each in samples:
        found.setdefault(tuple(part.tobytes() for part in (each.x, each.theta, each.along) if part is not None), each)
        if len(found) == CALLS:
            break
    return list(found.values())


def _is_explained(old: Array, typical: Array, spread: Array, new: Array) -> bool:
    """All are (lines, columns): the journal's values, and the median, the range and the last of the runs."""
    # The calls share their evidence, since a solver's error is often much the same in all of them.
    allowed = _arithmetic(old) + RANGES * spread.max(axis=0)
    differences = np.abs(typical - old)
    for column in np.flatnonzero((differences > allowed).any(axis=0)):
        unexplained = differences[:, column] > allowed[column]
        # A tipped last digit or a rare error shows in a few values, where a change of that size would move most.
        if unexplained.mean() > 0.5:
            return False
        unit = _last_digit(old[:, column], new[:, column])
        rare = min(RARE_RANGES * spread[:, column].max(), LOOSEST_TOLERANCE * np.ptp(old[:, column]))
        if (differences[:, column] > allowed[column] + unit + rare).any():
            return False
    return True


def _arithmetic(values: Array) -> Array:
    return ROUNDING * np.abs(values).max(axis=0)


def _last_digit(old: Array, new: Array) -> Array:
    """(lines,): one unit in the last place of each value, if the oracle prints few digits or uses single precision."""
    seen = np.stack([old, new])[:, :: 1 + len(old) // LINES_FOR_DIGITS].ravel()
    size = np.maximum(np.abs(old), np.abs(new))
    decimals = [Decimal(repr(value)).normalize().as_tuple() for value in seen.tolist() if value]
    digits = max((len(each.digits) for each in decimals), default=0)
    if digits < FEWEST_DIGITS:
        return np.zeros(len(old))
    with np.errstate(divide="ignore", over="ignore"):
        # The format has a fixed count of either decimals or significant digits, and the other gives a smaller unit.
        fixed = 10.0 ** min(int(each.exponent) for each in decimals)
        unit = np.maximum(fixed, 10 ** (np.floor(np.log10(size)) + 1 - digits))
        is_single = (seen.astype(np.float32) == seen).all()
        return np.maximum(unit, np.spacing(size.astype(np.float32))) if is_single else unit


def _run(samples: Sequence[Sample]) -> Generator[Calls, Replies, list[Array]]:
    """The (lines, columns) values of each."""
    thetas, theta_index = np.unique([each.theta for each in samples], axis=0, return_inverse=True)
    along = tuple(each.along for each in samples if each.along is not None) or None
    calls = Calls(np.array([each.x for each in samples]), thetas, theta_index.ravel(), along, 1, True, REASON)
    replies = yield calls
    for position, failure in replies.failures.items():
        if failure.kind != "skipped":
            raise OracleError(
                f"The oracle failed at x = {samples[position].x.tolist()}, theta = {samples[position].theta.tolist()}, "
                "a call that the journal holds a value for. Mend the cause and run again, "
                f"or run with --fresh if the model has changed.\n{failure.message}"
            )
    return np.split(replies.values, calls.offsets[1:-1])
