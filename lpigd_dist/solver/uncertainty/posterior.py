"""The posterior, sampled on a surrogate that is refined where the draws go and then checked at fresh ones.

Where the robust errors lead, the criterion's rise at z + δ is multiplied by δᵀV⁻¹δ / δᵀHδ, for the robust covariance V
and the Hessian H. This is Chandler and Bate's vertical adjustment: a Gaussian gets the covariance V, and bounds and
valleys stay where they are.
"""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import scipy

from lpigd_dist.calls import Array, Mask
from lpigd_dist.errors import JobError
from lpigd_dist.solver.asking import Asking
from lpigd_dist.solver.inference.error_model import ErrorModel
from lpigd_dist.solver.inference.solution import LEVEL
from lpigd_dist.solver.uncertainty import chains
from lpigd_dist.solver.uncertainty.chains import QUANTILES, WALKERS
from lpigd_dist.solver.uncertainty.design import Design
from lpigd_dist.solver.uncertainty.profile import ProfileSearch
from lpigd_dist.solver.uncertainty.tuning import INPUT_GOAL, PARAMETER_GOAL, TOLERANCE

MOST_ROUNDS = 60
GROWTH = 0.2  # The points grow by this share in a round.
EXPLORING_STEPS = 40
LEAST_STEPS = 400
MOST_THINNING = 40  # Chains that need more would take minutes.
EFFECTIVE = 10_000  # The whole chains aim at this size, which leaves a quantile at 2.5% an error of 0.03.
CHANCE_GOAL = 0.03  # A long tail needs more, until its quantile's error is this too.
LONGEST = 4  # Chains grow to this many times their steps before they are thinned.
GOOD_R_HAT = 1.01
REALISATIONS = 12  # This many random errors of the surrogate show how far its quantiles may be off.
LARGEST_MISS = 0.3  # Importance weights whose logarithms spread by this keep nine tenths of the draws.
PLATEAU = 8.0  # A criterion that has risen by less, far from the answer, leaves the posterior there without an end.
ENCLOSED = 0.999  # Profiles at this level have to end by the data, and not by the surrogate's penalty.
UNSURE_END = 0.2  # An end is in doubt if the error there is this share of its rise.
CHAINS = 4  # The walkers' draws are joined into this many chains.


@dataclass(frozen=True)
class Draws:
    status: Literal["converged", "stalled", "running"]
    message: str
    z: Array  # (draws, p)
    quantiles: Array  # (3, p), of the whole chains.
    effective: Array  # (p,), of the draws.
    r_hat: Array  # (p,), of the whole chains.
    error: float


