"""What refused steps tell about jumps."""

from types import SimpleNamespace

import numpy as np
import pytest

from lpigd_dist.solver.fit.stalls import StallDetector
from lpigd_dist.solver.optimize.protocol import TrialStep

MODEL = SimpleNamespace(z=np.zeros(1), sizes=np.ones(1), gradient=-np.ones(1), slack=lambda move: 0.0)


@pytest.mark.parametrize(
    ("steps", "is_jump"),
    [
        ([(0.3, 20.0), (0.1, 19.0)], True),
        ([(0.3, 20.0), (0.1, 0.2), (0.03, 19.0)], True),
        ([(0.3, 90.0), (0.1, 10.0), (0.03, 0.9)], False),
        ([(0.3, 20.0), (0.1, -0.1), (0.03, 19.0)], False),
    ],
    ids=["two in a row", "with one between that misses the jump", "a parabola", "from different points"],
)
def test_a_jump_is_a_like_rise_over_a_far_shorter_step(steps, is_jump):
    stalls = StallDetector()
    trials = [TrialStep(np.array([length]), rise, MODEL.gradient, int(rise < 0)) for length, rise in steps]
    assert [stalls.meets_jump(MODEL, trial) for trial in trials] == [False] * (len(steps) - 1) + [is_jump]
