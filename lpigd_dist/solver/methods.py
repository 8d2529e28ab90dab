"""The kinds of nodes and the optimisers, by their names in a job."""

from collections.abc import Callable

from lpigd_dist.solver.adaptive_nodes import AdaptiveNodes
from lpigd_dist.solver.first_order import GradientDescent, Nesterov
from lpigd_dist.solver.gauss_newton import GaussNewton
from lpigd_dist.solver.grid_nodes import GridNodes
from lpigd_dist.solver.lbfgs import Lbfgs
from lpigd_dist.solver.nodes import Nodes
from lpigd_dist.solver.optimizer import Optimizer
from lpigd_dist.solver.setting import Setting
from lpigd_dist.solver.stochastic import BATCH, Sgd, Svrg

NODES: dict[str, Callable[[Setting], Nodes]] = {"adaptive": AdaptiveNodes, "all": AdaptiveNodes, "grid": GridNodes}
OPTIMIZERS: dict[str, Callable[[Setting], Optimizer]] = {
    "auto": lambda setting: GaussNewton(setting) if setting.measured else Lbfgs(setting),
    "gauss-newton": GaussNewton,
    "lbfgs": Lbfgs,
    "nesterov": Nesterov,
    "gd": GradientDescent,
    "sgd": Sgd,
    "minibatch": lambda setting: Sgd(setting, BATCH),
    "svrg": Svrg,
}
