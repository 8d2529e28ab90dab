import numpy as np
import pytest

from lpigd_dist.solver.inference.error_model import digests
from lpigd_dist.solver.problem import Problem
from lpigd_dist.solver.surrogate.scan import GRID, binned
from lpigd_dist.streaming.survey import held_table

ROWS = 40_000


def test_the_sample_holds_whatever_is_rare():
    random = np.random.default_rng(0)
    u = random.random(ROWS)
    x = np.column_stack([u, 2 * u, 2 * random.integers(2, size=ROWS), np.zeros(ROWS)])
    y = np.column_stack([random.normal(size=ROWS), np.full(ROWS, np.nan)])
    category, level, off_plane, output = random.choice(ROWS, (4, 5), replace=False)
    x[category, 3], x[level, 2], y[output, 1] = 1, 1, 3.0
    x[off_plane, 1] += 1e-3
    table = held_table(Problem(x, (), tuple("abcd"), ("y", "z"), y, categorical=(3,)), 0)
    assert len(table.sample.x) < ROWS / 8
    assert {*category, *level, *off_plane, *output, u.argmin(), y[:, 0].argmax()} <= set(table.sample.row_numbers)
    assert table.shares.sum() == pytest.approx(ROWS)
    assert table.shares @ table.sample.x[:, 3] == 5


@pytest.mark.parametrize("lines", [1, 3 * 8192 + 1])
def test_the_population_is_that_of_all_rows_even_with_a_shard_of_one(lines):
    x, y, sigma = 0.1 + np.random.default_rng(0).random((3, 3 * 8192 + 1, 1))
    problem = Problem(x, (), ("t",), ("y",), y, sigma[:lines])
    table = held_table(problem, 0)
    assert table.population.digests == digests(problem)
    assert table.population.sigma[:, 0] == pytest.approx([sigma[:lines].std(), np.sqrt(np.mean(sigma[:lines] ** 2))])
    assert len(table.sample.sigma) == min(lines, len(table.sample.x))


def test_many_values_get_the_bins_that_a_search_gives():
    values = np.random.default_rng(0).lognormal(0, 2, GRID + 1).round(2)
    edges = np.unique(values[:4096])
    assert np.array_equal(binned(values[:, None], [edges])[0][0], np.searchsorted(edges[1:], values, "right"))
