"""What to do next, as a pure function of how the fit stands. All errors and distances are in standard errors."""

from dataclasses import dataclass
from enum import Enum
from math import hypot, sqrt
from typing import Literal

from lpigd_dist.solver.tuning import TUNING


class Action(Enum):
    STEP = "step"
    REFINE = "refine"
    RELINEARISE = "relinearise"
    VALIDATE = "validate"
    MEASURE_NOISE = "measure the noise"
    EXPLORE = "explore"
    WIDEN = "go from a sample to all rows"
    STOP = "stop"


@dataclass(frozen=True)
class FitState:
    tolerance: float
    estimate: float  # This is the whole distance from the answer to the optimum over all rows.
    distance: float  # This is the length of the next step.
    interpolation_error: float = 0.0
    relative_jacobian_error: float = 0.0  # This is the part that interpolation leaves.
    derivative_error: float = 0.0
    jacobian_noise: float = 0.0  # The oracle's noise makes this relative error in the differences.
    jacobian_cost: float = 1.0  # A whole Jacobian takes the calls of this many steps.
    noise_floor: float = 0.0
    flatness: float = 1.0
    eagerness: float = 0.0
    sharp: bool = False
    jumps: bool = False  # The outputs jump as theta moves, which no remedy helps.
    unfinished: bool = False  # The optimum is far, however short the next step.
    outgrown_sample: bool = False
    wants_derivatives: bool = False
    suspects_noise: bool = False
    weak: bool = False  # Some parameter has next to no effect.
    idle_steps: int = 0  # This many in a row have gained next to nothing.
    stuck: bool = False
    must_step: bool = False  # A fixed number of steps is not yet done.
    out_of_steps: bool = False
    spent: frozenset[Action] = frozenset()  # These have nothing more to give here.
    tried: frozenset[Action] = frozenset()  # These remedies have been tried since the last progress.

    @property
    def noisy(self) -> bool:
        """Whether the oracle's noise leaves no room for the tolerance."""
        return self.noise_floor > TUNING.interpolation_share * TUNING.safety * self.tolerance

    @property
    def target(self) -> float:
        """What the estimate has to reach. A noisy oracle is followed to some times the error that it must leave."""
        return (
            max(TUNING.surprising * self.noise_floor, self.tolerance) if self.noisy else TUNING.safety * self.tolerance
        )


@dataclass(frozen=True)
class Decision:
    action: Action
    reason: str
    interpolation_goal: float = float("inf")  # A step takes along the nodes for these two goals.
    jacobian_goal: float = float("inf")
    derivative_goal: float = float("inf")
    validate: bool = False  # Validation shares the round.
    remedy: bool = False
    status: Literal["converged", "stalled", "budget"] = "stalled"


def decide(state: FitState) -> Decision:
    """The first of these options that still has something to give."""
    options = [*_preliminaries(state), *(_confirmation(state) if _good_enough(state) else _improvement(state))]
    return next(
        each for each in options if each.action not in state.spent and not (each.remedy and each.action in state.tried)
    )


def _those(*options: tuple[bool, Decision]) -> list[Decision]:
    return [decision for is_due, decision in options if is_due]


def _bearable_jacobian_error(state: FitState) -> float:
    return (
        TUNING.near_jacobian_error
        if not state.unfinished or state.estimate < state.target
        else TUNING.far_jacobian_error
    )


def _good_enough(state: FitState) -> bool:
    return (
        state.estimate <= state.target
        and state.relative_jacobian_error <= _bearable_jacobian_error(state)
        and not state.must_step
    )


def _preliminaries(state: FitState) -> list[Decision]:
    # Many workers measure the noise in the round of the next step, if that step is a sure one.
    with_step = state.eagerness > 0 and not state.idle_steps and state.distance > max(state.derivative_error, 1)
    return _those(
        (state.outgrown_sample, Decision(Action.WIDEN, "the sample can tell no more")),
        (
            state.suspects_noise and not (state.jumps or with_step),
            Decision(Action.MEASURE_NOISE, "the oracle may be noisy"),
        ),
        (
            state.wants_derivatives and not state.jumps,
            Decision(
                Action.RELINEARISE, "the standard errors need better derivatives", derivative_goal=state.target / 4
            ),
        ),
        (
            state.weak and not state.jumps and state.idle_steps > 1,
            Decision(Action.EXPLORE, "short steps achieve next to nothing", remedy=True),
        ),
    )


def _confirmation(state: FitState) -> list[Decision]:
    """An answer that seems good is tested before it is given."""
    noise = Decision(Action.MEASURE_NOISE, "the oracle's noise exceeds the tolerance", remedy=True)
    return [
        Decision(Action.VALIDATE, "the estimate is within the tolerance, if it holds at new rows"),
        *_those((state.noisy, noise)),
        Decision(Action.EXPLORE, "a flat direction may lead further down"),
        _ending(state),
    ]


