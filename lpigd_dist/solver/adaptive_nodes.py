"""Nodes picked among the rows, where they move theta most.

Errors δf and δJ in the interpolated values and slopes change the summed gradient by Jᵀ w δf + δJᵀ ψ, for weights w
and loss slopes ψ. Each cell's regression gives the variance of its share. Slopes cost p calls a node but need only a
few percent of accuracy, so they have their own, coarser cells.
"""

from dataclasses import replace

import numpy as np

from lpigd_dist.calls import Array, Indices
from lpigd_dist.interpolation.adaptive import Interpolant, buy, exposure
from lpigd_dist.interpolation.cell import Stake
from lpigd_dist.interpolation.patchwork import KEPT_SITES, Moments
from lpigd_dist.solver.adaptive_weights import AdaptiveWeights, Sensitivities
from lpigd_dist.solver.nodes import EMPTY, Doubt, Known
from lpigd_dist.solver.reducer import Sums
from lpigd_dist.solver.setting import Setting

FEW_ROWS = 40  # no more sites than this are all nodes
SAMPLED_ABOVE = 3 * KEPT_SITES  # with more sites, the search finds its way on a sample first
UNCANCELLED = 0.1  # errors of the values are never trusted to cancel in the sum to below this share
UNCANCELLED_SLOPES = 0.5
GROWTH, WIDE_GROWTH = 0.6, 1.5  # of a cell's nodes in one round
VALUE_AUDITS, SLOPE_AUDITS = 3, 1  # at the least
ONE = np.ones((1, 1))


