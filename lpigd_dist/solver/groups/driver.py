"""A fit with groups as the coordinator sees it, with the interface of `driver.Solver`."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from lpigd_dist.calls import Array, Calls, Replies
from lpigd_dist.errors import JobError
from lpigd_dist.shards import InCoordinator, ShardRunner
from lpigd_dist.solver.derivatives.outputs import OracleOutputs
from lpigd_dist.solver.driver import Steps
from lpigd_dist.solver.evaluations import Evaluations
from lpigd_dist.solver.groups.layout import Layout, listed, split_by_groups
from lpigd_dist.solver.groups.objective import GroupObjective
from lpigd_dist.solver.groups.refinement import Refinement, no_surrogate
from lpigd_dist.solver.groups.search import Ending, GroupSearch, Run
from lpigd_dist.solver.groups.simulator import Simulator
from lpigd_dist.solver.groups.solution import conclude_groups, unfitted
from lpigd_dist.solver.groups.start import find_start
from lpigd_dist.solver.inference.log_likelihood import likelihood_error
from lpigd_dist.solver.losses import LOSSES
from lpigd_dist.solver.losses.likelihood import Likelihood, Measured
from lpigd_dist.solver.losses.link import OutputLink
from lpigd_dist.solver.problem import Iteration, Method, Problem, Solution
from lpigd_dist.solver.setting import FitSetting
from lpigd_dist.solver.space import Space
from lpigd_dist.solver.trajectories import own_sites
from lpigd_dist.solver.uncertainty.group_errors import with_error_model


class GroupSolver:
    def __init__(
        self,
        problem: Problem,
        method: Method,
        width: int = 1,
        shards: ShardRunner | None = None,
        earlier: Iterable[tuple[Calls, Replies]] = (),
        paths: Iterable[tuple[Array, Array]] = (),
    ) -> None:
        """Other fits' `earlier` calls and `paths` are not used, but the journal answers any call that recurs."""
        _check(problem, method)
        assert problem.y is not None
        split = split_by_groups(problem)
        space = Space(problem.parameters, problem.prior_covariance)
        sites = own_sites(replace(split, observable=False), method.seed)
        self._setting = FitSetting(problem, method, width, shards or InCoordinator(), space, sites)
        link = OutputLink.of(LOSSES[method.loss], problem.transform, problem.y.shape[1]).stabilised(
            problem.y, problem.sigma
        )
        self._outputs = OracleOutputs(
            Evaluations(split, space, link, sites), link, Measured.of(problem, problem.y, link)
        )
        self.simulator = Simulator(self._outputs.evaluations, Layout(problem, space))
        self._search: GroupSearch | None = None
        self._refinement: Refinement | None = None
        self._ending: Ending | None = None

    def steps(self) -> Steps:
        """Send it the Replies to each Calls, and None after an Iteration."""
        run, replies = self._run(), None
        while True:
            try:
                step = run.send(replies)
            except StopIteration as end:
                self._ending = end.value
                return
            replies = yield self._iteration() if step is None else step

    def set_tolerance(self, tolerance: float) -> None:
        self._setting.method = replace(self._setting.method, tolerance=tolerance)

    def solution(self) -> Solution:
        """The best answer so far."""
        if not self._search or not self._search.model:
            return unfitted(self._setting, self.simulator.layout)
        estimate, ending, grouping = self._estimate(), self._ending, self.simulator.layout.grouping
        distance = f"an estimated {estimate:.2g} standard errors" if estimate is not None else "an unknown distance"
        if ending is None:
            message = f"The answer is {distance} from the optimum over all rows."
        elif ending.status == "converged":
            message = f"The answer is within {distance} of the optimum over all rows."
        else:
            message = f"The fit ended {distance} from the optimum over all rows: {ending.reason}."
            distances = self._search.estimate.groups
            far = np.argsort(-distances)[: np.count_nonzero(distances > self._setting.method.tolerance)]
            if len(far):
                message += f" The farthest groups are {listed(grouping.column, [grouping.labels[i] for i in far])}."
        squared = self._refinement.squared_error if self._refinement else 0.0
        left = self._search.estimate
        error = likelihood_error(squared, float(np.linalg.norm([left.outer, *left.groups])))
        solution = conclude_groups(self._setting, self._search.model, self._nodes(), error)
        solution = with_error_model(self._setting, self._search.model, solution)
        return replace(
            solution, status=ending.status if ending else "running", message=message, error_estimate=estimate
        )

    def _run(self) -> Run[Ending]:
        setting, simulator, layout = self._setting, self.simulator, self.simulator.layout
        interpolates = not no_surrogate(simulator, setting.method)
        start = yield from find_start(self._outputs, setting.method, setting.width, interpolates)
        search = self._search = GroupSearch(GroupObjective(layout, start), simulator, lambda: setting.method.tolerance)
        search.steps_left = np.inf if setting.method.iterations is None else setting.method.iterations
        u, earlier = start.z[layout.owner], None
        # A parameter that acts on few rows is more than a polynomial can follow.
        if interpolates and start.steps.all():
            self._refinement = Refinement(search, setting.method.seed)
            if (yield from self._refinement.run()):
                return Ending("converged")
            if search.steps_left <= 0:
                return Ending("budget", "its iterations are used up")
            if self._refinement.is_close:
                u, earlier = search.point.u, search.point
            simulator.exact, simulator.surrogate = np.ones(len(layout.index), bool), None
            search.walls, search.differences.central[:] = search.objective.bounds, False
        if not (yield from search.begin(u, earlier, insists=earlier is None)):
            yield from search.begin(start.z[layout.owner])
        self._refinement = None
        return (yield from search.run(search.tolerance))

    def _estimate(self) -> float | None:
        assert self._search
        estimate = self._search.estimate.plus(self._refinement.error) if self._refinement else self._search.estimate
        return estimate.total if np.isfinite(estimate.total) else None

    def _nodes(self) -> Array:
        simulator, x = self.simulator, self._setting.sites.x
        called = x[simulator.run_site[simulator.exact[simulator.run_cell]]]
        return np.vstack([called, self._refinement.nodes.points[:, : x.shape[1]]]) if self._refinement else called

    def _iteration(self) -> Iteration:
        assert self._search and self._search.model
        model = self._search.model
        loss = Likelihood(self._outputs.link, model.point.scale).mean_loss(model.tally)
        theta = self._setting.space.theta(model.point.u @ model.layout.means())
        return Iteration(theta, loss, self._estimate(), len(self._nodes()))


