"""The solver as the coordinator sees it: it yields rounds of calls and accepted thetas, and is told the replies."""

from collections.abc import Generator, Iterable
from dataclasses import replace

import numpy as np

from lpigd_dist.calls import Calls, Replies
from lpigd_dist.errors import JobError
from lpigd_dist.shards import InCoordinator, ShardRunner
from lpigd_dist.solver.caller import LARGEST, Caller
from lpigd_dist.solver.conclusion import Inverse, conclude, fades_away, inverted, unstarted
from lpigd_dist.solver.layout import own_sites, shared_sites
from lpigd_dist.solver.problem import Iteration, Method, Problem, Solution
from lpigd_dist.solver.reducer import Measured, Reducer
from lpigd_dist.solver.search import Ending, Search, Standing
from lpigd_dist.solver.setting import Setting
from lpigd_dist.solver.space import Space
from lpigd_dist.solver.starts import draw_starts, misfit, race

Steps = Generator[Calls | Iteration, Replies | None, None]


class Solver:
    def __init__(
        self,
        problem: Problem,
        method: Method,
        width: int = 1,
        shards: ShardRunner | None = None,
        earlier: Iterable[tuple[Calls, Replies]] = (),
    ) -> None:
        space = Space(problem.parameters)
        if not len(space):
            raise JobError("Every parameter is fixed, so there is nothing to fit. Remove `fixed` from one.")
        if method.starts > 1 and problem.y is None:
            raise JobError(
                "`starts` compares minima by their loss, which a gradient oracle does not give. Leave it out."
            )
        if problem.y is not None and not 1 / LARGEST < (np.nanmax(np.abs(problem.y)) or 1.0) < LARGEST:
            raise JobError(f"The outputs must lie between {1 / LARGEST:g} and {LARGEST:g} in size. Use another unit.")
        measured = None if problem.y is None else Measured.of(problem, Reducer.of(problem, method).link)
        sites = own_sites(problem, method.seed)
        self._setting = Setting(problem, method, width, shards or InCoordinator(), space, sites, measured)
        self._searches = [Search(self._setting, space.start)]
        self._inverse: Inverse | None = None
        self._ending: Ending = "running", ""

    def steps(self) -> Steps:
        """Send it the Replies to each Calls, and None after an Iteration."""
        setting = self._setting
        sites = yield from shared_sites(Caller(setting.problem, setting.space), setting.sites, setting.method.seed)
        if sites is not setting.sites:
            self._setting = setting = replace(setting, sites=sites)
            self._searches = [Search(setting, setting.space.start)]
        run, ending = self._searches[0].run(), None
        if setting.method.starts > 1:
            self._searches += [Search(setting, start) for start in draw_starts(setting)[1:]]
            runs = [run, *(search.run() for search in self._searches[1:])]
            best, ending = yield from race(self._searches, runs)
            self._searches, run = [self._searches[best]], runs[best]
        search, replies, reported = self._searches[0], None, None
        while ending is None:
            try:
                step = run.send(replies)
            except StopIteration as end:
                ending = end.value
                break
            replies = None
            if isinstance(step, Calls):
                replies = yield step
            elif step.survey.z is not reported:
                reported = step.survey.z
                yield self._iteration(step)
        surveyor, space = search.surveyor, setting.space
        if hessian := (yield from surveyor.hessians.for_errors(surveyor.survey)):
            self._inverse = inverted(hessian, (surveyor.survey.z > space.low) & (surveyor.survey.z < space.high))
        self._ending = self._unless_no_minimum(search, ending)

    def set_tolerance(self, tolerance: float) -> None:
        """Go on to another tolerance with the nodes found so far. Call it after an Iteration."""
        self._setting.method = replace(self._setting.method, tolerance=tolerance)

    def solution(self) -> Solution:
        """The best answer so far."""
        search = min(self._searches, key=misfit)
        if search.standing is None:
            return unstarted(self._setting)
        nodes = search.nodes.sites.x[search.standing.survey.weights.nodes]
        solution = conclude(self._setting, search.standing, nodes, self._inverse, self._ending[0])
        return replace(solution, message=self._message(search, search.standing))

    def _iteration(self, standing: Standing) -> Iteration:
        survey = standing.survey
        loss = survey.reducer.mean_loss(survey.sums.tally) if survey.reducer and survey.sums.tally else None
        error = survey.over_all_rows(np.hypot(survey.doubt.error, survey.model.distance))
        return Iteration(self._setting.space.theta(survey.z), loss, error, len(survey.weights.nodes))

    def _unless_no_minimum(self, search: Search, ending: Ending) -> Ending:
        survey, space = search.surveyor.survey, self._setting.space
        if survey.sums.tally and not survey.quadratic.root.any():
            return "stalled", "no parameter changes the outputs here; try another start"
        if ending[0] != "converged":
            return ending
        if self._inverse and self._inverse.saddle:
            return "stalled", "the gradient is zero here, but this is no minimum; try another start"
        to_tolerance = self._setting.method.epsilon is None  # a loss without a minimum can still come within epsilon
        if self._inverse and to_tolerance and search.steps and fades_away(survey, self._inverse, space):
            return "stalled", "the loss only flattens out, as it does for classes that can be separated; add a prior"
        if survey.sums.tally:
            rank = survey.quadratic.axes.whiten.shape[1]
            if rank == 0:
                return "stalled", "the oracle's noise drowns the effect of every parameter"
            if rank < search.best_rank and ((survey.z > space.low) & (survey.z < space.high)).all():
                return "stalled", "a parameter has drifted to where it has no effect; try bounds or another start"
        return ending

    def _message(self, search: Search, standing: Standing) -> str:
        (status, reason), distance = self._ending, f"{standing.error:.2g} standard errors"
        method, measured = self._setting.method, self._setting.measured
        if status == "converged" and method.epsilon is not None:
            return f"The mean loss is within an estimated {method.epsilon:g} of its minimum over all rows."
        if status == "converged" and measured and np.count_nonzero(measured.root) <= len(self._setting.space):
            return "With no more measurements than parameters, nothing tells how good this fit is."
        if status == "converged" and search.surveyor.scale and search.surveyor.scale.noiseless.all():
            return "The data has no noise, and the parameters are settled to working precision."
        if status == "converged":
            return f"The answer is within an estimated {distance} of the optimum over all rows."
        if standing.error < method.tolerance and status == "stalled":
            return f"The fit found no minimum: {reason}."
        if status == "running":
            return f"The answer is an estimated {distance} from the optimum over all rows."
        return f"The fit ended an estimated {distance} from the optimum over all rows: {reason}."
