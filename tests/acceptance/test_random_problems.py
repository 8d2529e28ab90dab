"""Random problems on which a fit can pass for converged while it is far from its minimum."""

import pytest

from lpigd_dist.bench.honesty.contest import run_draw

RARE_EFFECTS = {
    "a weak line whose height falls by many decades": 20309,
    "a weak line whose height starts at 0, under rounding": 20512,
    "an odd hour whose effect falls to its bound": 20590,
}
PLATEAUS = {
    "a start of 1 that is many decades off": (32141, 2),
    "a logarithm that runs away from a start of 1": (32344, 16),
    "a gradient oracle's factor collapses in one long step": (32043, 2),
    "a gradient oracle's factor reaches a bound of 0": (32407, 16),
    "three of four parameters have to move by decades together": (36369, 2),
    "a steep parameter spoils another's differences": (38375, 2),
    "calls fail on one side of a parameter, and a bound is on the other": (38392, 2),
    "three parameters trade off in a poor fit": (41608, 2),
    "a gradient oracle's curvature is next to zero": (41735, 2),
}
KINKS_IN_GROUPS = {
    "rounding makes all differences long": 1074,
    "a parameter without effect makes its group's differences long": 1193,
}


@pytest.mark.parametrize("number", RARE_EFFECTS.values(), ids=RARE_EFFECTS)
def test_a_rare_effect_is_found_although_its_parameter_has_become_tiny(number):
    result = run_draw(number)
    assert result.status == "converged"
    assert result.ratio < 1


@pytest.mark.parametrize("number", KINKS_IN_GROUPS.values(), ids=KINKS_IN_GROUPS)
def test_differences_across_a_kink_do_not_give_a_false_minimum(number):
    assert run_draw(number, groups=True).fault not in ("wrong", "crashed")


@pytest.mark.parametrize(("number", "width"), PLATEAUS.values(), ids=PLATEAUS)
def test_a_plateau_is_no_minimum(number, width):
    assert run_draw(number, width=width).fault not in ("wrong", "crashed")


def test_a_loose_tolerance_does_not_stop_on_a_gentle_slope():
    result = run_draw(35142, tolerance=0.5, width=4)
    assert (result.status, result.fault) == ("converged", None)


def test_a_rare_effect_that_is_found_after_validation_is_validated_too():
    result = run_draw(36106, tolerance=0.02, width=16)
    assert result.status == "converged"
    assert result.error < 0.25


def test_a_minimum_that_moves_with_the_estimated_noise_is_followed_to_its_end():
    result = run_draw(33188, width=8)
    assert result.status == "converged"
    assert result.ratio < 2.5


@pytest.mark.parametrize("number", [2092, 2179])
def test_groups_that_run_off_along_a_valley_are_not_called_converged(number):
    assert run_draw(number, groups=True).fault not in ("wrong", "crashed")
