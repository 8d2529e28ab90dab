"""`lpigd check`: a few calls that find what would spoil a long fit, and a forecast of its cost."""

import json
from contextlib import closing
from dataclasses import asdict, dataclass

import numpy as np

from lpigd_dist.backends import open_backend
from lpigd_dist.check.forecast import Forecast, forecast, forecast_groups
from lpigd_dist.check.interference import check_interference
from lpigd_dist.check.probes import Findings, Prober
from lpigd_dist.job.job import Job
from lpigd_dist.job.validation import listing
from lpigd_dist.journal.record import Record
from lpigd_dist.rounds import Rounds, Watcher
from lpigd_dist.solver.groups.driver import GroupSolver
from lpigd_dist.solver.optimize import OPTIMIZERS
from lpigd_dist.solver.problem import Method
from lpigd_dist.solver.trajectories import own_sites, shared_sites
from lpigd_dist.text import counted, duration, printable
from lpigd_dist.workers.scheduler import Scheduler, Span

FORMAT = 1
# Noise below this share of a value is floating point's own.
ROUNDING = 1e-12
# Above this share, noise forces longer difference steps and more nodes.
LOUD = 1e-4
# Lines of noise that the text shows: a gradient oracle has one for each parameter.
MOST_NOISES = 8


@dataclass(frozen=True)
class Checkup:
    rows: int
    distinct: int  # rows or trajectories, counted apart for each group
    oracle_calls: int
    rows_tried: int
    seconds_per_call: float
    workers: int
    repeatable: bool
    has_jacobian: bool
    noise: dict[str, float]  # standard deviations
    relative_noise: dict[str, float]
    no_effect: list[str]  # parameters, inputs and signals
    forecast: Forecast
    warnings: list[str]

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=2)

    def __str__(self) -> str:
        loudest = sorted(self.noise, key=self.relative_noise.__getitem__, reverse=True)[:MOST_NOISES]
        noises = [
            f"{name} {self.noise[name]:.1g} ({self.relative_noise[name]:.1g} of its size)"
            for name in loudest
            if self.relative_noise[name] > ROUNDING
        ]
        cost = self.forecast
        lines = {
            "data": f"{counted(self.rows, 'row')}; one pass over them is {counted(self.distinct, 'call')}",
            "checked": f"{counted(self.oracle_calls, 'call')} at {self.rows_tried} of those places",
            "one call": _time(self.seconds_per_call) + (", with its own Jacobian" if self.has_jacobian else ""),
            "repeat": "gave the same values" if self.repeatable else "gave other values",
            "noise": ", ".join(noises) or "none above rounding",
            "forecast": f"about {cost.likely_calls:,} calls; "
            + "{:,} to {:,} calls, {} to {}".format(*cost.calls, *map(_time, cost.seconds))
            + f" in the oracle on {counted(self.workers, 'worker')}",
        }
        if not cost.no_saving:
            rough = f"{cost.calls_if_rough:,} calls, {_time(cost.seconds_if_rough)}"
            lines["if rough"] = f"as many as {rough}, should the model have kinks, jumps or narrow peaks"
            lines["all rows"] = "{:,} to {:,} calls without interpolation".format(*cost.all_rows_calls)
        ending = [f"warning: {warning}" for warning in self.warnings] or ["Found nothing that would spoil a fit."]
        text = "\n".join([*(f"{label:<9} {line}" for label, line in lines.items()), "", *ending])
        return "\n".join(map(printable, text.split("\n")))


class _Stopwatch(Watcher):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def worked(self, span: Span) -> None:
        if span.outcome == "done":
            self.seconds += [(span.end - span.start) / span.calls] * span.calls


