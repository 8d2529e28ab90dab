"""Several searches in the same rounds, until it is clear which has found the best minimum."""

from dataclasses import dataclass

import numpy as np
import scipy

from lpigd_dist.calls import Array, Calls
from lpigd_dist.errors import OracleError
from lpigd_dist.solver.asking import Asking, alongside
from lpigd_dist.solver.fit.least_squares import LeastSquares
from lpigd_dist.solver.fit.policy import Decision
from lpigd_dist.solver.fit.search import Run, Search
from lpigd_dist.solver.inference.predict import interpolate
from lpigd_dist.solver.setting import FitSetting
from lpigd_dist.solver.space import ParameterSizes
from lpigd_dist.solver.tuning import TUNING

TIE = 2.0  # Minima whose log-likelihoods differ by less fit equally well. It is also a distance that tells them apart.


@dataclass
class Contender:
    search: Search
    run: Run
    ending: Decision | None = None
    error: OracleError | None = None

    @property
    def misfit(self) -> float:
        """Minus the log-likelihood at its answer, with the price of the estimated scale."""
        objective, iterate = self.search.objective, self.search.iterate
        if iterate is None or self.error or not isinstance(objective, LeastSquares) or not (summed := objective.summed):
            return np.inf
        loss = summed.model.loss - summed.model.decrease(iterate.answer - summed.model.z)
        return (loss + float(summed.sums.tally.count @ np.log(summed.likelihood.scale))) / summed.weights.share


def draw_starts(setting: FitSetting) -> Array:
    """The job's start, then a Latin hypercube within the bounds, or else within twice a parameter's size."""
    space = setting.space
    reach = 2 * ParameterSizes.of(space, space.start).at(space.start)
    low = np.where(np.isfinite(space.low), space.low, space.start - reach)
    high = np.where(np.isfinite(space.high), space.high, space.start + reach)
    cube = scipy.stats.qmc.LatinHypercube(len(space), seed=setting.method.seed).random(setting.method.starts - 1)
    return np.array([space.start, *map(space.snapped, low + cube * (high - low))])


def race(contenders: list[Contender]) -> Asking[Contender]:
    """The best one. The others are left where they are."""
    yield from alongside([_approach(each) for each in contenders])
    ranked = sorted((each for each in contenders if not each.error), key=lambda each: each.misfit)
    if not ranked:
        raise contenders[0].error or OracleError()
    rivals: list[Contender] = []
    for each in ranked:
        z = each.search.objective.z
        if all(rival.search.objective.iterate.model.length(z - rival.search.objective.z) > 2 * TIE for rival in rivals):
            rivals.append(each)
    return (yield from _lowest(rivals))


def _approach(contender: Contender) -> Asking[None]:
    """Run a search until its loss can be compared."""
    search, replies = contender.search, None
    try:
        while True:
            step = contender.run.send(replies)
            if not isinstance(step, Calls) and (
                step.estimate <= max(TIE / 2, search.objective.tolerance()) or search.steps >= TUNING.race_steps
            ):
                return
            replies = (yield step) if isinstance(step, Calls) else None
    except StopIteration as end:
        contender.ending = end.value
    except OracleError as error:
        contender.error = error


def _lowest(rivals: list[Contender]) -> Asking[Contender]:
    """Nodes that settle theta need not settle the loss. So interpolate ever more closely, until the order is clear."""
    first = rivals[0].search.objective
    assert isinstance(first, LeastSquares) and first.summed
    likelihood, importance, measured = first.summed.likelihood, first.summed.importance, first.outputs.measured
    accuracy, losses = 1.0, np.array([each.misfit for each in rivals])

    def loss_at(objective: LeastSquares) -> Asking[float]:
        assert objective.summed
        seeds, z = objective.summed.weights.nodes, objective.iterate.answer
        pull = objective.space.prior_gradient(z) @ (z - objective.space.prior_mean) / 2
        try:
            eta = yield from interpolate(
                objective.evaluations, objective.setting.sites, z, accuracy / importance, seeds
            )
        except OracleError:
            return np.inf
        return float(likelihood.rows(measured, eta)[1].loss.sum() + pull)

    while len(rivals) > 1:
        accuracy /= 10
        before, losses = losses, np.array((yield from alongside([loss_at(each.search.objective) for each in rivals])))  # type: ignore[arg-type]
        missed = accuracy * np.sqrt(np.count_nonzero(measured.root))
        error = TUNING.surprising * missed + missed**2 + np.abs(np.nan_to_num(losses - losses[0] - before + before[0]))
        kept = [i for i in np.argsort(losses) if i == losses.argmin() or max(losses[i] - losses.min(), TIE) < error[i]]
        rivals, losses = [rivals[i] for i in kept], losses[kept]
    return rivals[0]
