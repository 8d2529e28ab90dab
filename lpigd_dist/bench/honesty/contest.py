"""Our fit and SciPy's of each random problem, and what they show together."""

import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import geometric_mean

import numpy as np
from scipy.optimize import least_squares

from lpigd_dist.bench.calls.baseline import all_rows, fit_scipy
from lpigd_dist.bench.calls.case import Counter, solve
from lpigd_dist.bench.calls.honesty import PROMISED_RATIO, PROMISED_SHARE
from lpigd_dist.bench.honesty.deviance import ExactDeviance
from lpigd_dist.bench.honesty.draw import RandomProblem, draw
from lpigd_dist.bench.honesty.groups import GroupedProblem, RowwiseCounter, draw_groups, judge_groups
from lpigd_dist.bench.honesty.judge import judge
from lpigd_dist.bench.table import text_table
from lpigd_dist.calls import Array
from lpigd_dist.errors import LpigdError

# The share of the problems that SciPy solves on which our fit must converge too.
PROMISED_CONVERGENCE = 0.98
# Our fit is given up after the calls of this many Jacobians on all rows, and SciPy's after this many steps.
MOST_JACOBIANS, MOST_SCIPY_STEPS = 300, 100


@dataclass(frozen=True)
class DrawResult:
    number: int
    description: str
    tolerance: float
    status: str  # the fit's, or "failed" for one of our errors and "crashed" for any other exception
    message: str
    calls: int
    rounds: int
    seconds: float  # CPU time of our fit, the oracle's included
    estimate: float | None
    error: float | None  # only a converged fit is judged
    plateau: bool
    scipy_converged: bool  # it ended within the tolerance of a minimum that determines every parameter
    scipy_calls: int
    avoidable: bool  # it did not converge, although well-scaled steps on the exact model lead down to the optimum

    @property
    def ratio(self) -> float:
        return (self.error or 0) / self.tolerance

    @property
    def fault(self) -> str | None:
        if self.ratio > PROMISED_RATIO:
            return "wrong"
        if self.status == "crashed":
            return "crashed"
        if self.status != "converged" and self.scipy_converged:
            return "gave up"
        if self.avoidable:
            return "avoidable"
        return "outside" if self.ratio > 1 else None

    def __str__(self) -> str:
        if self.error is None:
            outcome = f"{self.status} ({' '.join(self.message.split())[:120]})"
        else:
            outcome = f"{self.error:.3g} away{' on a plateau' * self.plateau}, claims {self.estimate or 0:.2g}"
        scipy = f"SciPy {'converged' if self.scipy_converged else 'missed'} in {self.scipy_calls:,}"
        return f"{self.number} {self.fault or 'fine'}: {outcome}, {self.calls:,} calls; {scipy} [{self.description}]"


def run_draw(
    number: int, tolerance: float = 0.1, width: int = 2, seconds: float = np.inf, groups: bool = False
) -> DrawResult:
    grouped = draw_groups(number) if groups else None
    problem = grouped.flat if grouped else draw(number)
    case, began = (grouped or problem).case, time.process_time()
    counter, found = (RowwiseCounter if grouped else Counter)(case), None
    most_calls = MOST_JACOBIANS * case.calls_for(case.lines) * (len(case.start) + 1)
    try:
        found = solve(counter, replace(case.method, tolerance=tolerance), width, seconds, most_calls)
        status, message = found.status, found.message
    except LpigdError as failure:
        status, message = "failed", str(failure)
    except Exception as bug:  # One draw's bug must not end a run of a thousand.
        place = traceback.extract_tb(bug.__traceback__)[-1]
        status, message = "crashed", f"{place.name}, line {place.lineno}: {bug!r}"
    spent = time.process_time() - began
    if status == "budget":
        message = "out of time" if spent > seconds else "out of calls"
    verdict = None
    if found and status == "converged":
        verdict = judge_groups(grouped, found) if grouped else judge(problem, found.theta)
    return DrawResult(
        *(number, problem.description, tolerance, status, message, counter.calls, counter.rounds, spent),
        found.error_estimate if found else None,
        verdict.error if verdict else None,
        bool(verdict and verdict.plateau),
        *(_sparse_scipy(grouped, tolerance) if grouped else _scipy(problem, tolerance)),
        verdict is None and not grouped and _is_downhill(problem),
    )


