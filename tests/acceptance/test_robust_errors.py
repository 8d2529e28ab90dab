import numpy as np
import pytest
from scipy.signal import lfilter

from tests.acceptance.reference import TRUTH, assert_agrees, decay, fit, inputs, measurements, on_all_rows, values


def test_robust_errors_equal_the_plain_ones_when_errors_are_independent_and_equal():
    result = fit(decay, *measurements())
    assert values(result.stderr_robust) == pytest.approx(values(result.stderr), rel=0.15)
    assert not result.warnings


def test_robust_errors_allow_unequal_noise():
    rng, x = inputs()
    y = decay(x, TRUTH) + 0.3 * np.exp(-3 * x[:, 0]) * rng.normal(size=len(x))
    reference = on_all_rows(lambda theta: decay(x, theta) - y)
    expected = reference.sandwich(reference.scores)
    assert max(expected / reference.stderr) > 2
    result = fit(decay, x, y)
    assert_agrees(result, reference)
    assert values(result.stderr_robust) == pytest.approx(expected, rel=0.15)


def test_robust_errors_allow_correlation_within_a_group_at_no_extra_calls():
    rng, x = inputs()
    group = rng.integers(100, size=len(x))
    y = decay(x, TRUTH) + 0.05 * rng.normal(size=100)[group] + 0.03 * rng.normal(size=len(x))
    reference = on_all_rows(lambda theta: decay(x, theta) - y)
    expected = reference.sandwich(np.array([reference.scores[group == g].sum(axis=0) for g in range(100)]))
    assert max(expected / reference.stderr) > 2
    result = fit(decay, x, y, group=group)
    assert values(result.stderr_robust) == pytest.approx(expected, rel=0.15)
    assert result.oracle_calls == fit(decay, x, y).oracle_calls


def test_robust_errors_allow_serial_correlation_and_the_user_is_warned():
    rng, steps, memory = np.random.default_rng(0), np.arange(20_000), 0.9
    x = np.column_stack([1.5 + 1.5 * np.sin(steps / 90), 0.5 + 0.5 * np.sin(steps / 217)])
    y = decay(x, TRUTH) + lfilter([0.02], [1, -memory], rng.normal(size=len(x)))
    reference = on_all_rows(lambda theta: decay(x, theta) - y)
    # The errors are a filter of independent shocks, so each shock's true effect on the gradient is known.
    expected = reference.sandwich(lfilter([0.02], [1, -memory], reference.jacobian[::-1], axis=0))
    assert min(expected / reference.stderr) > 3
    result = fit(decay, x, y)
    assert values(result.stderr_robust) == pytest.approx(expected, rel=0.25)
    assert "robust" in repr(result)
    assert result.warnings
