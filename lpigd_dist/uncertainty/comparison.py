"""`compare`: fits to the same measurements, ranked by AIC."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np

from lpigd_dist.api import Location, as_result
from lpigd_dist.errors import JobError
from lpigd_dist.report.answer import Status
from lpigd_dist.report.result import Result
from lpigd_dist.solver.asking import Asking
from lpigd_dist.text import aligned, counted, printable
from lpigd_dist.uncertainty.fitted import GRADIENT, Fitted
from lpigd_dist.uncertainty.outcome import FORMAT

ENOUGH = 0.2  # A difference that is right to this needs no certain sign.
CERTAIN = 3.0  # A difference of this many times its error has one.
MOST_STAGES = 8
DISCRETE = ("poisson", "bernoulli")


@dataclass(frozen=True)
class Ranked:
    name: str
    log_likelihood: float
    aic: float
    bic: float
    error: float  # of `aic` and of `bic`
    parameters: int  # those that are not fixed


@dataclass(frozen=True, repr=False)
class Comparison:
    status: Status
    message: str
    fits: list[Ranked]  # the lowest AIC first
    oracle_calls: int
    warnings: list[str]

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT} | asdict(self), indent=2, allow_nan=False)

    def __repr__(self) -> str:
        aic, bic = self.fits[0].aic, min(each.bic for each in self.fits)
        table = [("fit", "parameters", "log-likelihood", "AIC", "above the best", "BIC above the best", "error")]
        for each in self.fits:
            numbers = each.log_likelihood, each.aic, each.aic - aic, each.bic - bic, each.error
            table.append((each.name, str(each.parameters), *(f"{value:.2f}" for value in numbers)))  # type: ignore[arg-type]
        closing = [counted(self.oracle_calls, "call"), *(f"warning: {warning}" for warning in self.warnings)]
        lines = aligned(table, "<>>>>>>", indent="  ")
        return "\n".join([f"{self.status}: {self.message}", "", *lines, "", *map(printable, closing)])


def compare(
    results: Sequence[Result | Location] | Mapping[str, Result | Location], *, progress: bool = False, **options: Any
) -> Comparison:
    """Rank fits to the same measurements. Nodes are added until the order is certain, or the differences right to 0.2.

    results: `Result`s of this process or folders of job files' fits, in a list or by name.
    options: keys of [run], and `max_calls` for each fit.
    """
    if not isinstance(results, Mapping | list | tuple) or len(results) < 2:
        raise JobError("A comparison needs a list of two or more fits.")
    if not isinstance(results, Mapping):
        results = {f"fit {at + 1}" if isinstance(each, Result) else str(each): each for at, each in enumerate(results)}
    fits = {name: as_result(each) for name, each in results.items()}
    _refuse_unlike(fits)
    ranked, calls, stop = {name: _as_fitted(name, each) for name, each in fits.items()}, 0, None
    opened, nodes = dict[str, Fitted](), {name: each.node_inputs for name, each in fits.items()}
    for _ in range(MOST_STAGES):
        goals = {
            name: goal for name, goal in _goals(list(ranked.values())).items() if goal > 3 * _floor(fits[name]) / 2
        }
        for name, goal in goals.items():
            fitted = opened[name] = opened.get(name) or Fitted.open(fits[name], "comparison", options)

            def work(name: str = name, goal: float = goal, fitted: Fitted = fitted) -> Asking[None]:
                from lpigd_dist.solver.uncertainty.likelihood import refined_likelihood

                value, error, nodes[name] = yield from refined_likelihood(
                    fitted.problem, fitted.model, nodes[name], goal / 2
                )
                old, change = ranked[name], 2 * (ranked[name].log_likelihood - value)
                error = float(np.hypot(2 * error, _floor(fitted.result)))
                ranked[name] = replace(
                    old, log_likelihood=value, aic=old.aic + change, bic=old.bic + change, error=error
                )

            cost = fitted.run("comparing", work, progress)
            calls, stop = calls + cost.oracle_calls, stop or cost.stop
            if fitted.result.folder is None and (budget := fitted.job.method.max_calls):  # No journal keeps the count.
                method = replace(fitted.job.method, max_calls=budget - cost.oracle_calls)
                opened[name] = replace(fitted, job=replace(fitted.job, method=method))
        if stop or not goals:
            break
    order = sorted(ranked.values(), key=lambda each: each.aic)
    ending: tuple[Status, str] = "converged", f"The order is certain, or the differences are right to {ENOUGH}."
    if _goals(order):
        ending = stop or ("stalled", "The order is in doubt. Fit again with a smaller tolerance.")
    return Comparison(*ending, order, calls, _warnings(fits))


def _refuse_unlike(fits: Mapping[str, Result]) -> None:
    for name, each in fits.items():
        if each.status != "converged":
            raise JobError(f"{name} has the status {each.status}. Only fits that converged can be compared.")
        if each.loss is None:
            raise JobError(f"{name}: {GRADIENT.format('AIC')}")
        if each.per:
            raise JobError(f"{name} has parameters for each group, which compare cannot rank. Read each result's aic.")
        if each.aic is None or each.error_model is None:
            raise JobError(
                f"{name} has no likelihood. If an earlier release made it, run the fit again. Data without noise has "
                'none, nor has a measurement of 0 under transform = "sqrt".'
            )
    (first, model), *others = ((name, each.error_model or {}) for name, each in fits.items())
    if not others:
        raise JobError(f"{first} is named twice. Give two or more fits.")
    for name, other in others:
        if other["measurements"] != model["measurements"]:
            raise JobError(
                f"{first} and {name} were fitted to different measurements, so their likelihoods do not compare."
            )
        if (other["loss"] in DISCRETE) != (model["loss"] in DISCRETE):
            raise JobError(
                f"{first} has the loss {model['loss']} and {name} has {other['loss']}. A probability of counts does "
                "not compare with a density."
            )


def _floor(result: Result) -> float:
    """The error in the AIC that no node removes, since the answer is not quite the optimum."""
    return (result.error_estimate or 0.0) ** 2


def _as_fitted(name: str, result: Result) -> Ranked:
    assert result.log_likelihood is not None and result.aic is not None and result.bic is not None
    # The paper's grid gives no error, so it is taken to be of any size.
    error = result.rows if result.log_likelihood_error is None else 2 * result.log_likelihood_error
    free = len(result.parameters) - len(result.fixed)
    return Ranked(name, result.log_likelihood, result.aic, result.bic, float(np.hypot(error, _floor(result))), free)


def _goals(fits: Sequence[Ranked]) -> dict[str, float]:
    """The error that each fit has to come down to next, where its order by either criterion is in doubt."""
    goals: dict[str, float] = {}
    for pair in combinations(fits, 2):
        gap = min(abs(pair[0].aic - pair[1].aic), abs(pair[0].bic - pair[1].bic))
        allowed = max(gap / CERTAIN, ENOUGH / 2)
        for each in pair if np.hypot(pair[0].error, pair[1].error) > allowed else ():
            if each.error > allowed / 1.5:
                goals[each.name] = min(goals.get(each.name, np.inf), max(allowed / 2, min(each.error / 30, 1.0)))
    return goals


def _warnings(fits: Mapping[str, Result]) -> list[str]:
    widening = min(max((each.error_model or {})["widening"]) for each in fits.values())
    note = (
        "Every fit's residuals are of unequal size or go together, so the differences overstate the evidence, by up "
        f"to {widening**2:.0f} times."
    )
    return [note] * (widening > 1)
