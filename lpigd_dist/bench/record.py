"""The committed record of what each benchmark problem costs, and a rerun beside it."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import geometric_mean, median

from lpigd_dist.bench.calls import suite
from lpigd_dist.bench.calls.case import Case, Counter, solve
from lpigd_dist.bench.calls.generated import GENERATED, ONE_RUN, SETS
from lpigd_dist.bench.calls.judge import find_optimum
from lpigd_dist.bench.table import text_table
from lpigd_dist.errors import LpigdError

RECORD = Path(__file__).with_name("record.json")
TOLERANCE, WIDTH, WIDE, SEEDS = 0.1, 2, 64, 3


@dataclass(frozen=True)
class Cost:
    """One problem's fits for 2 workers, one for each seed from 0, and its fit for 64 workers with seed 0."""

    problem: str
    calls: Sequence[int]
    rounds: Sequence[int]
    errors: Sequence[float | None]  # in standard errors; None where the fit raised an error
    seconds: Sequence[float]  # the coordinator's CPU time
    wide_calls: int | None
    wide_rounds: int | None
    unconverged: Sequence[str]  # which fits ended otherwise, and how

    def __str__(self) -> str:
        errors = ", ".join("-" if error is None else f"{error:.2g}" for error in self.errors)
        return "; ".join([f"{self.problem}: calls {list(self.calls)}", f"errors [{errors}]", *self.unconverged])


@dataclass(frozen=True)
class Rerun:
    """How much of the record to measure again."""

    jobs: Path | None = None
    seeds: int = SEEDS
    wide: bool = True
    cache: Path | None = None  # for the judge's optima
    seconds: float = float("inf")  # CPU time after which a fit is given up

    def names(self, wanted: Sequence[str] | None) -> list[str]:
        """The wanted problems, or all. The name of a set stands for its problems."""
        jobs = list(suite.job_files(self.jobs)) if self.jobs else []
        sets = SETS | {"jobs": jobs}
        chosen = suite.choose(wanted or list(sets), [*sets, *GENERATED, *jobs], "problem")
        return list(dict.fromkeys(each for name in chosen for each in sets.get(name, [name])))

    def measure(self, name: str) -> Cost:
        (cost,) = (self._cost(name, draw) for draw in suite.problems(None if name in GENERATED else self.jobs, [name]))
        return cost

    def _cost(self, name: str, draw: suite.Draw) -> Cost:
        unconverged: list[str] = []
        fits = [self._fit(draw(seed), WIDTH, unconverged) for seed in range(self.seeds)]
        wide = self._fit(draw(0), WIDE, unconverged) if self.wide else (None, None)
        calls, rounds, errors, seconds = zip(*fits, strict=True)
        return Cost(name, calls, rounds, errors, seconds, wide[0], wide[1], unconverged)

    def _fit(self, case: Case, width: int, unconverged: list[str]) -> tuple[int, int, float | None, float]:
        counter, began, theta = Counter(case), time.process_time(), None
        try:
            found = solve(counter, replace(case.method, tolerance=TOLERANCE), width, self.seconds)
            status, theta = found.status, found.theta
        except LpigdError as failure:
            unconverged.append(f"seed {case.method.seed} at width {width}: {failure}")
        else:
            unconverged += [f"seed {case.method.seed} at width {width}: {status}"] * (status != "converged")
        seconds = time.process_time() - began - counter.oracle_seconds
        error = None if theta is None else round(find_optimum(case, self.cache).error(case, theta), 4)
        return counter.calls, counter.rounds, error, round(seconds, 3)


def read_record(file: Path = RECORD) -> dict[str, Cost]:
    return {entry["problem"]: Cost(**entry) for entry in json.loads(file.read_text())}


def write_record(costs: Sequence[Cost], file: Path = RECORD) -> None:
    """Replace these problems' entries and keep the others, one to a line so that a diff can be read."""
    entries = (read_record(file) if file.exists() else {}) | {cost.problem: cost for cost in costs}
    file.write_text("[\n" + ",\n".join(json.dumps(asdict(cost)) for cost in entries.values()) + "\n]\n")


def ratios(cost: Cost, recorded: Cost | None) -> dict[str, float]:
    """Each figure over the record's, as medians over the seeds that were rerun."""
    if recorded is None:
        return {}
    seeds = len(cost.calls)
    found = {
        key: median(getattr(cost, key)) / median(getattr(recorded, key)[:seeds])
        for key in ("calls", "rounds", "seconds")
    }
    for key in ("wide_calls", "wide_rounds"):
        if getattr(cost, key) and getattr(recorded, key):
            found[key] = getattr(cost, key) / getattr(recorded, key)
    return found


def mean_ratios(costs: Sequence[Cost], record: Mapping[str, Cost]) -> dict[str, float]:
    """The geometric mean of each ratio, over the problems that have it."""
    each = [ratios(cost, record.get(cost.problem)) for cost in costs]
    keys = {key for found in each for key in found}
    return {key: geometric_mean(found[key] for found in each if found.get(key)) for key in keys}


def table(costs: Sequence[Cost], record: Mapping[str, Cost]) -> str:
    def line(name: str, figures: Sequence[object], times: Mapping[str, float], *errors: float | None) -> list[object]:
        keys = "calls", "rounds", "seconds", "wide_calls", "wide_rounds"
        pairs = zip(figures, map(times.get, keys), strict=True)
        return [name, *(cell for pair in pairs for cell in pair), *errors]

    def worst(cost: Cost | None, seeds: int) -> float | None:
        return max((error for error in cost.errors[:seeds] if error is not None), default=None) if cost else None

    lines = []
    for cost in costs:
        recorded, seeds = record.get(cost.problem), len(cost.calls)
        narrow = round(median(cost.calls)), round(median(cost.rounds)), median(cost.seconds)
        figures = *narrow, cost.wide_calls, cost.wide_rounds
        lines.append(line(cost.problem, figures, ratios(cost, recorded), worst(cost, seeds), worst(recorded, seeds)))
    sets = {name: [cost for cost in costs if cost.problem in members] for name, members in SETS.items()}
    sets["jobs"] = [cost for cost in costs if cost.problem not in GENERATED]
    sets["all but one_run"] = [cost for cost in costs if cost.problem not in ONE_RUN]
    for name, members in sets.items():
        if members:
            lines.append(line(f"geometric mean, {name}", [""] * 5, mean_ratios(members, record), None, None))
    header = "problem|calls|ratio|rounds|ratio|CPU s|ratio|calls at 64|ratio|rounds at 64|ratio|worst error|recorded"
    remarks = [f"{cost.problem}, {remark}" for cost in costs for remark in cost.unconverged]
    return "\n".join([text_table(header, lines), *remarks])
