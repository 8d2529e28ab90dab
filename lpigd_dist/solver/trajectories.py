"""Which sites a problem's rows merge into."""

import numpy as np

from lpigd_dist.solver.asking import Asking
from lpigd_dist.solver.evaluations import Evaluations
from lpigd_dist.solver.problem import Problem
from lpigd_dist.solver.surrogate.sites import Sites, merge_rows, merge_trajectories, on_common_steps
from lpigd_dist.solver.tuning import TUNING

MOST_COMMON_LINES = 2 * 10**7  # Every pass works through all trajectories times their common steps.
SAME = 1e-6  # Two runs agree if they differ by no more than this share of an output's size.


def own_sites(problem: Problem, seed: int) -> Sites:
    if problem.along is None:
        return merge_rows(problem.x, problem.categorical, seed)
    group = None if problem.observable else problem.group
    return merge_trajectories(problem.x, problem.categorical, problem.along, group, seed)


def shared_sites(evaluations: Evaluations, seed: int) -> Asking[Sites]:
    """Trajectories measured at different steps can be interpolated if a call may take all their steps at once.

    A model that starts from its first step, or steps from one to the next, forbids that. So test it.
    """
    problem, own, z = evaluations.problem, evaluations.sites, evaluations.space.start
    if problem.along is None or own.along is None or problem.has_signals or len(own) <= TUNING.few_sites:
        return own
    common = on_common_steps(problem.x, problem.categorical, problem.along, seed)
    if len(own.along) * TUNING.few_sites < len(own) or len(own.along) == len(common.along or ()):
        return own
    if common.line_start[-1] > MOST_COMMON_LINES:
        return own
    latest_start = np.argmax([own.along[family][0, 0] for family in own.family])
    tested = np.union1d(np.arange(2), [latest_start, np.argmin(np.diff(own.line_start))])
    rows = np.concatenate([own.rows[own.row_span(site, site + 1)] for site in tested])
    own_lines, common_lines = (sites.row_line[np.argsort(sites.rows)][rows] for sites in (own, common))
    twins = np.unique(common.owners(common_lines))
    apart, together = (Evaluations(problem, evaluations.space, evaluations.reading, sites) for sites in (own, common))
    apart.reason = together.reason = "start: a test of whether trajectories can share their steps"
    yield from apart.fetch([(tested, z)])
    if not (yield from together.succeeds([(twins, z)])):
        return own
    values = apart[z].values[own_lines]
    return (
        common
        if (np.abs(together[z].values[common_lines] - values) <= SAME * np.abs(values).max(axis=0)).all()
        else own
    )