def _improvement(state: FitState) -> list[Decision]:
    """Step while the step is long against both errors. Otherwise cut the larger one."""
    if state.out_of_steps:
        return [Decision(Action.STOP, "its iterations are used up", status="budget")]
    if state.jumps and state.stuck:
        return [_ending(state)]
    # After steps that fail, the errors have to be ever smaller against the step.
    distance, eagerness, final = state.distance / 2**state.idle_steps, state.eagerness, state.target / state.flatness
    final = min(final, distance / 2) if state.unfinished else final
    interpolation, derivative = state.interpolation_error, state.derivative_error
    needed, jacobian = TUNING.interpolation_share * final, _bearable_jacobian_error(state)
    coarse = interpolation > max(needed, TUNING.worth_a_step * distance) or state.relative_jacobian_error > jacobian
    left = sqrt(max(final**2 - min(interpolation, needed) ** 2, 0.0)) * TUNING.interpolation_share
    # Each step teaches the stencil something too, so where probes are dear a doubtful step comes first.
    ignored = (
        max(TUNING.stale_margin * sqrt(state.jacobian_cost), 1.0) ** (1 - eagerness) if not state.idle_steps else 1.0
    )
    stale = derivative > max(left, distance * ignored, TUNING.worth_a_step * interpolation * coarse)
    ahead = TUNING.look_ahead**eagerness  # Many workers prepare for a step that is this much shorter.
    goals = (
        TUNING.aim
        * max(
            needed / (1 + eagerness), TUNING.worth_a_step * distance / ahead, interpolation / 7 * (1 - eagerness) ** 4
        ),
        TUNING.aim * (jacobian + eagerness * (TUNING.near_jacobian_error - jacobian)),
        TUNING.aim
        * max(left / (1 + eagerness), TUNING.worth_a_step * hypot(distance * ignored, interpolation) / ahead),
    )
    soon = max(distance, interpolation) < state.target * ahead**2.5 or (
        state.sharp and max(distance, interpolation) < 1
    )
    step = Decision(
        Action.STEP, f"the optimum is {state.distance:.2g} standard errors away", *goals, soon and eagerness > 0
    )
    relinearise = Decision(
        Action.RELINEARISE, f"stale derivatives may shift the answer by {derivative:.2g} standard errors", *goals
    )
    refine = Decision(
        Action.REFINE,
        f"interpolation may shift the answer by {interpolation:.2g} standard errors",
        *goals,
        soon and (state.sharp or eagerness > 0),
    )
    # Many workers can take a doubtful step in the same round as the new nodes.
    hopeful = distance * eagerness > max(interpolation, derivative, state.target) / 2 and (
        state.relative_jacobian_error < TUNING.far_jacobian_error or state.sharp
    )
    worthwhile = not state.stuck and (
        state.must_step or state.unfinished or state.distance > max(interpolation / 10, state.target / 10)
    )
    # No number of nodes smooths out differences that are mostly noise.
    illegible = TUNING.noise_gain * state.jacobian_noise > state.relative_jacobian_error > jacobian
    lengthen = Decision(
        Action.RELINEARISE, "the differences are too short for the noise", derivative_goal=derivative / 4
    )
    due = _those(
        (illegible, lengthen),
        (hopeful and worthwhile, step),
        (stale, relinearise),
        (coarse, refine),
        (worthwhile, step),
    )
    return [*due, *_remedies(state), _ending(state)]


def _remedies(state: FitState) -> list[Decision]:
    """No step helps, so whatever the steps rested on is improved once."""
    refine = Decision(
        Action.REFINE,
        "the nodes may mislead the steps",
        state.interpolation_error / 4,
        state.relative_jacobian_error / 2,
        remedy=True,
    )
    return [
        Decision(Action.WIDEN, "no step helps on the sample"),
        Decision(Action.MEASURE_NOISE, "noise may mislead the steps", remedy=True),
        *_those((state.interpolation_error > state.distance / 30, refine)),
        Decision(Action.VALIDATE, "no step helps, which may be the fault of the estimate", remedy=True),
        Decision(Action.EXPLORE, "no short step helps", remedy=True),
    ]


def _ending(state: FitState) -> Decision:
    if state.estimate <= state.tolerance:
        return Decision(Action.STOP, "", status="converged")
    if state.noisy or (
        state.derivative_error > max(state.distance / 2, state.interpolation_error)
        and state.noise_floor > state.target / 1000
    ):
        return Decision(Action.STOP, "the oracle is too noisy, or its outputs have too few digits")
    if state.interpolation_error > max(state.distance, state.derivative_error):
        return Decision(Action.STOP, "these nodes are too coarse")
    return Decision(Action.STOP, "no step improves the fit")