@np.errstate(all="ignore")
def _sparse_scipy(grouped: GroupedProblem, tolerance: float) -> tuple[bool, int]:
    """As `_scipy`, with `jac_sparsity`. It has no random parameters, so it fits each group's values freely."""
    problem = grouped.flat
    case, deviance = problem.case, ExactDeviance(problem.case)
    deviance.scales, limits = _true_noise(problem)[0].scales, {"x_scale": "jac", "max_nfev": MOST_SCIPY_STEPS}
    try:
        start, sparsity = case.searched(case.start), grouped.sparsity
        end = least_squares(deviance.residuals, start, bounds=case.bounds, jac_sparsity=sparsity, **limits).x
    except (ValueError, np.linalg.LinAlgError):
        return False, deviance.counter.calls
    # The judge takes long over an answer that is far off, which a few more steps on the exact model show at once.
    exact, limit = _true_noise(problem)[0], tolerance * float(np.sqrt(len(grouped.index)))
    with suppress(ValueError, np.linalg.LinAlgError):
        options = {"jac_sparsity": sparsity, "x_scale": problem.sizes, "max_nfev": 10, "xtol": None, "gtol": None}
        if exact(end) - 2 * least_squares(exact.residuals, end, bounds=case.bounds, **options).cost > limit**2:
            return False, deviance.counter.calls
    verdict = judge(problem, case.natural(end), deviance.scales)
    return verdict.error <= limit and not verdict.flat, deviance.counter.calls


@np.errstate(all="ignore")
def _true_noise(problem: RandomProblem) -> tuple[ExactDeviance, Array]:
    """The exact deviance with the noise as it is at the true parameters, and those parameters."""
    deviance = ExactDeviance(problem.exact)
    assert problem.exact.near_optimum is not None
    truth = problem.exact.searched(problem.exact.near_optimum)
    deviance.scales = deviance.estimated_scales(truth)
    return deviance, truth


@np.errstate(all="ignore")
def _is_downhill(problem: RandomProblem) -> bool:
    """SciPy's defaults miss most problems with odd units or rounding, so its verdict excuses too many stalls."""
    (deviance, truth), case = _true_noise(problem), problem.exact
    found = judge(problem, case.start, deviance.scales)
    lowest = deviance(case.searched(found.theta)) <= deviance(np.clip(truth, *case.bounds))
    return lowest and not found.plateau and not found.flat


@np.errstate(all="ignore")
def _scipy(problem: RandomProblem, tolerance: float) -> tuple[bool, int]:
    """Whether SciPy converges from the same start, and its calls. It is told the noise, and judged at that noise."""
    case, scales, counter = problem.case, _true_noise(problem)[0].scales, Counter(problem.case)
    try:
        if case.is_simulator:
            deviance = ExactDeviance(case)
            deviance.scales, deviance.counter = scales, counter
            start, limits = case.searched(case.start), {"x_scale": "jac", "max_nfev": MOST_SCIPY_STEPS}
            theta = case.natural(least_squares(deviance.residuals, start, bounds=case.bounds, **limits).x)
        else:
            theta = fit_scipy(counter, all_rows(case), case.start)
    except (ValueError, np.linalg.LinAlgError):  # The residuals or their differences are not finite.
        return False, counter.calls
    verdict = judge(problem, theta, scales)
    return verdict.error <= tolerance and not verdict.flat, counter.calls


def summary(results: Sequence[DrawResult]) -> str:
    """The draws at fault, one to a line and the worst kind first, and then the promises beside what was measured."""
    converged = [each for each in results if each.status == "converged"]
    solvable = [each for each in results if each.scipy_converged]
    both = [each for each in solvable if each.status == "converged"]
    wrong, within = sum(each.fault == "wrong" for each in converged), sum(each.ratio <= 1 for each in converged)

    def line(name: str, count: int, among: int, promise: str, kept: bool) -> tuple[object, ...]:
        return name, count, among, 100 * count / among if among else None, promise, kept

    promises = [
        line(f"converged beyond {PROMISED_RATIO} tolerances", wrong, len(converged), "none", wrong == 0),
        line(
            "converged within the tolerance",
            *(within, len(converged), f"{PROMISED_SHARE:.0%}", within >= PROMISED_SHARE * len(converged)),
        ),
        line(
            "converged where SciPy does",
            *(len(both), len(solvable), f"{PROMISED_CONVERGENCE:.0%}"),
            len(both) >= PROMISED_CONVERGENCE * len(solvable),
        ),
    ]
    faults = [
        str(each)
        for kind in ("wrong", "crashed", "gave up", "outside", "avoidable")
        for each in results
        if each.fault == kind
    ]
    statuses = [each.status for each in results]
    lines = [*faults, "", text_table("fits|count|of|%|promise|kept", promises), ""]
    lines.append(", ".join(f"{statuses.count(status):,} {status}" for status in sorted(set(statuses))) + ".")
    if avoidable := sum(each.avoidable for each in results):
        lines.append(f"{avoidable:,} did not converge although the optimum lay downhill from the start.")
    if both:
        shares = [each.calls / each.scipy_calls for each in both]
        lines.append(
            f"Where both converged, our calls are {geometric_mean(shares):.3g} of SciPy's as a geometric mean, "
            f"and over 1.1 times SciPy's on {sum(share > 1.1 for share in shares):,} of {len(both):,}."
        )
    return "\n".join(lines).strip()