def in_chains(draws: Array) -> Array:
    """(steps, chains, p)"""
    return draws[: len(draws) // CHAINS * CHAINS].reshape(CHAINS, -1, draws.shape[1]).transpose(1, 0, 2)


def adjustment(model: ErrorModel) -> Array:
    """(r, p): a root of V⁻¹, where V matches the intervals and is nowhere narrower than the plain covariance."""
    if (model.widening == 1).all():
        return model.information
    directions, sizes, _ = np.linalg.svd(model.information @ model.robust)
    few = scipy.special.stdtrit(model.freedom, (1 + LEVEL) / 2) / scipy.special.ndtri((1 + LEVEL) / 2)
    return (directions / np.maximum(few * sizes, 1.0)).T @ model.information


def tempering(information: Array, adjusted: Array, moves: Array) -> Array:
    """(k,) factors of the criterion's rise."""
    return (np.sum((moves @ adjusted.T) ** 2, axis=1) + 1e-12) / (np.sum((moves @ information.T) ** 2, axis=1) + 1e-12)


class PosteriorSearch:
    def __init__(self, design: Design, draws: int) -> None:
        self._design, self._count, self._rng, p = design, draws, design.rng, len(design.z)
        self._adjusted = adjustment(design.model)
        self._heat = 1 + 1.5 / np.sqrt(p)  # The search runs this much hotter, which reaches the tails in any dimension.
        self._limits = design.z + (design.far - design.z) * np.where(design.unbounded, 1.5, 1.0)
        self._chains: Array | None = None
        self._profiles, self._has_called_ends = ProfileSearch(design, np.arange(p), ENCLOSED), False
        self._outcome: Draws | None = None

    def run(self) -> Asking[None]:
        design, p = self._design, len(self._design.z)
        yield from design.start()
        yield from design.refine(INPUT_GOAL)
        points = design.surface.points
        inside = self._rng.dirichlet(np.full(len(points), 1 / p), 4 * max(WALKERS, 4 * p)) @ (points - design.z)
        self._chains = np.clip(design.z + inside, *self._limits).reshape(4, -1, p)
        self._advance(self._heat, EXPLORING_STEPS)
        for _ in range(MOST_ROUNDS):
            draws = self._some(self._advance(self._heat, EXPLORING_STEPS))
            yield from self._refuse_improper(draws)
            if design.is_spent:
                break
            if self._error(draws, self._heat) <= PARAMETER_GOAL:
                if (yield from self._enclose()) or design.is_spent or (yield from design.refine(INPUT_GOAL)):
                    continue
                if not (yield from self._check(draws)):
                    continue
                outcome, error = self._sampled(is_checked=True)
                yield from self._refuse_improper(self._chains.reshape(-1, p)[:: 1 + self._chains.size // 50_000])
                if error <= 1.5 * PARAMETER_GOAL:
                    self._outcome = outcome
                    return
                draws = self._some(self._chains)
            count = max(p + 1, int(GROWTH * len(design.surface.points)))
            if not len((yield from design.add(self._least_known(draws, count)))[0]):
                break
        self._outcome = self._sampled(is_checked=False)[0]

    def outcome(self) -> Draws:
        """The best that is known so far."""
        if self._outcome is None and self._chains is not None:
            return self._sampled(is_checked=False, has_ended=False)[0]
        none = np.zeros((0, len(self._design.z)))
        return self._outcome or Draws("running", "", none, none, np.zeros(0), np.zeros(0), np.inf)

    def _factors(self, z: Array) -> Array:
        return tempering(self._design.model.information, self._adjusted, z - self._design.z)

    def _log_density(self, heat: float, z: Array) -> Array:
        surface, inside = self._design.surface, np.clip(z, *self._limits)
        rise = (surface.cautious(inside) - surface.observed[0]) * self._factors(inside)
        return np.where((inside == z).all(axis=1), -rise / heat, -np.inf)

    def _advance(self, heat: float, steps: int, thin: int = 1) -> Array:
        assert self._chains is not None
        self._chains = chains.advance(partial(self._log_density, heat), self._chains, steps, self._rng, thin)
        return self._chains

    def _some(self, steps: Array, count: int = 2400) -> Array:
        draws = steps[len(steps) // 4 :].reshape(-1, steps.shape[2])
        return self._rng.permutation(draws)[:count]

    def _error(self, draws: Array, heat: float) -> float:
        """How far the surrogate's error may move a quantile, in standard deviations, by importance weights."""
        design, factors = self._design, self._factors(draws)
        usual = self._log_density(1.0, draws) * (1 - 1 / heat)
        errors = np.clip(design.surprise * design.surface.errors(draws, REALISATIONS, self._rng) * factors, -5, 5)
        logs = np.vstack([usual, usual + design.surface(draws)[1] * factors + errors])
        weights = scipy.special.softmax(logs, axis=1)
        shifts = []
        for column in draws.T:
            order = np.argsort(column)
            sums = np.cumsum(weights[:, order], axis=1) - weights[:, order] / 2
            found = np.array([np.interp(QUANTILES, each, column[order]) for each in sums])
            deviation = np.sqrt(weights[0] @ (column - weights[0] @ column) ** 2)
            shifts.append(np.abs(found[1:] - found[0]).max(axis=1) / deviation)
        return float(np.sqrt(np.mean(np.max(shifts, axis=0) ** 2)))

    def _least_known(self, draws: Array, count: int) -> Array:
        surface, factors = self._design.surface, self._factors(draws)
        values, penalties = surface(draws)
        doubts = (surface.deviation(draws) + penalties) * factors
        heights = np.minimum((surface.observed.min() - values) * factors + doubts, 0.0)
        return draws[surface.response.picks(draws, doubts**2 * np.exp(heights / 2), count)]

    def _check(self, draws: Array) -> Asking[bool]:
        """Call at fresh draws: some at random, and some where the surrogate is least sure."""
        design, count = self._design, max(len(self._design.z), 3)
        before, weights = design.surface, scipy.special.softmax(self._log_density(1.0, draws) * (1 - 1 / self._heat))
        random = self._rng.choice(draws, count, replace=False, p=weights)
        error, design.surprise = self._error(draws, self._heat) / design.surprise, 1.0
        misses, expected = yield from design.add(np.vstack([random, self._least_known(draws, count)]))
        ratio = np.sqrt(np.mean((misses / expected) ** 2)) if len(misses) else 1.0
        spread = np.sqrt(np.mean(((design.surface(random)[0] - before(random)[0]) * self._factors(random)) ** 2))
        return bool(max(ratio, 1.0) * error <= 1.5 * PARAMETER_GOAL and spread <= LARGEST_MISS and np.isfinite(ratio))

    def _enclose(self) -> Asking[bool]:
        """Call at the ends of far profiles until the data closes them. True if one was in doubt.

        The penalty can rise so steeply that no draw feels it, and would then cut a plateau short unseen.
        """
        design, moved = self._design, False
        for _ in range(MOST_ROUNDS):
            ends = self._profiles.unsure_ends(UNSURE_END if self._has_called_ends else 0.0)
            if not ends or design.is_spent:
                break
            moved, self._has_called_ends = moved or self._has_called_ends, True
            if not len((yield from design.add(np.array(ends)))[0]):
                break
            yield from self._refuse_improper(design.surface.points[:0])
        return moved

    def _on_plateau(self, z: Array, values: Array) -> Mask:
        """(k, 2, p): which points lie far out on a side that nothing but the data could close, with a low criterion."""
        design = self._design
        low = (values - design.surface.observed.min()) * self._factors(z) < PLATEAU
        beyond = np.stack([z <= design.far[0], z >= design.far[1]], axis=1)
        return beyond & design.unbounded & ~design.space.has_prior & low[:, None, None]

    def _refuse_improper(self, draws: Array) -> Asking[None]:
        """Only a call can prove a plateau, so one is made if these draws have reached any."""
        design = self._design
        if len(draws) and len(
            suspects := draws[self._on_plateau(draws, design.surface.cautious(draws)).any(axis=(1, 2))]
        ):
            yield from design.add(suspects[:1])
        for side, index in np.argwhere(self._on_plateau(design.surface.points, design.surface.observed).any(axis=0)):
            far = design.space.theta(np.where(np.arange(len(design.z)) == index, design.far[side], design.z))
            raise JobError(
                f"The posterior of {design.space.names[index]} cannot be normalised: the data still allows "
                f"{far[design.space.moving[index]]:.3g} and values {('below', 'above')[side]} it. "
                f"Give it a prior or a {('min', 'max')[side]}, and fit again."
            )

    def _sampled(self, is_checked: bool, has_ended: bool = True) -> tuple[Draws, float]:
        """The final draws, and the error that the regression leaves in them."""
        design, thin, p = self._design, 1, len(self._design.z)
        steps, goal = max(LEAST_STEPS, 4 * self._count // WALKERS), max(EFFECTIVE, 2 * self._count)
        self._advance(1.0, EXPLORING_STEPS)
        self._advance(1.0, EXPLORING_STEPS)
        while True:
            found = self._advance(1.0, steps * min(thin, LONGEST), -(-thin // LONGEST))
            whole, r_hat = chains.effective_size(found), chains.r_hat(found)
            chance, error = chains.chance_error(found.reshape(-1, p), whole), self._error(self._some(found, 6000), 1.0)
            lack = max(
                goal / whole.min(),
                (chance / CHANCE_GOAL) ** 2 * (whole.min() < found[..., 0].size / 2),
                (r_hat.max() - 1) / (GOOD_R_HAT - 1),
            )
            if not lack > 1 or thin == MOST_THINNING or not is_checked or error > 1.5 * PARAMETER_GOAL:
                break
            thin = int(min(np.ceil(1.2 * min(lack, 6) * thin), MOST_THINNING))
        z = chains.thinned(found, self._count, self._rng)
        effective = chains.effective_size(in_chains(z))
        total = float(np.sqrt(error**2 + design.input_error**2 + chance**2))
        status: Literal["converged", "stalled", "running"] = "stalled" if has_ended else "running"
        message = f"The quantiles may be off by {total:.2g} standard deviations, or more"
        if not is_checked:
            message += f": {design.obstacle}." if has_ended else "."
        elif not (r_hat.max() <= GOOD_R_HAT and effective.min() >= self._count / 2):
            message += ": the chains mix too slowly, as they do between modes or along a thin valley."
        elif total > TOLERANCE:
            message += ": a tail is too long for the chains." if chance > CHANCE_GOAL else f": {design.obstacle}."
        else:
            status, message = "converged", f"The quantiles are within an estimated {total:.2g} standard deviations."
        quantiles = np.quantile(found.reshape(-1, p), QUANTILES, axis=0)
        return Draws(status, message, z, quantiles, effective, r_hat, total), error
