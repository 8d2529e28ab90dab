"""Where a fit may stop: at the tolerance, or at the distance in standard errors that keeps F - F* within epsilon.

F is the mean loss: the paper's empirical risk for a gradient oracle, and the result's `loss` for a simulator.
"""

import numpy as np

from lpigd_dist.solver.surveyor import Surveyor

UNSEEN_FLATNESS = 4.0  # a direction that no step has taken may hide this many times the gap of those that were taken
BEFORE_A_STEP = 1e-3  # standard errors: all that can be trusted while the curvature is unknown


def mean_loss_unit(surveyor: Surveyor) -> float:
    """What turns the survey's summed loss, and its gradient, into F."""
    survey = surveyor.survey
    if survey.reducer is None or survey.sums.tally is None:
        return 1 / len(surveyor.setting.problem.x)
    count = survey.sums.tally.count
    return float(2 * count @ survey.reducer.scale**2 / count.sum() ** 2)


def tolerance(surveyor: Surveyor) -> float:
    method = surveyor.setting.method
    if method.epsilon is None:
        return method.tolerance
    gap = _gap_at_one_standard_error(surveyor)
    return float(np.sqrt(method.epsilon / gap)) if gap > 0 else BEFORE_A_STEP


def _gap_at_one_standard_error(surveyor: Surveyor) -> float:
    """The largest F - F* there; 0 if nothing tells yet."""
    survey, unit, mu = surveyor.survey, mean_loss_unit(surveyor), surveyor.setting.method.mu
    whiten = survey.model.whiten
    if survey.reducer:
        return unit / 2
    if mu is not None:  # F - F* <= |∇F|² / (2 mu)
        shortest = np.linalg.svd(np.atleast_2d(whiten), compute_uv=False).min(initial=np.inf)
        return float((unit / shortest) ** 2 / (2 * mu))
    # Had a step started at the minimum, it would have ended at a gap of move · change / 2.
    gaps = [move @ change / (np.sum(np.dot(change, whiten) ** 2) + 1e-300) for move, change in surveyor.moves]
    return float(UNSEEN_FLATNESS * unit / 2 * max(gaps, default=0.0))
