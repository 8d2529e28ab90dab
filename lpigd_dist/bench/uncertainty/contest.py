"""One problem: our profile and our posterior, what the peers take, and how far ours are from the truth."""

import importlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations_with_replacement

import numpy as np
import scipy
from threadpoolctl import threadpool_limits

from lpigd_dist.bench.calls.case import Case, Counter, solve
from lpigd_dist.bench.table import text_table
from lpigd_dist.bench.uncertainty import peers
from lpigd_dist.calls import Array, drive
from lpigd_dist.errors import JobError
from lpigd_dist.solver.inference.error_model import SimulatorSolution
from lpigd_dist.solver.problem import Problem
from lpigd_dist.solver.uncertainty.chains import QUANTILES
from lpigd_dist.solver.uncertainty.design import Design
from lpigd_dist.solver.uncertainty.posterior import PosteriorSearch, adjustment, tempering
from lpigd_dist.solver.uncertainty.profile import ProfileSearch

WALKERS = 24
MINOS_PASSES = 30  # MINOS takes about this many passes over the rows, times p².
CHECKS = 20  # A corrected surrogate is compared with all rows at this many further draws.


@dataclass(frozen=True)
class Entry:
    status: str
    calls: int
    error: float  # of the worst end over its half-width, or of the worst quantile in standard deviations
    estimate: float  # what it claimed, in the same unit
    peer_calls: int
    judge_miss: float | None  # RMS, in widened log-likelihood, of a corrected surrogate; None if all rows judged
    seconds: float  # of CPU, without the oracle's


@dataclass(frozen=True)
class UncertaintyContest:
    problem: str
    rows: int
    parameters: int
    widening: float
    fit_calls: int
    profile: Entry
    posterior: Entry
    judge_draws: float  # effective ones
    unjudged_ends: int  # MINOS did not find these, as happens with a noisy oracle


def at_answer(case: Case, counter: Counter) -> tuple[Problem, SimulatorSolution]:
    """Fit the case, and give its problem with the parameters starting at the answer."""
    found = solve(counter, case.method, 2)
    if not (isinstance(found, SimulatorSolution) and found.error_model and found.status in ("converged", "stalled")):
        raise JobError(f"The fit of {case.name} ended as {found.status}, or without noise. Pick other problems.")
    return case.problem.started_at(found.theta), found


