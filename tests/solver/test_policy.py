"""The choice of the next action, as a table of cases."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lpigd_dist.solver.fit.policy import Action, FitState, decide

FAR = FitState(tolerance=0.1, estimate=50.0, distance=50.0, unfinished=True)
NEAR = FitState(tolerance=0.1, estimate=0.05, distance=0.01, interpolation_error=0.04)
STUCK = replace(FAR, stuck=True)
TESTS = frozenset({Action.VALIDATE, Action.EXPLORE, Action.MEASURE_NOISE})
EVERYTHING = frozenset(Action) - {Action.STOP}

CASES = {
    "a long step is taken in spite of small errors": (replace(FAR, interpolation_error=5, derivative_error=5), "STEP"),
    "nodes come first once their error rivals the step": (replace(FAR, interpolation_error=40), "REFINE"),
    "a coarse Jacobian gets nodes too": (replace(FAR, relative_jacobian_error=0.9), "REFINE"),
    "stale derivatives are renewed": (replace(FAR, derivative_error=80), "RELINEARISE"),
    "a step comes first where a Jacobian is dear": (replace(FAR, derivative_error=80, jacobian_cost=50), "STEP"),
    "noisy differences are lengthened": (replace(FAR, relative_jacobian_error=0.9, jacobian_noise=0.4), "RELINEARISE"),
    "derivatives wait while nodes will do more": (replace(FAR, derivative_error=80, interpolation_error=400), "REFINE"),
    "failed steps tighten what the errors may be": (replace(FAR, interpolation_error=5, idle_steps=3), "REFINE"),
    "many workers step and refine at once": (replace(FAR, interpolation_error=40, eagerness=1.0), "STEP"),
    "suspected noise is measured before all else": (replace(FAR, suspects_noise=True), "MEASURE_NOISE"),
    "a parameter without effect is explored when steps fail": (replace(FAR, weak=True, idle_steps=2), "EXPLORE"),
    "a good answer is validated": (NEAR, "VALIDATE"),
    "and then explored": (replace(NEAR, spent=frozenset({Action.VALIDATE})), "EXPLORE"),
    "a fixed number of steps is taken regardless": (replace(NEAR, must_step=True), "STEP"),
    "a stuck fit tries a remedy": (replace(STUCK, spent=frozenset({Action.WIDEN})), "MEASURE_NOISE"),
    "each remedy is tried once": (replace(STUCK, spent=frozenset({Action.WIDEN}), tried=TESTS), "STOP"),
    "a jump has no remedy": (replace(STUCK, jumps=True), "STOP"),
}


@pytest.mark.parametrize(("state", "action"), CASES.values(), ids=CASES)
def test_the_next_action(state, action):
    assert decide(state).action is Action[action]


@pytest.mark.parametrize(
    ("state", "status", "cause"),
    [
        (replace(NEAR, spent=TESTS), "converged", ""),
        (replace(FAR, out_of_steps=True), "budget", "iterations"),
        (replace(NEAR, estimate=0.5, noise_floor=0.4, spent=TESTS), "stalled", "noisy"),
        (replace(FAR, interpolation_error=90, spent=EVERYTHING), "stalled", "coarse"),
        (replace(FAR, spent=EVERYTHING), "stalled", "no step"),
    ],
)
def test_an_ending_names_its_cause(state, status, cause):
    decision = decide(state)
    assert (decision.action, decision.status) == (Action.STOP, status)
    assert cause in decision.reason


SIZES, ACTIONS = st.floats(0, 1e3), st.frozensets(st.sampled_from(sorted(EVERYTHING, key=str)))


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.builds(
        FitState,
        tolerance=st.floats(0.01, 1),
        estimate=SIZES,
        distance=SIZES,
        interpolation_error=SIZES,
        derivative_error=SIZES,
        noise_floor=SIZES,
        eagerness=st.floats(0, 1),
        stuck=st.booleans(),
        spent=ACTIONS,
        tried=ACTIONS,
    )
)
def test_any_state_gets_an_action_that_is_not_spent_and_converges_only_within_the_tolerance(state):
    decision = decide(state)
    assert decision.action not in state.spent
    assert decision.reason or decision.status == "converged"
    assert decision.status != "converged" or state.estimate <= state.tolerance
