from dataclasses import replace

import numpy as np
import pytest

from lpigd_dist.bench import coverage
from lpigd_dist.bench.calls.case import solve
from lpigd_dist.bench.coverage import SCENARIOS, Repetition, repeat, table, tally


def normal_intervals(half_width, count=2000):
    misses = np.random.default_rng(0).normal(size=(count, 2))
    return [Repetition(miss, miss[:, None] + [-half_width, half_width], np.ones(2)) for miss in misses]


@pytest.mark.parametrize(("half_width", "share", "kept"), [(1.96, 0.95, True), (1, 0.68, False), (4, 1, False)])
def test_intervals_may_be_neither_too_narrow_nor_too_wide(half_width, share, kept):
    found = tally("s", normal_intervals(half_width))
    assert found.shares == pytest.approx([share] * 2, abs=0.03)
    assert found.stderr_shares == pytest.approx([0.95] * 2, abs=0.02)
    assert (found.width, found.kept) == (pytest.approx(half_width / 1.96, rel=0.05), kept)


def test_a_dropped_interval_breaks_the_promise():
    first, *others = normal_intervals(1.96)
    found = tally("s", [replace(first, intervals=np.full((2, 2), np.nan)), *others])
    assert (found.missing, found.kept) == (1, False)
    assert "NO" in table([found])


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_fits_intervals_are_held_against_the_truth_of_its_scenario(name, monkeypatch):
    def with_plain_intervals(*arguments):
        found = solve(*arguments)
        return replace(found, intervals=found.theta[:, None] + np.outer(found.stderr, [-2, 2]))

    monkeypatch.setattr(coverage, "solve", with_plain_intervals)
    fit = repeat(name, 2, 0)
    assert fit.intervals == pytest.approx(fit.misses[:, None] + np.outer(fit.stderr, [-2, 2]))
    assert (abs(fit.misses) < 25 * fit.stderr).all()


def test_serial_errors_have_their_correlation():
    case = SCENARIOS["serial_0.8_2000"](np.random.default_rng(0))
    errors = case.problem.y[:, 0] - case.oracle(case.problem.x, case.near_optimum)
    assert np.corrcoef(errors[1:], errors[:-1])[0, 1] == pytest.approx(0.8, abs=0.06)
