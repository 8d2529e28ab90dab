"""The lowest of the minima into which a kink splits the optimum, which may lie on the kink itself.

Each row that crosses a kink jolts the gradient, so within a few jolts of one minimum there can be others. A tolerance
finer than that needs them told apart. Values on a simplex around theta show the rows whose kink is near; tangent planes
on both sides give each row's branches, and the quadratic model stands for all other rows.
"""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import scipy

from lpigd_dist.calls import Array, Indices
from lpigd_dist.interpolation.sites import Sites
from lpigd_dist.solver.caller import Asking, CallFailed
from lpigd_dist.solver.carry import CROSSED
from lpigd_dist.solver.setting import Setting
from lpigd_dist.solver.survey import Point, Survey
from lpigd_dist.solver.surveyor import Surveyor

REACH = 12.0  # jolts: how far other minima may lie
MOST_LINES, MOST_SEARCHES = 60, 3
CREASED = 2.0  # a shift that shows a minimum on a kink
CARRIED = 0.3  # of the tolerance
KINK = 0.2  # of a slope: a smaller difference between corners is curvature
BESIDE = 0.1  # of the reach: far enough from a kink to be on its other side
DESCENT = 0.5 * 0.98 ** np.arange(700)  # step lengths, which shrink so that a minimum on a kink is reached too


class Ripples:
    """Once it has found kinks near the answer, it steers the search in the optimiser's place."""

    def __init__(self, surveyor: Surveyor, trusts_quadratic: bool) -> None:
        self._surveyor = surveyor
        self._branches: _Branches | None = None
        self._searches_left = MOST_SEARCHES if trusts_quadratic else 0
        self.lowest: Array | None = None  # by the last survey

    @property
    def creased(self) -> bool:
        """Whether steps are zigzagging across a kink that it has yet to find."""
        surveyor = self._surveyor
        near = surveyor.survey.model.distance < REACH * surveyor.setting.jolt
        return self._due and near and surveyor.curvature.shift > CREASED

    def find(self) -> Asking[bool]:
        """True if there are kinks near enough to matter that were not known."""
        if not self._due:
            return False
        self._branches = None
        with suppress(CallFailed):
            self._branches = yield from _find_branches(self._surveyor)
        self._searches_left = self._searches_left - 1 if self._branches else 0
        if self._branches:
            self.renew_slopes()
        return self._branches is not None

    def follow(self) -> float | None:
        """The new survey's distance from the `lowest` minimum, if that is known."""
        surveyor, branches = self._surveyor, self._branches
        found = branches.lowest(surveyor.survey, surveyor.setting, surveyor.nodes.sites) if branches else None
        self.lowest, distance = found or (None, None)
        return distance

    def renew_slopes(self) -> None:
        """The distance leaves no room for their age."""
        surveyor = self._surveyor
        if surveyor.anchor is not surveyor.point:
            surveyor.renew(CARRIED * surveyor.setting.method.tolerance)

    @property
    def _due(self) -> bool:
        survey = self._surveyor.survey
        matter = self._surveyor.setting.fine and survey.doubt.sharp and survey.model.whiten.size
        return bool(matter and self._searches_left and self.lowest is None)


@dataclass(frozen=True)
class _Branches:
    """Times its `side`, each output of these lines is the higher of two planes."""

    centre: Array
    reach: float  # in standard errors
    lines: Indices
    side: Array  # (lines, q, 1)
    heights: Array  # (lines, q, 2), at the centre
    slopes: Array  # (lines, q, 2, p)

    def lowest(self, survey: Survey, setting: Setting, sites: Sites) -> tuple[Array, float] | None:
        """The lowest minimum, and the survey's distance from it. None if it lies beyond the planes or a bound."""
        whiten, (pulls, counted) = survey.model.whiten, self._as_summed(survey, setting, sites)
        heights = self.heights + self.slopes @ (survey.z - self.centre)
        heights -= heights.max(axis=2, keepdims=True)
        slopes = (self.slopes - (self.side * counted)[:, :, None]) @ whiten
        pulls = (self.side[..., 0] * pulls).ravel()
        move, gain = _descend(survey.sums.gradient @ whiten, pulls, np.vstack(list(heights)), np.vstack(list(slopes)))
        z = survey.z + whiten @ move
        outside = (z < setting.space.low).any() or (z > setting.space.high).any()
        if outside or survey.quadratic.length(z - self.centre) > self.reach:
            return None
        return z, float(np.sqrt(2 * max(gain, 0.0)))

    def _as_summed(self, survey: Survey, setting: Setting, sites: Sites) -> tuple[Array, Array]:
        """The loss's slope in each line's values, and the line's slopes as the survey's gradient has them."""
        assert survey.reducer is not None and setting.measured is not None
        pulls, counted = np.zeros(self.heights.shape[:2]), np.zeros(self.slopes[:, :, 0].shape)
        at = np.flatnonzero(np.isin(sites.row_line, self.lines))
        position = np.full(len(sites.rows), -1)
        position[sites.rows[at]] = np.searchsorted(self.lines, sites.row_line[at])
        for rows, values, slopes in survey.weights.rows(survey.values, survey.slopes):
            assert slopes is not None
            near = position[rows] >= 0
            terms, _ = survey.reducer.rows(setting.measured.take(rows[near]), values[near])
            np.add.at(pulls, position[rows[near]], terms.slope)
            counted[position[rows[near]]] = slopes[near]
        return pulls, counted


