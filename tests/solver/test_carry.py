import numpy as np
import pytest

from lpigd_dist.bench.calls.case import Counter, solve
from lpigd_dist.bench.calls.generated import generate
from lpigd_dist.interpolation.sites import merge_rows
from lpigd_dist.interpolation.table import Table
from lpigd_dist.solver import carry as carrying
from lpigd_dist.solver.metric import Quadratic
from lpigd_dist.solver.nodes import Doubt
from lpigd_dist.solver.reducer import Sums
from lpigd_dist.solver.survey import Point, Survey

SITES = merge_rows(np.random.default_rng(0).uniform(0, 4, (200, 1)), (), 0)
U, ALL, OLD = SITES.x[:, 0], np.arange(200), np.array([2.0, 0.7, 1.9])


def wave(z):
    """Values (sites, 1) and slopes (sites, 1, p)."""
    fading, phase = np.exp(-z[1] * U), z[2] * U
    values = z[0] * fading * np.sin(phase)
    return values[:, None], np.column_stack([values / z[0], -U * values, z[0] * fading * U * np.cos(phase)])[:, None]


def hinge(z):
    beyond = np.maximum(U - z[2], 0)
    return (z[0] + z[1] * beyond)[:, None], np.column_stack([U**0, beyond, -z[1] * (beyond > 0)])[:, None]


def carried(model, z, allowed):
    """The new point, the sites that were differenced, and the whitened norm of its slopes' true error."""
    (values, slopes), (new_values, new_slopes) = model(OLD), model(z)
    old, new, asked = Point(OLD, Table(ALL, values), Table(ALL, slopes)), Point(z, Table(ALL, new_values)), []
    quadratic = Quadratic(np.zeros(3), np.linalg.qr(slopes[:, 0], "r"), np.full(3, -np.inf), np.full(3, np.inf))
    survey = Survey(z, new.values, old.slopes, None, None, 1, Sums(np.zeros(3), None), 0, quadratic, Doubt(0, pull=1))

    def difference(ids):
        asked.extend(ids)
        new.slopes = Table(ids, new_slopes[ids])
        yield from ()

    list(carrying.carry(old, new, survey, SITES, allowed, difference))
    error = np.linalg.norm((new.slopes.data - new_slopes)[:, 0] @ quadratic.whiten) if new.carried else None
    return new, asked, error


@pytest.mark.parametrize("seed", range(5))
def test_a_short_move_needs_few_differences_and_its_error_is_known(seed):
    z = OLD + 0.02 * np.random.default_rng(seed).normal(size=3)
    new, asked, error = carried(wave, z, allowed=0.1)
    assert len(asked) < 15
    assert new.carried.blur / 5 < error < 3 * new.carried.blur


def test_a_long_move_is_not_carried_and_keeps_the_differences_that_showed_it():
    new, asked, _ = carried(wave, OLD + np.array([0, 0, 1.5]), allowed=0.1)
    assert new.carried is None
    assert list(new.slopes.lines) == asked != []


def test_nodes_that_cross_a_kink_get_differences():
    z = OLD + np.array([0.01, 0.0, 0.1])
    crossed = np.flatnonzero((OLD[2] < U) & (z[2] > U))
    _, asked, error = carried(hinge, z, allowed=0.1)
    assert len(crossed) > 1
    assert set(crossed) <= set(asked)
    assert error is None or error < 1e-6


def test_carrying_saves_calls(monkeypatch):
    def calls():
        counters = [Counter(generate(name)) for name in ("surface_3", "wrong_model", "discrete")]
        assert all(solve(counter, counter.case.method, 2).status == "converged" for counter in counters)
        return sum(counter.calls for counter in counters)

    with_it = calls()
    monkeypatch.setattr(carrying, "WORTHWHILE", np.inf)
    assert with_it < 0.95 * calls()
