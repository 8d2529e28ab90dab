"""The solver as the coordinator sees it: it yields rounds of calls and accepted thetas, and is told the replies."""

from collections.abc import Generator, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from lpigd_dist.calls import Array, Calls, Replies
from lpigd_dist.errors import JobError
from lpigd_dist.shards import InCoordinator, ShardRunner
from lpigd_dist.solver.derivatives.outputs import OracleOutputs
from lpigd_dist.solver.evaluations import LARGEST, Evaluations
from lpigd_dist.solver.fit.gradient import GradientObjective
from lpigd_dist.solver.fit.least_squares import LeastSquares
from lpigd_dist.solver.fit.objective import Iterate, Objective
from lpigd_dist.solver.fit.policy import Decision
from lpigd_dist.solver.fit.search import Search
from lpigd_dist.solver.fit.starts import Contender, draw_starts, race
from lpigd_dist.solver.fit.warm_start import earlier_answer
from lpigd_dist.solver.inference.solution import Evidence, conclude
from lpigd_dist.solver.losses import LOSSES
from lpigd_dist.solver.losses.likelihood import Measured
from lpigd_dist.solver.losses.link import GradientReading, OutputLink
from lpigd_dist.solver.optimize import OPTIMIZERS
from lpigd_dist.solver.optimize.protocol import Optimizer
from lpigd_dist.solver.problem import Iteration, Method, Problem, Solution
from lpigd_dist.solver.setting import FitSetting
from lpigd_dist.solver.space import Space
from lpigd_dist.solver.trajectories import own_sites, shared_sites

Steps = Generator[Calls | Iteration, Replies | None, None]


class Solver:
    def __init__(
        self,
        problem: Problem,
        method: Method,
        width: int = 1,
        shards: ShardRunner | None = None,
        earlier: Iterable[tuple[Calls, Replies]] = (),
        paths: Iterable[tuple[Array, Array]] = (),
    ) -> None:
        """`earlier` has calls of the same oracle that other fits have made, and `paths` their first and last thetas."""
        space = Space(problem.parameters, problem.prior_covariance)
        if not len(space):
            raise JobError("Every parameter is fixed, so there is nothing to fit. Remove `fixed` from one.")
        self._setting = FitSetting(
            problem, method, width, shards or InCoordinator(), space, own_sites(problem, method.seed)
        )
        self._earlier, self._paths, self._outputs = earlier, paths, None
        if problem.y is None:
            if method.starts > 1:
                raise JobError(
                    "`starts` compares minima by their loss, which a gradient oracle does not give. Leave it out."
                )
            self._evaluations = Evaluations(problem, space, GradientReading(space), self._setting.sites)
        else:
            if not 1 / LARGEST < (np.nanmax(np.abs(problem.y)) or 1.0) < LARGEST:
                raise JobError(
                    f"The outputs must lie between {1 / LARGEST:g} and {LARGEST:g} in size. Use another unit."
                )
            link = OutputLink.of(LOSSES[method.loss], problem.transform, problem.y.shape[1]).stabilised(
                problem.y, None if method.nodes == "grid" else problem.sigma
            )
            self._evaluations = Evaluations(problem, space, link, self._setting.sites)
            self._outputs = OracleOutputs(self._evaluations, link, Measured.of(problem, problem.y, link))
        self._contenders = [self._contender(space.start)]
        self._ending: Decision | None = None
        self._reported: Array | None = None
        self._solution: Solution | None = None

    def steps(self) -> Steps:
        """Send it the Replies to each Calls, and None after an Iteration."""
        setting, evaluations = self._setting, self._evaluations
        if (sites := (yield from shared_sites(evaluations, setting.method.seed))) is not setting.sites:
            setting.sites = evaluations.sites = sites
            self._contenders = [self._contender(setting.space.start)]
        evaluations.adopt(self._earlier)
        method = setting.method
        if (method.nodes, method.optimizer, method.starts) == ("adaptive", "auto", 1) and (
            z := earlier_answer(evaluations, self._paths)
        ) is not None:
            self._contenders = [self._contender(z)]
            self._leader.search.objective.take_over()
        if method.starts > 1:
            self._contenders += [self._contender(start) for start in draw_starts(setting)[1:]]
            self._contenders = [(yield from self._reporting(race(self._contenders)))]
        (best,) = self._contenders
        ending = best.ending or (yield from self._reporting(best.run))
        evaluations.reason = "finish: the standard errors need a Hessian"
        yield from best.search.objective.finish()
        self._ending = ending

    def set_tolerance(self, tolerance: float) -> None:
        """Go on to another tolerance with the nodes found so far. Call it after an Iteration."""
        self._setting.method = replace(self._setting.method, tolerance=tolerance)

    def solution(self) -> Solution:
        """The best answer so far."""
        search, setting, ending = self._leader.search, self._setting, self._ending
        if search.iterate is None:
            return conclude(setting, Evidence(setting.space.start, np.zeros((0, setting.problem.x.shape[1]))))
        evidence, estimate = self._evidence(search.objective), search.iterate.estimate
        status, distance = ending.status if ending else "running", f"an estimated {estimate:.2g} standard errors"
        if not ending:
            message = f"The answer is {distance} from the optimum over all rows."
        elif obstacle := evidence.obstacle * (status != "budget") or search.objective.obstacle:
            status, message = "stalled", f"The fit found no minimum: {obstacle}."
        elif status != "converged":
            message = f"The fit ended {distance} from the optimum over all rows: {ending.reason}."
        elif setting.method.epsilon is not None:
            message = f"The mean loss is within an estimated {setting.method.epsilon:g} of its minimum over all rows."
        else:
            message = evidence.note or f"The answer is within {distance} of the optimum over all rows."
        return replace(conclude(setting, evidence), status=status, message=message, error_estimate=estimate)

    @property
    def _leader(self) -> Contender:
        return min(self._contenders, key=lambda each: each.misfit)

    def _contender(self, start: Array) -> Contender:
        setting = self._setting
        optimizer = OPTIMIZERS[setting.method.optimizer](setting.problem, setting.method)
        search = Search(self._objective(start, optimizer), optimizer)
        return Contender(search, search.run())

    def _objective(self, start: Array, optimizer: Optimizer) -> Objective:
        if self._outputs:
            return LeastSquares(self._setting, self._outputs, start, optimizer.quadratic)
        return GradientObjective(self._setting, self._evaluations, start, not optimizer.counted)

    def _evidence(self, objective: Objective) -> Evidence:
        return objective.evidence()

    def _reporting(self, run: Generator[Calls | Iterate, Any, Any]) -> Generator[Calls | Iteration, Any, Any]:
        """Pass on its rounds, and report each new theta of the search that leads."""
        replies = None
        while True:
            try:
                step = run.send(replies)
            except StopIteration as end:
                return end.value
            if (iterate := self._leader.search.iterate) and iterate.model.z is not self._reported:
                self._reported = iterate.model.z
                error = replace(iterate, remaining=iterate.model.distance).estimate
                yield Iteration(
                    self._setting.space.theta(self._reported), iterate.mean_loss, error, len(iterate.weights.nodes)
                )
            replies = (yield step) if isinstance(step, Calls) else None