class AdaptiveNodes:
    def __init__(self, setting: Setting) -> None:
        self.sites, self._setting = setting.sites, setting
        rng = np.random.default_rng(setting.method.seed)
        measured, p = setting.measured, len(setting.space)
        lines = self.sites.line_start[-1] // len(self.sites)
        first = 5 if measured is None else max(-(-(p + 2) // (lines * measured.y.shape[1])), 4)
        if setting.wide:
            first = 2 * max(first, len(self.sites.continuous) + 3)
        if setting.method.nodes == "all" or len(self.sites) <= FEW_ROWS:
            first = len(self.sites)
        self._values = Interpolant(self.sites, first, rng)
        self._slopes = None if measured is None else Interpolant(self.sites, first, rng)
        sampled = len(self.sites) > SAMPLED_ABOVE and not len(self._values.patchwork.exact)
        in_order = measured.take(self.sites.rows) if measured else None
        self.weights = AdaptiveWeights(
            self._values.patchwork, None, in_order, KEPT_SITES if sampled else len(self.sites)
        )
        self._stakes: tuple[list[Stake], list[Stake]] = [], []
        self._suspects, self._rank, self._own_slopes, self._searched = EMPTY, p, False, False

    def wanted(self) -> tuple[Indices, Indices]:
        if self._slopes is None:
            return self._values.wanted, EMPTY
        if self._own_slopes:
            self._slopes.include(self._values.wanted)
        sloped = self._slopes.wanted
        self._values.include(sloped)
        return self._values.wanted, sloped

    def learn(self, known: Known) -> None:
        if self._slopes is None:
            noise = float(np.linalg.norm(np.dot(np.diag(known.noise), known.whiten))) if known.whiten.ndim else 0.0
            self._values.learn(known.values, lambda g: np.dot(g, known.whiten)[:, :, None], noise)
            cells = self._values.patchwork
            if cells.cells != self.weights.value_cells.cells or len(cells.exact) != len(self.weights.value_cells.exact):
                self.weights = replace(self.weights, value_cells=cells)
            return
        self._own_slopes = not known.slope_noise.any()
        importance, noise = known.importance[:, None], float(np.linalg.norm(known.noise * known.importance))
        strays = self._values.learn(known.values, lambda f: f[..., None] * importance, noise)
        slope_noise = noise * float(np.linalg.norm(known.slope_noise @ known.whiten))
        self._slopes.learn(known.slopes, lambda J: J @ known.whiten * importance, slope_noise)
        self._strays = strays
        self.weights = replace(self.weights, value_cells=self._values.patchwork, slope_cells=self._slopes.patchwork)

    def doubt(self, known: Known, sums: Sums) -> Doubt:
        found: Sensitivities = sums.moments
        self._suspects, self._rank = found.suspects, max(known.whiten.shape[1], 1) if known.whiten.ndim else 1
        if self._slopes is None or found.slopes is None:
            values = self._values.stakes(known.values, lambda g: np.dot(g, known.whiten)[:, :, None], found.values, ONE)
            slopes = []
            whitened = known.noise[:, None] * known.whiten if known.whiten.ndim else known.noise * known.whiten
            exact, floor = _noise_cost(found.values, ONE, np.sum(whitened**2, keepdims=True).ravel())
        else:
            values = self._values.stakes(known.values, lambda f: f[..., None], found.values, known.whiten)
            slopes = self._slopes.stakes(known.slopes, lambda J: J @ known.whiten, found.slopes, ONE)
            in_slopes = known.noise**2 * np.sum((known.slope_noise @ known.whiten) ** 2)
            exact, floor = _noise_cost(found.values, known.whiten, known.noise**2) + _noise_cost(
                found.slopes, ONE, in_slopes
            )
        values = [stake.exposed(max(UNCANCELLED**2 * stake.sites_a_node, 1.0)) for stake in values]
        self._stakes = values, slopes
        pointwise = sum(stake.exposure * stake.mean_variance for stake in slopes)
        from_slopes = sum(stake.exposed(UNCANCELLED_SLOPES**2).cost for stake in slopes)
        error = exact + from_slopes + sum(stake.cost for stake in values)
        return Doubt(*np.sqrt([max(error, floor), floor, pointwise / self._rank, from_slopes]).tolist())

    def refine(self, goal: float, blur: float) -> bool:
        values, slopes = self._stakes
        growth = WIDE_GROWTH if self._setting.wide else GROWTH
        offers = self._values.offers(values, 1.0, EMPTY, growth)
        if self._slopes is None:
            return buy(offers, sum(offer.cost for offer in offers) - goal**2)
        price = 1.0 if self._own_slopes else len(self._setting.space) + 1.0
        paid = self._values.wanted
        self._slopes.include(self._strays)
        blurred = [Stake.pointwise(stake.cell, stake.exposure) for stake in slopes]
        sharper = self._slopes.offers(blurred, price, paid, growth)
        bought = buy(sharper, sum(offer.cost for offer in sharper) - blur**2 * self._rank)
        offers += self._slopes.offers([stake.exposed(UNCANCELLED_SLOPES**2) for stake in slopes], price, paid, growth)
        return buy(offers, sum(offer.cost for offer in offers) - goal**2) or bought

    def audit(self, thorough: bool) -> bool:
        if thorough and not self._searched:
            self.forget_audits()
        wider, self._searched = (len(self._suspects) // 4 if thorough else 0), self._searched or thorough
        asked = self._values.audit(VALUE_AUDITS + wider, self._suspects[: 1 + wider])
        if self._slopes is not None:
            asked |= self._slopes.audit(SLOPE_AUDITS + wider, np.r_[self._strays, self._suspects[:wider]])
        return asked

    def forget_audits(self) -> None:
        for interpolant in (self._values, self._slopes):
            if interpolant is not None:
                interpolant.forget_audits()

    def widen(self) -> bool:
        sampled = self.weights.limit < len(self.sites)
        if sampled:
            self.weights = replace(self.weights, limit=len(self.sites))
        return sampled


def _noise_cost(moments: Moments, whiten: Array, variance: Array) -> Array:
    """What the oracle's noise costs at the sites that are exact, and what it would if all were."""
    costs = [float(np.sum(exposure(second, whiten) * variance)) for second in moments.second]
    return np.array([costs[-1], sum(costs)])