def _find_branches(surveyor: Surveyor) -> Asking[_Branches | None]:
    """Around the surveyor's point. None if no kink is near. Raises CallFailed."""
    survey, sites, reach = surveyor.survey, surveyor.nodes.sites, REACH * surveyor.setting.jolt
    whiten, ids = survey.model.whiten, np.unique(sites.owners(survey.values.lines))  # an audit's corners too
    rank = whiten.shape[1]
    simplex = scipy.linalg.helmert(rank + 1).T * np.sqrt(rank * (rank + 1)) * reach  # its faces are `reach` away
    corners = [surveyor.space.snapped(survey.z + whiten @ corner) for corner in simplex]
    answers = yield from surveyor.sampler.caller.ask(sites, [(ids, z) for z in corners])
    bulge = (np.mean([answer.values.data for answer in answers], axis=0) - survey.values.data) * survey.importance
    sizes = np.abs(bulge).max(axis=1)
    near = np.sort(np.argsort(-sizes)[: min(np.count_nonzero(sizes > CROSSED * np.median(sizes)), MOST_LINES)])
    if not len(near):
        return None
    lines, each = survey.values.lines[near], np.arange(len(near))
    heights, slopes = yield from _planes(surveyor, lines, np.tile(corners, (len(lines), 1, 1)))
    # The two branches that differ most, in the output that bulges most, and where they meet.
    output = np.abs(bulge[near]).argmax(axis=1)
    level, tilt = heights[each, output], slopes[each, output] @ whiten
    apart = np.linalg.norm(tilt[:, :, None] - tilt[:, None], axis=3)
    one, other = np.divmod(apart.reshape(len(lines), -1).argmax(axis=1), rank + 1)
    jump = apart[each, one, other] + 1e-300
    normal, gap = (tilt[each, one] - tilt[each, other]) / jump[:, None], (level[each, other] - level[each, one]) / jump
    kinked = (jump > KINK * np.linalg.norm(tilt, axis=2).max(axis=1)) & (np.abs(gap) < reach)
    if not kinked.any():
        return None
    # Planes from that far away are bent out of place, so take each branch again beside the kink, or at the centre.
    places = np.column_stack([np.minimum(gap - BESIDE * reach, 0), np.maximum(gap + BESIDE * reach, 0)])
    points = survey.z + places[kinked, :, None] * (normal[kinked] @ whiten.T)[:, None]
    heights, slopes = yield from _planes(surveyor, lines[kinked], points)
    tilt = slopes[np.arange(len(slopes)), output[kinked]] @ whiten
    real = np.linalg.norm(tilt[:, 0] - tilt[:, 1], axis=1) > jump[kinked] / 2  # curvature shrinks with the distance
    side = np.sign(bulge[near[kinked][real]])[..., None]
    heights, slopes = side * heights[real], side[..., None] * slopes[real]
    return _Branches(survey.z, reach, lines[kinked][real], side, heights, slopes) if real.any() else None


def _planes(surveyor: Surveyor, lines: Indices, points: Array) -> Asking[tuple[Array, Array]]:
    """Each line's tangent planes at its (lines, k, p) points: their heights at the survey's z, and their slopes."""
    zs = [surveyor.space.snapped(z) for z in np.vstack(list(points))]
    at, each = [Point(z, stencil=surveyor.stencil(z)) for z in zs], np.repeat(lines, points.shape[1])[:, None]
    yield from surveyor.sampler.tangents(list(zip(surveyor.nodes.sites.owners(each), at, strict=True)))
    slopes = np.vstack([point.slopes[line] for point, line in zip(at, each, strict=True)])
    heights = np.vstack([point.values[line] for point, line in zip(at, each, strict=True)])
    heights += np.einsum("kqp,kp->kq", slopes, surveyor.survey.z - zs)
    shape = *points.shape[:2], *slopes.shape[1:]
    return heights.reshape(shape[:-1]).swapaxes(1, 2), slopes.reshape(shape).swapaxes(1, 2)


def _descend(gradient: Array, pulls: Array, heights: Array, slopes: Array) -> tuple[Array, float]:
    """Minimise gradient·u + |u|² / 2 + Σ pull × max(heights + slopes·u), from 0 and from beyond each row's jolt."""
    rows, jolts = np.arange(len(pulls)), -(pulls[:, None, None] * slopes)
    strongest = jolts[rows, np.linalg.norm(jolts, axis=2).argmax(axis=1)]
    u = np.vstack([0 * gradient, strongest, 3 * strongest])
    for length in DESCENT:
        branches = (heights + np.einsum("rcp,sp->src", slopes, u)).argmax(axis=2)
        u = u + (jolts[rows, branches].sum(axis=1) - gradient - u) * length
    loss = u @ gradient + np.sum(u**2, axis=1) / 2 + (heights + np.einsum("rcp,sp->src", slopes, u)).max(axis=2) @ pulls
    return u[loss.argmin()], float(-loss.min())
