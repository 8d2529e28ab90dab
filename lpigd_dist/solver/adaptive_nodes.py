"""Nodes picked among the rows, where they move theta most.

Errors δf and δJ in the interpolated values and slopes change the summed gradient by Jᵀ w δf + δJᵀ ψ, for weights w
and loss slopes ψ. Each cell's regression gives the variance of its share. Slopes cost p calls a node but need only a
few percent of accuracy, so they have their own, coarser cells.
"""

from dataclasses import replace
from math import sqrt

import numpy as np

from lpigd_dist.calls import Array, Indices
from lpigd_dist.interpolation.adaptive import Interpolant, exposure
from lpigd_dist.interpolation.cell import Stake
from lpigd_dist.interpolation.market import EAGER, FRUGAL, buy
from lpigd_dist.interpolation.patchwork import KEPT_SITES, Moments
from lpigd_dist.interpolation.sites import EMPTY
from lpigd_dist.interpolation.table import Table
from lpigd_dist.solver.adaptive_weights import AdaptiveWeights, Sensitivities
from lpigd_dist.solver.nodes import Doubt, Known
from lpigd_dist.solver.reducer import Sums
from lpigd_dist.solver.setting import Setting

FEW_ROWS = 40  # no more sites than this are all nodes
FIRST_NODES = 5  # a parabola, and two more to see how good it is
SAMPLED_ABOVE = 3 * KEPT_SITES  # with more sites, the search finds its way on a sample first
UNCANCELLED, UNCANCELLED_SLOPES = 0.1, 0.5  # errors are never trusted to cancel in the sum to below this share
ALIGNED = 0.3  # the correlation of δf with δJ, whose product does not cancel: what nodes miss, they miss in both
MARGIN, SHARP_MARGIN = 1.6, 2.5  # a decay fitted to few nodes understates the error, and more so beside a kink
GROWTH = 0.6  # of a cell's nodes in one round
BUSY_GROWTH, IDLE_GROWTH = 1.2, 4.0  # the least and the most with many workers
CALLS_A_WORKER = 8  # that new nodes may add to a round before the least applies
AUDITS = 3  # at the least
NODES_A_SUSPECT, MOST_SUSPECTS = 12, 6  # an audit also takes the rows that pull hardest against the interpolant
MATERIAL = 0.3  # times the tolerance: a smaller miss, against a typical residual or slope, is no reason to look closer
LOOSEST_AUDIT = 0.2  # a looser tolerance is audited as this one, since a small miss can betray a large feature
BEYOND_NOISE = 6.0  # a miss within this many times the oracle's noise is no miss either
FIRST_CALLS_A_WORKER, MOST_FIRST = 4, 64  # idle workers buy first nodes, which saves a round or two
NOISE_PULL = 1.5  # of pure noise on a function of norm 1, with a margin
MISFIT_PULL = 0.4  # the share of a wrong model's misfit that such a function may line up with
ONE = np.ones((1, 1))


