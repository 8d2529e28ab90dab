"""What an optimiser is given, and what it has to do. It makes no call itself: it asks its objective for trials."""

from dataclasses import dataclass
from typing import Protocol

from lpigd_dist.calls import Array, Indices, Mask
from lpigd_dist.solver.asking import Asking
from lpigd_dist.solver.optimize.models import LocalModel
from lpigd_dist.solver.problem import Method, Problem


@dataclass(frozen=True)
class TrialStep:
    """A point that a step has reached, summed with the weights of the model that it started from."""

    z: Array
    rise: float  # This is of the summed loss. For a gradient oracle it comes from the trapezoid rule.
    gradient: Array
    steps: int = 1  # The optimiser took this many to get there.


class Trials(Protocol):
    def trial(self, z: Array, gradient: bool = False) -> Asking[TrialStep | None]:
        """None if the oracle fails there. Without `gradient`, a simulator's gradient uses the model's old Jacobians."""

    def blocked(self, move: Array) -> Asking[Mask]:
        """The parameters whose own part of this move, which has just failed, makes the oracle fail too."""

    def row_gradients(self, rows: Indices, points: list[Array]) -> Asking[list[Array]]:
        """At each point the (k, p) gradients of single rows, in the unit of the mean loss. Raises CallFailed."""


class Optimizer:
    """It raises JobError if the job makes no sense for it."""

    quadratic = (
        False  # It trusts the quadratic model, which may then keep old Jacobians and leave the last step uncalled.
    )
    counted = False  # It takes exactly `iterations` steps, if that is given.
    most_steps = 5000
    takes: tuple[str, ...] = ()  # Of `step` and `batch`, a job may give it these.
    radius = float("inf")  # Its next step changes the parameters by no more, in units of their sizes.

    def __init__(self, problem: Problem, method: Method) -> None:
        self.method = method

    def step(self, model: LocalModel, trials: Trials) -> Asking[TrialStep | None]:
        """A better point, or None. One with no `steps` is a refusal from which it has learnt, and it will try again."""
        raise NotImplementedError

    def reset(self) -> None:
        """What it has learnt about the loss may have been the fault of a poor model."""
