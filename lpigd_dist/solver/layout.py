"""Which sites a problem's rows merge into."""

import numpy as np

from lpigd_dist.interpolation.sites import Sites, merge_rows, merge_trajectories, on_common_steps
from lpigd_dist.solver.caller import Asking, Caller, CallFailed
from lpigd_dist.solver.problem import Problem

MOST_COMMON_LINES = 2 * 10**7  # trajectories times common steps, which every pass then works through
FEW_TRAJECTORIES = 40  # for each family: no more are not worth a test
TESTED = 3
SAME = 1e-6  # of an output's size


def own_sites(problem: Problem, seed: int) -> Sites:
    if problem.along is None:
        return merge_rows(problem.x, problem.categorical, seed)
    return merge_trajectories(problem.x, problem.categorical, problem.along, problem.group, seed)


def shared_sites(caller: Caller, own: Sites, seed: int) -> Asking[Sites]:
    """Trajectories measured at different steps can be interpolated if a call may take all their steps at once.

    A model that starts from its first step, or steps from one to the next, forbids that. So test it.
    """
    problem = caller.problem
    if problem.along is None or own.along is None or problem.along.shape[1] > 1 or len(own) <= FEW_TRAJECTORIES:
        return own
    common = on_common_steps(problem.x, problem.categorical, problem.along, seed)
    if len(own.along) * FEW_TRAJECTORIES < len(own) or len(own.along) == len(common.along or ()):
        return own
    if common.line_start[-1] > MOST_COMMON_LINES:
        return own
    latest_start = np.argmax([own.along[family][0, 0] for family in own.family])
    tested = np.union1d(np.arange(TESTED - 1), [latest_start, np.argmin(np.diff(own.line_start))])
    rows = np.concatenate([own.rows[own.row_span(site, site + 1)] for site in tested])
    own_lines, common_lines = (sites.row_line[np.argsort(sites.rows)][rows] for sites in (own, common))
    twins = np.unique(common.owners(common_lines))
    (apart,) = yield from caller.ask(own, [(tested, caller.space.start)])
    try:
        (together,) = yield from caller.ask(common, [(twins, caller.space.start)])
    except CallFailed:
        return own
    values = apart.values[own_lines]
    return (
        common if (np.abs(together.values[common_lines] - values) <= SAME * np.abs(values).max(axis=0)).all() else own
    )
