"""The distance from the optimum, in standard errors, at which a fit may stop."""

from lpigd_dist.solver.surveyor import Surveyor


def tolerance(surveyor: Surveyor) -> float:
    return surveyor.setting.method.tolerance
