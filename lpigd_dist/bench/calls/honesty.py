"""How often a fit that says `converged` is within its tolerance, over seeds and resamples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median

from lpigd_dist.bench.calls.case import Case, Counter, solve
from lpigd_dist.bench.calls.judge import Optimum
from lpigd_dist.errors import LpigdError

# The promise: this share of converged fits is within the tolerance, and none is beyond this multiple of it.
PROMISED_SHARE, PROMISED_RATIO = 0.9, 2.5


@dataclass(frozen=True)
class Trial:
    seed: int
    tolerance: float
    status: str
    calls: int
    error: float | None
    estimate: float | None
    message: str

    def __str__(self) -> str:
        error = "" if self.error is None else f", {self.error:.2g} away"
        return f"at {self.tolerance:g} {self.status} in {self.calls:,} calls{error}"


@dataclass(frozen=True)
class Honesty:
    """One problem at one tolerance. The shares and ratios of converged fits are None if there are none."""

    problem: str
    tolerance: float
    converged: float
    within: float | None
    worst_ratio: float | None
    worst_seed: int | None
    median_calls: int
    honest: bool
    trials: Sequence[Trial]


def run_trials(case: Case, optimum: Optimum, tolerances: Sequence[float], width: int) -> Iterator[Trial]:
    seed = case.method.seed
    for tolerance in tolerances:
        counter = Counter(case)
        try:
            found = solve(counter, replace(case.method, tolerance=tolerance), width)
        except LpigdError as failure:
            yield Trial(seed, tolerance, "failed", counter.calls, None, None, str(failure))
        else:
            error = optimum.error(case, found.theta)
            yield Trial(seed, tolerance, found.status, counter.calls, error, found.error_estimate, found.message)


def summarise(problem: str, tolerance: float, trials: Sequence[Trial]) -> Honesty:
    trials = [trial for trial in trials if trial.tolerance == tolerance]
    ratios = {trial.seed: (trial.error or 0) / tolerance for trial in trials if trial.status == "converged"}
    calls = round(median(trial.calls for trial in trials))
    if not ratios:
        return Honesty(problem, tolerance, 0.0, None, None, None, calls, True, trials)
    within = sum(ratio <= 1 for ratio in ratios.values()) / len(ratios)
    worst = max(ratios, key=ratios.__getitem__)
    honest = within >= PROMISED_SHARE and ratios[worst] <= PROMISED_RATIO
    return Honesty(problem, tolerance, len(ratios) / len(trials), within, ratios[worst], worst, calls, honest, trials)
