"""Local models and the steps that they suggest. Here are the optimisers, by their names in a job."""

from collections.abc import Callable

from lpigd_dist.solver.optimize import gauss_newton, lbfgs
from lpigd_dist.solver.optimize.baselines import first_order, stochastic
from lpigd_dist.solver.optimize.protocol import Optimizer
from lpigd_dist.solver.problem import Method, Problem

OPTIMIZERS: dict[str, Callable[[Problem, Method], Optimizer]] = {
    "auto": lambda problem, method: OPTIMIZERS["lbfgs" if problem.y is None else "gauss-newton"](problem, method),
    "gauss-newton": gauss_newton.GaussNewton,
    "lbfgs": lbfgs.Lbfgs,
    "nesterov": first_order.Nesterov,
    "gd": first_order.GradientDescent,
    "sgd": stochastic.Sgd,
    "minibatch": stochastic.MiniBatch,
    "svrg": stochastic.Svrg,
}


def optimizers_taking(key: str) -> list[str]:
    """The names of those to which this key of a job applies."""
    return [name for name, optimizer in OPTIMIZERS.items() if key in getattr(optimizer, "takes", ())]
