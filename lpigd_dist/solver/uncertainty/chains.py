"""Markov chains on a density that is cheap, by emcee, and their diagnostics, by ArviZ."""

from collections.abc import Callable
from dataclasses import dataclass

import emcee
import numpy as np

from lpigd_dist.calls import Array
from lpigd_dist.solver.surrogate.regression import upper_root

WALKERS = 80
COMPONENTS = 28  # This many follow a curved valley.
TAILS = 5.0  # The proposals have Student's tails with these degrees of freedom, so as to cover the density's.
QUANTILES = np.array([0.025, 0.5, 0.975])

LogDensity = Callable[[Array], Array]


@dataclass(frozen=True)
class Mixture:
    """Student's distributions around clusters of earlier draws. As a proposal it crosses a valley in one step."""

    shares: Array  # (components,)
    means: Array  # (components, p)
    roots: Array  # (components, p, p)
    inverses: Array

    @classmethod
    def of(cls, draws: Array, rng: np.random.Generator) -> "Mixture":
        draws, p = rng.permutation(np.unique(draws, axis=0))[:4000], draws.shape[1]
        whole = _root(draws, np.diag(1e-18 * draws.var(axis=0) + 1e-300))
        clusters = [draws]
        # The largest cluster is halved along its longest axis, in units of each parameter's own spread.
        while len(clusters) < COMPONENTS and len(max(clusters, key=len)) > 60 * p:
            clusters.sort(
                key=lambda each: len(each) * np.sum((each / draws.std(axis=0)).var(axis=0)) * (len(each) > 60 * p)
            )
            centred = (clusters[-1] - clusters[-1].mean(axis=0)) / draws.std(axis=0)
            along = centred @ np.linalg.svd(centred, full_matrices=False)[2][0]
            cut = np.clip(0.0, *np.quantile(along, [0.2, 0.8]))
            clusters[-1:] = clusters[-1][along <= cut], clusters[-1][along > cut]
        roots = np.array([whole, *(_root(each, 1e-6 * whole @ whole.T) for each in clusters)])
        shares = np.array([len(draws) / 4, *map(len, clusters)])
        means = np.array([each.mean(axis=0) for each in (draws, *clusters)])
        return cls(shares / shares.sum(), means, roots, np.linalg.inv(roots))

    def log_density(self, z: Array) -> Array:
        """Up to a constant."""
        squares = np.sum((self.inverses @ (z - self.means[:, None]).transpose(0, 2, 1)) ** 2, axis=1)
        heights = np.log(self.shares) - np.log(np.abs(np.diagonal(self.roots, axis1=1, axis2=2))).sum(axis=1)
        return np.logaddexp.reduce(heights[:, None] - (TAILS + z.shape[1]) / 2 * np.log1p(squares / TAILS), axis=0)

    def propose(self, z: Array, random: np.random.RandomState) -> tuple[Array, Array]:
        chosen = random.choice(len(self.shares), len(z), p=self.shares)
        noise = random.normal(size=z.shape) / np.sqrt(random.chisquare(TAILS, (len(z), 1)) / TAILS)
        new = self.means[chosen] + np.einsum("kij,kj->ki", self.roots[chosen], noise)
        return new, np.subtract(*np.split(self.log_density(np.vstack([z, new])), 2))


def _root(draws: Array, floor: Array) -> Array:
    """The lower triangular root of their covariance plus `floor`, which is never formed."""
    lines = np.vstack([(draws - draws.mean(axis=0)) / np.sqrt(len(draws)), np.linalg.cholesky(floor).T])
    return upper_root(lines).T


def advance(density: LogDensity, earlier: Array, steps: int, rng: np.random.Generator, thin: int = 1) -> Array:
    """(steps, walkers, p) draws that go on from the `earlier` ones, and learn their proposal from those."""
    _, walkers, p = earlier.shape
    mixture = Mixture.of(earlier[len(earlier) // 3 :].reshape(-1, p), rng)
    moves = [(emcee.moves.MHMove(mixture.propose), 0.8), (emcee.moves.DEMove(), 0.1), (emcee.moves.StretchMove(), 0.1)]
    sampler = emcee.EnsembleSampler(walkers, p, density, moves=moves, vectorize=True)
    state = emcee.State(earlier[-1], random_state=np.random.RandomState(rng.integers(2**32)).get_state())
    sampler.run_mcmc(state, steps, thin_by=thin, skip_initial_state_check=True)
    return np.asarray(sampler.get_chain())


def effective_size(chains: Array) -> Array:
    """(p,) for (steps, chains, p) draws: the less of the bulk's and the tails'."""
    from arviz_stats.base import array_stats  # It takes a second to import.

    kinds = ({"method": "bulk"}, {"method": "tail", "prob": (0.05, 0.95)})
    return np.minimum(*(array_stats.ess(chains.T, **kind) for kind in kinds))


def r_hat(chains: Array) -> Array:
    from arviz_stats.base import array_stats

    return np.asarray(array_stats.rhat(chains.T))


def chance_error(draws: Array, effective: Array) -> float:
    """The largest Monte Carlo error of a quantile of the (k, p) draws, in standard deviations."""
    errors = []
    for column, size in zip(draws.T, effective, strict=True):
        shift = np.sqrt(QUANTILES * (1 - QUANTILES) / size)
        low, high = np.quantile(column, np.clip([QUANTILES - shift, QUANTILES + shift], 0, 1))
        errors.append((high - low).max() / 2 / column.std())
    return float(max(errors))


def thinned(chains: Array, count: int, rng: np.random.Generator) -> Array:
    """(count, p), walker after walker. Of several even thinnings, this keeps the chains' own quantiles best."""
    draws = chains.transpose(1, 0, 2).reshape(-1, chains.shape[2])
    spacing, quantiles = len(draws) // count, np.quantile(draws, QUANTILES, axis=0)
    starts, walker = np.arange(count) * len(draws) // count, np.arange(count) * chains.shape[1] // count
    options = (draws[starts + np.take(rng.integers(spacing, size=chains.shape[1]), walker)] for _ in range(30))
    return min(
        options, key=lambda each: np.max(np.abs(np.quantile(each, QUANTILES, axis=0) - quantiles) / draws.std(axis=0))
    )
