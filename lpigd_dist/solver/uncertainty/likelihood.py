"""The log-likelihood at a fit's answer, from more nodes than the fit needed."""

import numpy as np

from lpigd_dist.calls import Array
from lpigd_dist.solver.asking import Asking
from lpigd_dist.solver.evaluations import Evaluations
from lpigd_dist.solver.inference.error_model import ErrorModel
from lpigd_dist.solver.inference.log_likelihood import likelihood_error, log_likelihood, squared_error
from lpigd_dist.solver.inference.predict import at_start
from lpigd_dist.solver.losses.likelihood import Likelihood, Measured
from lpigd_dist.solver.losses.scale import OutputSizes, ScaleRule
from lpigd_dist.solver.problem import Problem
from lpigd_dist.solver.space import Space
from lpigd_dist.solver.trajectories import own_sites
from lpigd_dist.solver.uncertainty.bands import link_of


def refined_likelihood(
    problem: Problem, model: ErrorModel, known: Array | None, goal: float
) -> Asking[tuple[float, float, Array]]:
    """At the parameters' starts, to an error of `goal`: the log-likelihood, its error, and the nodes' inputs."""
    assert problem.y is not None
    link = link_of(model).stabilised(problem.y, problem.sigma)
    measured, likelihood = Measured.of(problem, problem.y, link), Likelihood(link, model.scale)
    evaluations = Evaluations(problem, Space(problem.parameters), link, own_sites(problem, 0))
    evaluations.reason = "refine: the log-likelihood needs more nodes than the parameters did"
    weights = likelihood.rows(measured, measured.linked(link).y)[0].information.sum(axis=0)
    found = yield from at_start(evaluations, goal / np.sqrt(len(weights) * weights + 1e-300), known)
    rule = ScaleRule.of(problem, link, OutputSizes.of(measured, link))
    value = log_likelihood(likelihood, rule, measured, likelihood.rows(measured, found.at_rows())[1])
    squared = squared_error(found.cells, found.table, np.sqrt(weights / len(problem.x)))
    return value, likelihood_error(squared, 0.0), evaluations.sites.x[found.cells.nodes]
