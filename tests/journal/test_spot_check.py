"""Whether a model counts as changed, over many seeds, for solvers that do not repeat themselves exactly."""

import numpy as np
import pytest

from lpigd_dist.calls import Replies, drive
from lpigd_dist.journal.database import Sample
from lpigd_dist.journal.spot_check import unchanged

TRIALS = 60


def fixed_point(goal, last, random):
    while abs(goal - last) > 1e-7:
        last += 0.5 * (goal - last)
    return last


def newton(goal, last, random):
    last = last or 1.0
    while abs(last**2 - goal**2) > 1e-5:
        last -= (last**2 - goal**2) / (2 * last)
    return last


SOLVERS = {
    "exact": lambda goal, last, random: goal,
    "fixed point": fixed_point,
    "newton": newton,
    "noisy": lambda goal, last, random: goal + 1e-5 * random.normal(),
    "6 digits": lambda goal, last, random: float(f"{goal + 1e-6 * random.normal():.6g}"),
    "4 decimals": lambda goal, last, random: round(goal + 1e-5 * random.normal(), 4),
    "single": lambda goal, last, random: float(np.float32(goal + 2e-8 * random.normal())),
}


def verdict(solve, seed, workers, gain=1.0):
    """Whether it is taken for unchanged, and at how many calls. Each worker starts from its own last solution."""
    random, lasts, made = np.random.default_rng(seed), [0.0] * workers, []

    def call(x, worker, gain):
        lasts[worker] = solve(gain * 4 * float(np.exp(-x)), lasts[worker], random)
        return [lasts[worker]]

    def answer(calls):
        made.append(len(calls))
        return Replies(np.array([call(x, index % workers, gain) for index, x in enumerate(calls.x[:, 0])]))

    xs = random.random(8)
    samples = [Sample(x[None], np.ones(1), None, np.array([call(x, 0, 1.0)])) for x in xs]
    lasts[:] = [0.0] * workers
    return drive(unchanged([samples[-1], samples[1]], samples[2:-1]), answer), sum(made)


@pytest.mark.parametrize("workers", [1, 2, 16])
@pytest.mark.parametrize("name", SOLVERS)
def test_an_unchanged_solver_keeps_its_journal_and_a_changed_one_does_not(name, workers):
    assert sum(not verdict(SOLVERS[name], seed, workers)[0] for seed in range(TRIALS)) <= 2
    assert not any(verdict(SOLVERS[name], seed, workers, gain=1.001)[0] for seed in range(TRIALS // 6))


def test_an_exact_model_costs_two_calls_and_shows_a_slight_change():
    assert verdict(SOLVERS["exact"], 0, 2) == (True, 2)
    assert verdict(SOLVERS["exact"], 0, 2, gain=1 + 1e-8) == (False, 10)