@threadpool_limits.wrap(limits=1, user_api="blas")
def contest(case: Case, seconds: float, steps: int, seed: int) -> UncertaintyContest:
    """Where all rows would take the peers over `seconds`, they run on a surrogate that passes over all rows correct."""
    problem, found = at_answer(case, fit := Counter(case))
    model, rng, method = found.error_model, np.random.default_rng(seed), replace(case.method, seed=seed)
    assert model
    designs, counters = (
        [Design(problem, method, model, found.nodes, each) for each in (False, True)],
        [Counter(case), Counter(case)],
    )
    z, p, times = designs[0].z, len(designs[0].z), []
    profiling, sampling = ProfileSearch(designs[0], np.arange(p), 0.95), PosteriorSearch(designs[1], 4000)
    importlib.import_module("arviz_stats.base")  # Its import is no part of the times.
    for run, counter in zip((profiling.run, sampling.run), counters, strict=True):
        began = time.process_time()
        drive(run(), counter.answer)
        times.append(time.process_time() - began - counter.oracle_seconds)
    profile, posterior = profiling.outcome(), sampling.outcome()
    ends = np.reshape([end.z[end.index] for end in profile.ends], (p, 2))

    exact: peers.Loss = partial(peers.exact_loss, case)
    (low, high), adjusted, began = case.bounds, adjustment(model), time.process_time()
    exact(np.tile(z, (2, 1)))
    passes, draws = seconds / (time.process_time() - began) * 2, rng.permutation(np.unique(posterior.z, axis=0))
    fits_time, corrected, miss = np.array([MINOS_PASSES * p**2, WALKERS * steps + peers.WEIGHED]) < passes, exact, None
    if not fits_time.all():
        corrected = _corrected(exact, designs[1], np.vstack([z, *(end.z for end in profile.ends), draws]))
        fresh = draws[-CHECKS:]
        misses = (exact(fresh) - corrected(fresh)) * tempering(model.information, adjusted, fresh - z)
        miss = float(np.sqrt(np.mean(misses**2)))
    (for_minos, minos_miss), (loss, emcee_miss) = ((exact, None) if each else (corrected, miss) for each in fits_time)
    least = loss(z[None])[0]

    def posterior_loss(points: Array) -> Array:
        inside, values = ((points >= low) & (points <= high)).all(axis=1), np.full(len(points), np.inf)
        if inside.any():
            values[inside] = (loss(points[inside]) - least) * tempering(model.information, adjusted, points[inside] - z)
        return values

    count = np.count_nonzero(~np.isnan(problem.y))  # type: ignore[arg-type]
    thresholds = (scipy.stats.norm.ppf(0.975) * model.widening) ** 2 / 2
    if not problem.absolute_sigma:
        thresholds = count / 2 * np.log1p((scipy.stats.t.ppf(0.975, count - p) * model.widening) ** 2 / (count - p))
    by_minos, by_emcee, each = peers.Counted(for_minos), peers.Counted(posterior_loss), case.calls_for(case.lines)
    true_ends = peers.minos(case, by_minos, z, np.diff(ends)[:, 0] / 4, thresholds)
    chain, share = peers.ensemble(by_emcee, draws[: max(WALKERS, 2 * p)], steps, seed)
    weighed = peers.WEIGHED * (1 if emcee_miss is None else 10)  # A surrogate can afford a surer judge.
    quantiles, deviations, effective = peers.weighed_quantiles(
        posterior_loss, np.vstack([rng.permutation(chain)[:4000], posterior.z]), weighed, rng
    )
    errors = (
        np.nanmax(np.abs(ends - true_ends) / (np.diff(ends) / 2)),
        np.max(np.abs(np.quantile(posterior.z, QUANTILES, axis=0) - quantiles) / deviations),
    )
    return UncertaintyContest(
        case.name,
        len(problem.x),
        p,
        float(model.widening.max()),
        fit.calls,
        Entry(
            profile.status,
            counters[0].calls,
            float(errors[0]),
            profile.error / 1.96,
            by_minos.evaluations * each,
            minos_miss,
            times[0],
        ),
        Entry(
            posterior.status,
            counters[1].calls,
            float(errors[1]),
            posterior.error,
            round(share * by_emcee.evaluations * each),
            emcee_miss,
            times[1],
        ),
        effective,
        int(np.isnan(true_ends).sum()),
    )


def _corrected(loss: peers.Loss, design: Design, points: Array) -> peers.Loss:
    """The surrogate, plus a quadratic through its misses on all rows at the first of these points."""
    p, surface = len(design.z), design.surface
    whiten = np.linalg.inv(np.linalg.cholesky(np.atleast_2d(np.cov(points.T)))).T
    pairs = np.transpose(list(combinations_with_replacement(range(p + 1), 2)))

    def terms(z: Array) -> Array:
        u = np.column_stack([np.ones(len(z)), (z - design.z) @ whiten])
        return u[:, pairs[0]] * u[:, pairs[1]]

    points = points[: 2 * pairs.shape[1] + 2 * p]
    coefficients = np.linalg.lstsq(terms(points), loss(points) - surface.cautious(points))[0]
    return lambda z: surface.cautious(z) + terms(z) @ coefficients


def table(results: Sequence[UncertaintyContest]) -> str:
    def lines(which: str) -> list[tuple]:
        entries = ((each, getattr(each, which)) for each in results)
        return [
            (
                *(each.problem, each.rows, each.parameters, each.widening, entry.status, entry.error, entry.estimate),
                *(entry.calls, entry.calls / each.fit_calls, entry.peer_calls, entry.peer_calls // entry.calls),
                "all rows" if entry.judge_miss is None else f"corrected to {entry.judge_miss:.2g}",
                entry.seconds,
            )
            for each, entry in entries
        ]

    header = "{}|rows|p|widened|status|error|claimed|calls|fits' worth|{}|times fewer|judged on|CPU s"
    parts = (("profile", "MINOS"), ("posterior", "emcee"))
    notes = [f"MINOS missed {each.unjudged_ends} of {each.problem}'s ends." for each in results if each.unjudged_ends]
    return "\n\n".join([*(text_table(header.format(which, peer), lines(which)) for which, peer in parts), *notes])
