"""An oracle with a solver's noise gives the clean one's bands and intervals, at a like cost."""

import zlib

import numpy as np
import pytest

import lpigd_dist as lpigd

X = np.linspace(0, 2, 2000)
Y = np.random.default_rng(0).normal(2 * np.exp(-X), 0.05)


def noisy(x, theta):
    noise = np.random.default_rng(zlib.crc32(x.tobytes() + theta.tobytes())).normal(0, 5e-5)
    return theta[0] * np.exp(-theta[1] * x[0]) + noise


@pytest.fixture(scope="module")
def result():
    return lpigd.fit(noisy, X, Y, [1.5, 0.8], on="inline")


def test_the_bands_do_not_take_noise_for_a_slope(result):
    jacobian = np.exp(-result.theta[1] * X)[:, None] * np.column_stack([np.ones(len(X)), -result.theta[0] * X])
    found = lpigd.predict(result, X, simulate=noisy, on="inline")
    assert found.stderr[:, 0] == pytest.approx(0.05 * np.linalg.norm(np.linalg.qr(jacobian)[0], axis=1), rel=0.12)
    assert found.oracle_calls < len(X) / 2


@pytest.mark.parametrize("work", ["profile", pytest.param("sample", marks=pytest.mark.slow)])
def test_intervals_take_a_few_fits_calls(result, work):
    found = getattr(lpigd, work)(result, max_calls=10 * result.oracle_calls)
    assert found.status == "converged"
    for name, ends in found.intervals.items():
        error = result.stderr[name]
        assert ends == pytest.approx(result.parameters[name] + np.array([-1.96, 1.96]) * error, abs=0.25 * error)
