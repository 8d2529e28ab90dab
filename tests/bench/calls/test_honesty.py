import pytest

from lpigd_dist.bench.calls.honesty import Trial, summarise


def trials(*errors, status="converged"):
    return [Trial(seed, 0.1, status, 100 + seed, error, 0.05, "") for seed, error in enumerate(errors)]


def test_only_converged_fits_at_this_tolerance_are_held_to_it():
    others = [*trials(9.0, status="stalled"), Trial(0, 1.0, "converged", 5, 0.9, 0.5, "")]
    summary = summarise("p", 0.1, [*trials(0.02, 0.2, 0.05), *others])
    assert (summary.converged, summary.within, summary.worst_ratio) == pytest.approx((3 / 4, 2 / 3, 2))
    assert summary.worst_seed == 1


@pytest.mark.parametrize(("misses", "honest"), [([0.2], True), ([0.26], False), ([0.11, 0.11], False)])
def test_honest_means_nine_in_ten_within_and_none_far_beyond(misses, honest):
    assert summarise("p", 0.1, trials(*[0.05] * 9, *misses)).honest is honest
