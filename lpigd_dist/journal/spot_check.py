"""Whether the oracle still gives the journal's values, which catches the changes that a fingerprint cannot see."""

from collections.abc import Generator, Sequence

import numpy as np
import scipy

from lpigd_dist.calls import Array, Calls, Replies
from lpigd_dist.errors import OracleError
from lpigd_dist.journal.database import Sample

# Another processor's rounding, even carried through a long solve, stays below this relative difference.
ROUNDING = 1e-9
# Runs of each sample that measure a noisy oracle's spread; with fewer, only a gross change would stand out.
REPEATS = 8
# The chance of taking an unchanged noisy oracle for a changed one, which costs its calls again.
FALSE_ALARM = 1e-3


def unchanged(samples: Sequence[Sample]) -> Generator[Calls, Replies, bool]:
    """Run the samples again. If they differ, repeat them, and ask whether the oracle's own noise explains it."""
    old = np.concatenate([sample.values for sample in samples])
    rounding = ROUNDING * np.abs(old).max(axis=0)
    runs = yield from _run(samples, 1)
    if (np.abs(runs[0] - old) <= rounding).all():
        return True
    runs = np.concatenate([runs, (yield from _run(samples, 1))])
    if (np.abs(runs[1] - runs[0]) <= rounding).all():
        return False
    runs = np.concatenate([runs, (yield from _run(samples, REPEATS - len(runs)))])
    # Student's prediction interval for one more run, with Bonferroni's allowance for many numbers.
    quantile = -scipy.special.stdtrit(REPEATS - 1, FALSE_ALARM / (2 * old.size))
    allowed = quantile * runs.std(axis=0, ddof=1) * np.sqrt(1 + 1 / REPEATS)
    return bool((np.abs(runs.mean(axis=0) - old) <= allowed + rounding).all())


def _run(samples: Sequence[Sample], times: int) -> Generator[Calls, Replies, Array]:
    """(times, lines, columns)"""
    copies = list(samples) * times
    thetas, theta_index = np.unique([each.theta for each in copies], axis=0, return_inverse=True)
    along = tuple(each.along for each in copies if each.along is not None) or None
    replies = yield Calls(np.array([each.x for each in copies]), thetas, theta_index.ravel(), along, 1, True)
    for position, failure in replies.failures.items():
        if failure.kind != "skipped":
            raise OracleError(
                f"The oracle failed at x = {copies[position].x.tolist()}, theta = {copies[position].theta.tolist()}, "
                "a call that the journal holds a value for. Mend the cause and run again, "
                f"or run with --fresh if the model has changed.\n{failure.message}"
            )
    return replies.values.reshape(times, -1, replies.values.shape[1])
