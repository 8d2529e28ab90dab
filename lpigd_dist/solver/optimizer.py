"""What the search needs from an optimiser."""

from typing import Protocol

from lpigd_dist.solver.caller import Asking
from lpigd_dist.solver.survey import Trial
from lpigd_dist.solver.surveyor import Surveyor


class Optimizer(Protocol):
    """Built as `Optimizer(setting)`; raises JobError if the setting makes no sense for it."""

    @property
    def extrapolates(self) -> bool:
        """Whether it trusts the quadratic model: it may then keep an old Jacobian, and leave its last step uncalled."""

    @property
    def most_steps(self) -> int:
        """After which the fit counts as stalled."""

    def step(self, surveyor: Surveyor) -> Asking[Trial | None]:
        """From `surveyor.survey` to a better point, through `surveyor.attempt`. None if it finds none."""
