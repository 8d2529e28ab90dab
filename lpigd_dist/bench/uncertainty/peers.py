"""The likelihood on all rows, written out plainly, and MINOS and emcee on it."""

from collections.abc import Callable
from dataclasses import dataclass

import emcee
import numpy as np
import scipy

from lpigd_dist.bench.calls.case import Case
from lpigd_dist.calls import Array
from lpigd_dist.solver.uncertainty.chains import QUANTILES, Mixture

Loss = Callable[[Array], Array]  # (k, p) values of z to minus their log-likelihoods

EFFECTIVE = 2000
WEIGHED = 16_000  # So many draws give the judge's quantiles to about 0.03 standard deviations each.


def exact_loss(case: Case, z: Array) -> Array:
    """For Gaussian errors, with an estimated noise eliminated."""
    problem = case.problem
    assert problem.y is not None
    y, measured = np.nan_to_num(case.transformed(problem.y)), ~np.isnan(problem.y)
    root, counts = measured / (1.0 if problem.sigma is None else problem.sigma), measured.sum(axis=0)
    with np.errstate(all="ignore"):
        outputs = (case.transformed(case.oracle(case.lines, case.natural(each)).reshape(y.shape)) for each in z)
        squares = np.array([np.einsum("ij,ij->j", misses, misses) for misses in ((f - y) * root for f in outputs)])
    if problem.absolute_sigma:
        losses = squares.sum(axis=1) / 2
    else:
        losses = (
            np.log(squares) @ counts / 2 if problem.sigma is None else counts.sum() * np.log(squares.sum(axis=1)) / 2
        )
    return np.where(np.isnan(losses), np.inf, losses)


@dataclass
class Counted:
    loss: Loss
    evaluations: int = 0

    def __call__(self, z: Array) -> Array:
        self.evaluations += len(z)
        return self.loss(z)


def minos(case: Case, loss: Loss, z: Array, errors: Array, thresholds: Array) -> Array:
    """(p, 2) ends in z, from the fit's answer and its errors. An end that MINOS did not find is NaN."""
    from iminuit import Minuit

    least, ends = loss(z[None])[0], np.full((len(z), 2), np.nan)
    minuit = Minuit(lambda u: loss((z + errors * u)[None])[0] - least, np.zeros(len(z)))
    minuit.limits, minuit.errors = ((np.array(case.bounds) - z) / errors).T, 0.1
    for index, threshold in enumerate(thresholds):
        if minuit.errordef != threshold or not minuit.valid:
            minuit.errordef = threshold
            minuit.migrad()
        if minuit.valid:
            found = minuit.minos(index, cl=scipy.special.erf(np.sqrt(0.5))).merrors[f"x{index}"]
            moves = np.where([found.lower_valid, found.upper_valid], [found.lower, found.upper], np.nan)
            ends[index] = z[index] + errors[index] * (minuit.values[index] + moves)
    return ends


def ensemble(loss: Loss, starts: Array, steps: int, seed: int) -> tuple[Array, float]:
    """emcee's draws with its default move, and how many such runs 2,000 effective draws take.

    That favours emcee twice: it starts from draws of the posterior, and a short run understates its correlation time.
    """
    sampler = emcee.EnsembleSampler(*starts.shape, lambda z: -loss(z), vectorize=True)
    sampler.run_mcmc(emcee.State(starts, random_state=np.random.RandomState(seed).get_state()), steps)
    return sampler.get_chain(flat=True), EFFECTIVE * sampler.get_autocorr_time(tol=0).max() / len(starts) / steps


def weighed_quantiles(loss: Loss, draws: Array, count: int, rng: np.random.Generator) -> tuple[Array, Array, float]:
    """(3, p) quantiles, (p,) standard deviations and the effective size, by importance sampling around the draws."""
    mixture = Mixture.of(draws, rng)
    z = mixture.propose(np.tile(draws[0], (count, 1)), np.random.RandomState(rng.integers(2**32)))[0]
    weights = scipy.special.softmax(
        -np.concatenate([loss(part) for part in np.array_split(z, count // 1000)]) - mixture.log_density(z)
    )
    quantiles = np.quantile(z, QUANTILES, axis=0, weights=weights, method="inverted_cdf")
    return quantiles, np.sqrt(weights @ (z - weights @ z) ** 2), float(1 / (weights @ weights))
