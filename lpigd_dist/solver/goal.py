"""Where a fit may stop: at the tolerance, or at the distance in standard errors that keeps F - F* within epsilon.

F is the mean loss: the paper's empirical risk for a gradient oracle, and the result's `loss` for a simulator.
"""

import numpy as np

from lpigd_dist.solver.surveyor import Surveyor

UNSEEN_FLATNESS = 4.0  # a direction that no step has taken may be this much flatter than those that were
LEAST_STEPS = 3  # before their curvatures are believed
UNKNOWN_CURVATURE = 1e-6  # standard errors: until then, only an answer this exact may stop the fit


def mean_loss_unit(surveyor: Surveyor) -> float:
    """What turns the survey's summed loss, and its gradient, into F."""
    survey = surveyor.survey
    if survey.reducer is None or survey.sums.tally is None:
        return 1 / len(surveyor.setting.problem.x)
    count = survey.sums.tally.count
    return float(2 * count @ survey.reducer.scale**2 / count.sum() ** 2)


def tolerance(surveyor: Surveyor) -> float:
    method, unit = surveyor.setting.method, mean_loss_unit(surveyor)
    if method.epsilon is None:
        return method.tolerance
    if surveyor.reducer:
        return float(np.sqrt(2 * method.epsilon / unit))
    mu = method.mu or _measured_mu(surveyor)
    if mu is None:
        return UNKNOWN_CURVATURE
    # F - F* <= |∇F|² / (2 mu), whichever way the gradient points.
    least = np.linalg.svd(np.atleast_2d(surveyor.survey.model.whiten), compute_uv=False).min(initial=1e100)
    return float(np.sqrt(2 * mu * method.epsilon) * least / unit)


def _measured_mu(surveyor: Surveyor) -> float | None:
    """From the least curvature along the last steps. None if there have been too few."""
    curvatures = [move @ change / (move @ move) for move, change in surveyor.moves if move @ change > 0]
    if len(curvatures) < min(LEAST_STEPS, len(surveyor.space)):
        return None
    return float(mean_loss_unit(surveyor) * min(curvatures) / UNSEEN_FLATNESS)
