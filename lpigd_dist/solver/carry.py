"""Slopes at a new theta, from those at the last one and from differences at a few nodes.

Most of what a move does to a Jacobian is to mix its columns, as a change of variables would. Most of the rest has the
shape of the move's own second-order remainder, which the values show at every node. So a regression on those p + 1
columns needs only a few more than p nodes, and what it leaves at them tells how far it can be trusted.
"""

from collections.abc import Callable

import numpy as np

from lpigd_dist.calls import Array, Indices
from lpigd_dist.interpolation.sites import Sites
from lpigd_dist.interpolation.table import Table
from lpigd_dist.solver.caller import Asking
from lpigd_dist.solver.survey import Carried, Point, Survey

# The error that carrying may add:
OF_THE_STEP, OF_THE_DOUBT, MOST_BLUR = 0.25, 0.5, 0.3
INHERITED = 0.7  # of that: slopes with a larger blur from before are differenced, not carried on
SPARE_NODES = 4  # beyond those that determine the mixture
WORTHWHILE = 1.3  # times the nodes that get differences, that there must be
CANDIDATES = 4000  # lines that stand for all nodes
MARGIN = 1.5  # few spare nodes may understate the miss
CROSSED = 10.0  # times the median: a remainder that a node may owe to a kink, so that it gets differences
NEGLIGIBLE = 1e-9


def carry(
    old: Point, new: Point, survey: Survey, sites: Sites, allowed: float, difference: Callable[[Indices], Asking[None]]
) -> Asking[None]:
    """Give `new` its slopes, if that shifts the answer by less than `allowed` or than the fit will yet move it.

    `difference` gives it those at some nodes. They are kept either way, so a failure wastes no call.
    """
    model, doubt, lines = survey.quadratic, survey.doubt, old.slopes.lines
    most = min(max(allowed, OF_THE_STEP * model.distance, OF_THE_DOUBT * doubt.error) / doubt.pull, MOST_BLUR)
    # A direction without effect turns as theta moves, and any error would give it one.
    if not most or not 0 < model.axes.whiten.shape[1] == model.root.any(axis=0).sum():
        return
    remainder = new.values[lines] - old.values[lines] - old.slopes.data @ (new.z - old.z)
    owners, sizes = sites.owners(lines), np.abs(remainder * survey.importance).max(axis=1)
    unfit = owners[sizes > CROSSED * np.median(sizes)]
    inherited = old.carried.blur if old.carried else 0.0
    if old.carried and inherited > INHERITED * most:
        unfit, inherited = np.union1d(unfit, sites.owners(old.carried.lines)), 0.0
    sample = np.flatnonzero(~np.isin(owners, unfit))[: max(CANDIDATES, 4 * len(new.z))]
    if not old.slopes.data[sample].any():
        return
    mixture = _Mixture(old.slopes, remainder, sample, survey)
    probed = mixture.choose(owners[sample])
    if len(np.setdiff1d(owners, unfit)) < WORTHWHILE * len(probed):
        return
    yield from difference(np.union1d(probed, unfit))
    slopes, blur = mixture.fit(sites.lines(probed), new.slopes)
    if (blur := float(np.hypot(blur, inherited))) < most:
        new.carried = Carried(lines[~new.slopes.holds(lines)], blur)
        new.slopes = new.slopes.plus(lines, slopes)


class _Mixture:
    """The regression. `sample` has positions in the old slopes' table."""

    def __init__(self, old: Table, remainder: Array, sample: Indices, survey: Survey) -> None:
        self._old, self._whiten, self._importance = old, survey.quadratic.axes.whiten, survey.importance[:, None]
        whitened, remainder = old.data @ self._whiten, remainder[..., None]
        slopes, known = self._flat(whitened[sample]), self._flat(remainder[sample])
        spanned = np.linalg.lstsq(slopes, known, rcond=None)[0]
        size = np.sqrt(np.mean((known - slopes @ spanned) ** 2) / np.mean(slopes**2))
        novel = (remainder - whitened @ spanned) / (size or np.inf)
        self._features = Table(old.lines, np.concatenate([whitened, novel], axis=-1))
        self._sample = self._flat(self._features.data[sample])

    def choose(self, owners: Indices) -> Indices:
        """Of the sample's sites: those that determine the mixture best, and some at random where slopes are large."""
        ids, owner = np.unique(np.repeat(owners, len(self._importance)), return_inverse=True)
        left, chosen = self._sample.copy(), np.zeros(len(ids), bool)
        sizes = np.bincount(owner, np.sum(left**2, axis=1))
        for _ in range(left.shape[1]):
            squares = np.sum(left**2, axis=1)
            if squares.max() > NEGLIGIBLE * sizes.max():
                chosen[owner[line := squares.argmax()]] = True
                left -= np.outer(left @ left[line], left[line] / squares[line])
        tickets = np.random.default_rng(0).exponential(size=len(sizes)) / (np.sqrt(sizes) + 1e-300)
        chosen[np.argsort(np.where(chosen, np.inf, tickets))[:SPARE_NODES]] = True
        return ids[chosen]

    def fit(self, lines: Indices, new: Table) -> tuple[Array, float]:
        """From the new slopes at these lines: those at all lines, and their blur."""
        features, change = self._flat(self._features[lines]), self._flat(new[lines] - self._old[lines])
        inverse, rank = np.linalg.pinv(features, NEGLIGIBLE), features.shape[1] - 1
        mixture = inverse @ change
        # The new Jacobian has its own weak directions, in which a small miss counts for much.
        turned = np.eye(rank) + mixture[:-1] @ self._whiten
        if np.linalg.cond(turned) > 1 / NEGLIGIBLE:
            return self._old.data, np.inf
        misses = (change - features @ mixture) @ self._whiten @ np.linalg.inv(turned)
        leverage = np.sum((self._sample @ inverse) ** 2) / len(self._sample)
        variance = np.sum(misses**2) / max(len(features) - rank - 1, 1) * (1 + leverage)
        blur = MARGIN * float(np.sqrt(variance / np.mean(self._sample[:, :-1] ** 2)))
        return self._old.data + self._features.data @ mixture, blur

    def _flat(self, columns: Array) -> Array:
        return (columns * self._importance).reshape(-1, columns.shape[-1])
