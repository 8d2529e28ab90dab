"""The kinds of nodes and the optimisers, by their names in a job."""

from collections.abc import Callable

from lpigd_dist.solver.adaptive_nodes import AdaptiveNodes
from lpigd_dist.solver.gauss_newton import GaussNewton
from lpigd_dist.solver.lbfgs import Lbfgs
from lpigd_dist.solver.nodes import Nodes
from lpigd_dist.solver.optimizer import Optimizer
from lpigd_dist.solver.setting import Setting

NODES: dict[str, Callable[[Setting], Nodes]] = {"adaptive": AdaptiveNodes, "all": AdaptiveNodes}
OPTIMIZERS: dict[str, Callable[[Setting], Optimizer]] = {
    "auto": lambda setting: GaussNewton(setting) if setting.measured else Lbfgs(setting),
    "gauss-newton": GaussNewton,
    "lbfgs": Lbfgs,
}