class AdaptiveNodes:
    def __init__(self, setting: Setting) -> None:
        self.sites, self._setting = setting.sites, setting
        rng, measured, first = np.random.default_rng(setting.method.seed), setting.measured, _first_nodes(setting)
        self._pace = EAGER if setting.wide else FRUGAL
        self._values = Interpolant(self.sites, first, self._pace, rng)
        self._slopes = None if measured is None else Interpolant(self.sites, first, self._pace, rng)
        self._interpolants = [self._values, self._slopes] if self._slopes else [self._values]
        cells = self._values.patchwork
        limit = KEPT_SITES if len(self.sites) > SAMPLED_ABOVE and not len(cells.exact) else len(self.sites)
        self.weights = AdaptiveWeights(cells, None, measured.take(self.sites.rows) if measured else None, limit)
        self._stakes: tuple[list[Stake], list[Stake]] = [], []
        self._plain: list[Stake] = []
        self._suspects = self._witnesses = self._tested = EMPTY
        self._rank, self._own_slopes, self._searched = len(setting.space), False, False

    def wanted(self) -> tuple[Indices, Indices]:
        if self._slopes is None:
            return np.union1d(self._values.wanted, self._witnesses), EMPTY
        sloped = self._slopes.wanted
        self._values.include(sloped)
        valued = np.union1d(self._values.wanted, self._witnesses)
        if self._own_slopes:
            self._slopes.include(self._values.wanted)
            return np.union1d(valued, self._slopes.wanted), EMPTY
        return valued, sloped

    def tested(self) -> Indices:
        return self._tested

    def learn(self, known: Known) -> None:
        self._witnesses = self._tested = EMPTY
        self._values.learn(known.values, known.scaled, known.scaled_noise)
        if self._slopes is not None:
            self._own_slopes = not known.slope_noise.any()
            noise = known.scaled_noise * float(np.linalg.norm(known.slope_noise @ known.whiten))
            self._slopes.learn(known.slopes, lambda J: J @ known.whiten * known.importance[:, None], noise)
        cells = self._values.patchwork, self._slopes.patchwork if self._slopes else None
        if self._slopes is not None or cells[0].cells != self.weights.value_cells.cells or not cells[0].cells:
            self.weights = replace(self.weights, value_cells=cells[0], slope_cells=cells[1])

    def weights_for(self, known: Known) -> AdaptiveWeights:
        cells = self.weights.value_cells.adapted(known.values, known.scaled, known.scaled_noise)
        if self._slopes is None and cells.cells == self.weights.value_cells.cells:
            return self.weights  # which has its weights collapsed already
        return replace(self.weights, value_cells=cells, sensitive=False)

    def doubt(self, known: Known, sums: Sums) -> Doubt:
        found: Sensitivities = sums.moments
        self._suspects, self._rank = found.suspects, max(known.whiten.shape[1], 1) if known.whiten.ndim else 1
        values, slopes, (at_exact, floor) = self._checked_stakes(known, found)
        sharp = any(each.sharp or (each.cornered and self._setting.fine) for each in self._interpolants)
        for interpolant in self._interpolants if sharp else ():
            interpolant.sharpen()
        values, slopes = ([s.scaled(SHARP_MARGIN if sharp else MARGIN) for s in stakes] for stakes in (values, slopes))
        blur = sum(stake.exposure * stake.mean_variance for stake in slopes) / self._rank
        aligned = max(ALIGNED**2 * min(blur, 1.0) * self.weights.limit, 1.0)
        values = [stake.exposed(max(UNCANCELLED**2 * stake.sites_a_node, aligned)) for stake in values]
        self._stakes = values, slopes
        from_slopes = sum(stake.exposed(UNCANCELLED_SLOPES**2).cost for stake in slopes)
        total = max(at_exact + from_slopes + sum(stake.cost for stake in values), floor)
        share, pull = self.weights.limit / len(self.sites), self._pull(found)
        doubt = Doubt(sqrt(total), sqrt(floor), sqrt(blur), sqrt(from_slopes), sharp, share, pull)
        return replace(doubt, loss=self._loss_error(known, pull)) if self._setting.method.starts > 1 else doubt

    def refine(self, goal: float, blur: float) -> bool:
        (values, slopes), growth = self._stakes, self._growth
        price, paid = 1.0 if self._own_slopes else len(self._setting.space) + 1.0, self._values.wanted
        for_slopes = []
        if self._slopes is not None:
            blurred = [Stake.pointwise(stake.cell, stake.exposure) for stake in slopes]
            buy(self._slopes.offers(blurred, price, paid, growth), blur**2 * self._rank, self._pace)
            if self._slopes.pending and self._slopes.rough:  # the data may show a feature that no node has met
                self._slopes.include(self._suspects[:1])
            self._values.include(self._slopes.wanted)
            for_slopes = self._slopes.offers([s.exposed(UNCANCELLED_SLOPES**2) for s in slopes], price, paid, growth)
        buy(self._values.offers(values, 1.0, EMPTY, growth) + for_slopes, goal**2, self._pace)
        return self._pending

    def refine_loss(self, share: float) -> Indices:
        offers = self._values.offers(self._plain, 1.0, EMPTY, self._growth)
        buy(offers, share**2 * sum(offer.cost for offer in offers), self._pace)
        return self._values.wanted

    def adopt(self, ids: Indices) -> None:
        self._values.include(ids)

    def audit(self, thorough: bool) -> bool:
        if thorough and not self._searched:
            self.forget_audits()
        wider, self._searched = (len(self._suspects) // 4 if thorough else 0), self._searched or thorough
        rough = any(interpolant.rough for interpolant in self._interpolants)
        suspects = self._suspects[: 1 + wider + min(len(self.weights.nodes) // NODES_A_SUSPECT, MOST_SUSPECTS)]
        new, self._witnesses = self._values.audit(AUDITS + wider, suspects, rough, self._setting.fine)
        if self._slopes is not None:
            rim = self._slopes.witnesses(rough, self._setting.fine)
            if self._own_slopes:
                self._witnesses = np.union1d(self._witnesses, rim)
            elif len(new) or len(rim):
                valued = self._values.wanted if rough else new
                self._tested = np.setdiff1d(np.union1d(valued, rim), self._slopes.wanted)
        return self._pending or bool(len(self._witnesses) or len(self._tested))

    def forget_audits(self) -> None:
        for interpolant in self._interpolants:
            interpolant.forget_audits()

    def widen(self) -> bool:
        sampled = self.weights.limit < len(self.sites)
        if sampled:
            self.weights = replace(self.weights, limit=len(self.sites))
        return sampled

    @property
    def _pending(self) -> bool:
        return any(interpolant.pending for interpolant in self._interpolants)

    @property
    def _growth(self) -> float:
        """Many workers buy far ahead only while rounds are short, or to corner a kink, which takes many rounds."""
        if not self._setting.wide:
            return GROWTH
        differenced = len(self._slopes.wanted) if self._slopes and not self._own_slopes else 0
        calls = len(self.weights.nodes) + differenced * len(self._setting.space)
        room = np.inf if self._values.sharp else CALLS_A_WORKER * self._setting.width / calls
        return float(np.clip(room, BUSY_GROWTH, IDLE_GROWTH))

    def _loss_error(self, known: Known, pull: float) -> float:
        self._plain = self._values.plain_stakes(known.values, known.scaled)
        rows_a_line = len(self.sites.rows) / self.sites.line_start[-1]
        missed = MARGIN * sqrt(rows_a_line * sum(stake.cost for stake in self._plain))
        return missed * (pull + missed / 2)

    def _pull(self, found: Sensitivities) -> float:
        """Residuals that are noise cancel against any smooth function. Those of a wrong model do not."""
        unused = self._setting.wide and self._setting.method.starts == 1  # no slopes are carried, no losses compared
        if unused or self._slopes is None or found.slopes is None:
            return np.inf
        return float(np.hypot(NOISE_PULL, MISFIT_PULL * sqrt(self._slopes.patchwork.smooth_part(found.slopes))))

    def _checked_stakes(self, known: Known, found: Sensitivities) -> tuple[list[Stake], list[Stake], Array]:
        """The stakes of the values and of the slopes, raised by what audits have found, and the cost of noise."""
        least_miss = MATERIAL * min(self._setting.method.tolerance, LOOSEST_AUDIT)
        if self._slopes is None or found.slopes is None:
            values, slopes = self._values.stakes(known.values, known.scaled, found.values, ONE), []
            noise = _noise_cost(found.values, ONE, np.array([known.scaled_noise**2]))
            least_miss *= np.sqrt((self._rank if known.whiten.ndim else len(known.noise)) / len(self.sites.rows))
        else:
            values = self._values.stakes(known.values, lambda f: f[..., None], found.values, known.whiten)
            slopes = self._slopes.stakes(known.slopes, lambda J: J @ known.whiten, found.slopes, ONE)
            slopes = _scaled(slopes, self._check_slopes(self._slopes, known, least_miss))
            in_slopes = known.noise**2 * np.sum((known.slope_noise @ known.whiten) ** 2)
            noise = _noise_cost(found.values, known.whiten, known.noise**2) + _noise_cost(found.slopes, ONE, in_slopes)
        least_miss = max(least_miss, BEYOND_NOISE * known.scaled_noise)
        return _scaled(values, self._values.check(known.values, known.values, known.scaled, least_miss)), slopes, noise

    def _check_slopes(self, interpolant: Interpolant, known: Known, least_miss: float) -> Array:
        if self._own_slopes:
            expected = found = Table(known.slopes.lines, known.slopes.data @ known.whiten.sum(axis=1))
        else:
            expected, found = Table(known.slopes.lines, known.slopes.data @ known.heading), known.changes
        typical = np.sqrt(np.mean(np.sum((expected.data * known.importance) ** 2, axis=1)))
        noise = known.scaled_noise * (1 + np.linalg.norm(known.slope_noise @ known.heading)) * (not self._own_slopes)
        return interpolant.check(expected, found, known.scaled, max(least_miss * typical, BEYOND_NOISE * noise))


def _first_nodes(setting: Setting) -> int:
    sites = setting.sites
    if setting.method.nodes == "all" or len(sites) <= FEW_ROWS:
        return len(sites)
    first = FIRST_NODES
    if setting.measured:  # more numbers than parameters
        numbers = setting.measured.y.shape[1] * int(sites.line_start[-1]) // len(sites) * int(sites.family.max() + 1)
        first = max(first, -(-(len(setting.space) + 2) // numbers))
    if not setting.wide:
        return first
    price = len(setting.space) + 1
    return max(
        2 * max(first, len(sites.continuous) + 3), min(int(FIRST_CALLS_A_WORKER * setting.width / price), MOST_FIRST)
    )


def _scaled(stakes: list[Stake], factors: Array) -> list[Stake]:
    return [stake.scaled(factor) for stake, factor in zip(stakes, factors, strict=True)]


def _noise_cost(moments: Moments, whiten: Array, variance: Array) -> Array:
    """What the oracle's noise costs at the sites that are exact, and what it would if all were."""
    costs = [float(np.sum(exposure(second, whiten) * variance)) for second in moments.second]
    return np.array([costs[-1], sum(costs)])