def check_job(job: Job) -> Checkup:
    """It writes nothing, and raises OracleError if the oracle fails at a row that the job would not drop."""
    problem, signature, stopwatch = job.problem, job.oracle.signature, _Stopwatch()
    # The fit's own solver refuses what does not go with groups, and knows how they split the calls.
    groups = GroupSolver(problem, job.method).simulator if problem.has_groups else None
    problem = groups.evaluations.problem if groups else problem
    sites = groups.evaluations.sites if groups else own_sites(problem, job.method.seed)
    with closing(open_backend(job.oracle, job.run, None)) as backend:
        prober = Prober(problem, sites, signature.along[1:] if problem.has_signals else ())
        scheduler = Scheduler(backend, signature.width, job.timeout, duplicates=False)
        rounds = Rounds(backend, scheduler, Record(), watcher=stopwatch)
        found = rounds.drive(prober.rounds())
        check_interference(rounds, problem.parameters, prober.rows[0].x, prober.rows[0].along)
        sites = sites if groups else rounds.drive(shared_sites(prober.evaluations, job.method.seed))
        width = rounds.width
    seconds = float(np.median(stopwatch.seconds))  # a worker's first call may compile or load
    is_flat = bool(found.idle_parameters or found.flat_parameters)
    if groups:
        cost = forecast_groups(groups, job.method, is_flat, seconds, width)
    else:
        cost = forecast(problem, job.method, sites, found.has_jacobian, is_flat, seconds, width)
    names = problem.outputs or prober.space.names
    relative = dict(zip(names, (found.noise / np.where(found.size > 0, found.size, 1.0)).tolist(), strict=True))
    warnings = [*job.warnings, *_about_oracle(found, relative, rounds.failed_calls), *_about_cost(job, cost, stopwatch)]
    return Checkup(
        rows=len(problem.x),
        distinct=len(groups.run_site if groups else sites),
        oracle_calls=rounds.oracle_calls,
        rows_tried=found.rows_tried,
        seconds_per_call=seconds,
        workers=width,
        repeatable=not found.repeats_differ,
        has_jacobian=found.has_jacobian,
        noise=dict(zip(names, found.noise.tolist(), strict=True)),
        relative_noise=relative,
        no_effect=found.idle_parameters + found.idle_inputs,
        forecast=cost,
        warnings=warnings,
    )


def _about_oracle(found: Findings, relative_noise: dict[str, float], failed_calls: int) -> list[str]:
    loud = [name for name, share in relative_noise.items() if share > LOUD]
    beyond = " beyond the noise" if loud else ""
    named = [
        (loud, "The noise in {} will cost calls and may stall the fit. Tighten the solver, or print more digits."),
        (
            found.idle_parameters,
            f"Changing {{}} had no effect{beyond}. See that the model uses it, or set fixed = true.",
        ),
        (
            found.flat_parameters,
            f"Changing {{}} had no effect{beyond} near the start, only farther off. Try other starts.",
        ),
        (
            found.idle_inputs,
            f"The input {{}} had no effect{beyond}. See that the model uses it, or remove it to save calls.",
        ),
        (
            found.wrong_jacobian,
            "The oracle's Jacobian disagrees with differences in {}. Correct it, or return values alone.",
        ),
    ]
    warnings = [advice.format(listing(names)) for names, advice in named if names]
    if found.repeats_differ:
        warnings.append(
            "The oracle is not deterministic: the same call gave other values. "
            "If it is not meant to be random, look for state that one call leaves to the next."
        )
    if found.row_failure:
        warnings.append(f"The fit will drop the rows that fail at every theta. {found.row_failure}")
    if found.nearby_failure:
        warnings.append(
            f"A call failed away from the start; bounds would keep the fit from it. At {found.nearby_failure}"
        )
    elif failed_calls and not found.row_failure:
        warnings.append(f"{counted(failed_calls, 'call')} failed and then worked when retried.")
    return warnings


def _about_cost(job: Job, cost: Forecast, stopwatch: _Stopwatch) -> list[str]:
    warnings = [f"Interpolation will save nothing: {cost.no_saving}."] if cost.no_saving else []
    if job.method.nodes == "grid" or not _has_default_optimizer(job):
        warnings.append("The forecast is for the default nodes and optimizer; this job's may need far more calls.")
    if job.method.max_calls is not None and job.method.max_calls < cost.calls[0]:
        warnings.append(
            f"max_calls = {job.method.max_calls:,} is below the forecast, so the fit will likely end short."
        )
    if job.timeout is not None and job.timeout < 2 * max(stopwatch.seconds):
        warnings.append(f"timeout = {job.timeout:g} is close to a call's {_time(max(stopwatch.seconds))}. Raise it.")
    return warnings


def _has_default_optimizer(job: Job) -> bool:
    chosen, default = (OPTIMIZERS[each.optimizer](job.problem, each) for each in (job.method, Method()))
    return type(chosen) is type(default)


def _time(seconds: float) -> str:
    return duration(seconds) if seconds >= 0.1 else f"{float(f'{1000 * seconds:.2g}'):g} ms"