def _check(problem: Problem, method: Method) -> None:
    moving = [each for each in problem.parameters if not each.fixed]
    if len(columns := sorted({each.per or "" for each in moving if each.random})) > 1:
        raise JobError(f"`random` works over one column, and this job has {' and '.join(columns)}. Drop it from one.")
    for grouping in problem.groupings:
        if grouping.column in columns and len(grouping.labels) < 2:
            raise JobError(f"`random` needs two or more groups, and {grouping.column} has one label. Leave it out.")
    if problem.drops_failed_rows:
        raise JobError('failed_rows = "drop" does not go with `per`. Leave such rows out with `where`.')
    settings = {
        "optimizer": method.optimizer not in ("auto", "gauss-newton"),
        'nodes = "grid"': method.nodes == "grid",
        "epsilon": method.epsilon is not None,
    }
    for name in (name for name, is_given in settings.items() if is_given):
        raise JobError(
            f"A fit with `per` takes Gauss-Newton steps to a `tolerance`, on its own nodes. Leave out `{name}`."
        )
    if problem.prior_covariance is not None:
        for entry, line in zip(problem.parameters, problem.prior_covariance, strict=True):
            if entry.per and not entry.random and np.count_nonzero(line) > 1:
                raise JobError(
                    f"prior_covariance ties {entry.name} to other parameters, but it has a value for each {entry.per}. "
                    "Give it a prior of its own, or make it random."
                )
