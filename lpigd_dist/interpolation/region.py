"""The sites of one cell, and the shape that suits the values on them: which frame, and where to cut."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

import numpy as np
import scipy

from lpigd_dist.calls import Array, Indices
from lpigd_dist.interpolation.basis import FEW_LEVELS, Frame, input_frame, useful_degrees
from lpigd_dist.interpolation.regression import Regression, regress, usual_decay
from lpigd_dist.interpolation.sites import EMPTY, Sites

NODES_AN_AXIS, MOST_NODES = 50, 400  # beyond these a cell is cut anyway, as a regression costs nodes³
SAMPLE = 600  # at the least, sites that stand for a cell: as candidate nodes and for its mean error
OUTERMOST = 100  # more candidates from the rim, which a random sample misses
RIM_DIRECTIONS = 24
HULL_SITES, HULL_INPUTS = 200_000, 3  # beyond these a hull takes too long, and a sample's rim stands for it
SKEWED = 4.0  # a positive input that spans this ratio may be smoother in its logarithm
THIN = 0.2  # inputs whose least spread is this share of their largest lie near a surface
TURN_PRICE = 1.5  # log-likelihood that each axis of a frame fitted to the values has to earn
FRAME_PRICE = 1.0  # and any other change of frame
STEPS, TRIAL_STEPS = 6, 3  # scoring steps for a regression, and for one that may be thrown away
HOPELESS = 2.5  # times √nodes: a first cut that loses this much log-likelihood shows a smooth cell
CUT_AXES, CUT_SHARES = 2, (0.5, 0.3, 0.7)


@dataclass(frozen=True)
class Region:
    sites: Sites
    members: Indices  # sorted, so in random order
    _hulls: dict[int, tuple[Indices, Array]] = field(default_factory=dict, compare=False)  # by layers

    def __len__(self) -> int:
        return len(self.members)

    @property
    def x(self) -> Array:
        return self.sites.coordinates(self.members)

    def among(self, ids: Indices) -> Indices:
        """Those of these sites that are members."""
        return ids[self.members[np.minimum(np.searchsorted(self.members, ids), len(self) - 1)] == ids]

    @cached_property
    def top_degree(self) -> Indices:
        return useful_degrees(self.x)

    @property
    def dimension(self) -> int:
        """The inputs that vary here."""
        return int(np.count_nonzero(self.top_degree))

    @property
    def most_nodes(self) -> int:
        return min(NODES_AN_AXIS * self.dimension, MOST_NODES)

    @property
    def sampled(self) -> int:
        """How many of the `candidates` are a fair sample."""
        return max(SAMPLE, 3 * self.most_nodes)

    @cached_property
    def plain_frame(self) -> Frame:
        return input_frame(self.x, self.top_degree, EMPTY)

    @cached_property
    def candidates(self) -> Indices:
        """A fair sample of the members, then the outermost of the rest."""
        if len(self) <= self.sampled + OUTERMOST:
            return self.members
        u = self.plain_frame(self.x)
        rounded = _rounded(u)[self.sampled :]
        far = np.argpartition(np.einsum("ij,ij->i", rounded, rounded), -OUTERMOST)[-OUTERMOST:]
        directions = np.random.default_rng(0).normal(size=(RIM_DIRECTIONS, rounded.shape[1]))
        reaches = chain(u[self.sampled :].T, (rounded @ direction for direction in directions))
        rim = [end for reach in reaches for end in (reach.argmin(), reach.argmax())]
        return self.members[np.r_[: self.sampled, self.sampled + np.union1d(far, rim)]]

    def corners(self, most: int, layers: int) -> Indices:
        """The corners of the members' convex hull, and of the hulls within it; if too many, the most prominent ones."""
        if layers not in self._hulls:
            self._hulls[layers] = self._peeled(layers)
        members, u = self._hulls[layers]
        if len(members) <= most * layers:
            return members
        directions = np.random.default_rng(0).normal(size=(most * layers, u.shape[1]))
        return members[np.unique([(u @ direction).argmax() for direction in directions])]

    def _peeled(self, layers: int) -> tuple[Indices, Array]:
        members = np.union1d(self.members[:HULL_SITES], self.candidates)
        u = _rounded(self.plain_frame(self.sites.coordinates(members)))
        if u.shape[1] == 1:
            ordered, depth = np.argsort(u[:, 0]), layers**2  # a layer of one site is thin
            corners = np.union1d(ordered[:depth], ordered[-depth:])
        elif u.shape[1] <= HULL_INPUTS and len(u) > u.shape[1] + 1:
            inner = np.ones(len(u), bool)
            for _ in range(layers):
                if len(left := np.flatnonzero(inner)) > u.shape[1] + 1:
                    inner[left[scipy.spatial.ConvexHull(u[left], qhull_options="QJ").vertices]] = False
            corners = np.flatnonzero(~inner)
        else:
            corners = np.searchsorted(members, self.candidates)
        return members[corners], u[corners]

    @cached_property
    def outline(self) -> Array:
        return self.sites.coordinates(self.candidates)

    def first_frame(self) -> Frame:
        """Along the inputs, unless they lie near a surface of fewer dimensions."""
        return self._principal_frame(self.x) or self.plain_frame

    def _principal_frame(self, x: Array) -> Frame | None:
        continuous = self.top_degree >= FEW_LEVELS
        if continuous.sum() < 2:
            return None
        spread = np.cov(self.plain_frame(self.outline).T)
        variances = np.linalg.eigvalsh(spread[np.ix_(continuous, continuous)])
        return self.plain_frame.turned(spread, x, thin=True) if variances[0] < THIN**2 * variances[-1] else None

    def reframed(self, current: Regression, x: Array, values: Array, noise: float) -> Regression:
        """The regression in the frame that explains the values best."""
        best, price = current, 0.0
        span = np.vstack([self.outline, x])

        def consider(frame: Frame, decay: Array, cost: float) -> None:
            nonlocal best, price
            trial = regress(frame, x, values, noise, decay, STEPS)
            if trial.misfit + cost < best.misfit + price:
                best, price = trial, cost

        for column in self._skewed():
            frame = best.basis.frame
            toggled = input_frame(span, self.top_degree, np.setxor1d(frame.logged, [column]))
            consider(toggled, usual_decay(toggled) if frame.rotated else best.decay, FRAME_PRICE)
        turning = np.count_nonzero(self.top_degree >= FEW_LEVELS)
        if current.basis.frame.rotated:
            consider(self.plain_frame, usual_decay(self.plain_frame), -TURN_PRICE * turning)
        elif principal := self._principal_frame(span):
            consider(principal, usual_decay(principal), FRAME_PRICE)
        if turning > 1 and len(x) > 3 * turning + 3:
            turned = best.basis.frame.turned(self._bending(best, values), span)
            paid = best.basis.frame.rotated
            consider(turned, best.decay if paid else usual_decay(turned), FRAME_PRICE if paid else TURN_PRICE * turning)
        if best is current:
            return current
        return regress(best.basis.frame.around(self.x), x, values, noise, best.decay, 1)

    def _skewed(self) -> Indices:
        low, high = self.outline.min(axis=0), self.outline.max(axis=0)
        skewed = np.flatnonzero((low > 0) & (high > SKEWED * low) & (self.top_degree > 2))
        return skewed if len(skewed) <= 4 else skewed[:0]  # with many inputs the trials cost more than they find

    def _bending(self, regression: Regression, values: Array) -> Array:
        """(e, e) covariance of the interpolant's gradient. Its first axis crosses a ridge or a kink."""
        u = regression.basis.frame(self.outline[: SAMPLE // 3])
        coefficients = regression.coefficients(values)
        coefficients[regression.basis.powers.sum(axis=1) < 2] = 0.0
        base = regression.basis.on_cube(u)
        slopes = np.array([coefficients.T @ (regression.basis.on_cube(u + h) - base) for h in 1e-4 * np.eye(len(u.T))])
        slopes = (slopes - slopes.mean(axis=2, keepdims=True)).reshape(len(slopes), -1)
        return slopes @ slopes.T

    def best_cut(
        self, whole: Regression, x: Array, values: Array, noise: float, least: int
    ) -> tuple[float, int, float]:
        """The gain in log-likelihood, the axis and the position of the best cut that leaves `least` nodes a side."""
        frame = whole.basis.frame
        u, outline = frame(x), frame(self.outline)
        second_constant = np.log(np.linalg.norm(values.std(axis=0)) * np.sqrt(2 * np.pi) + 1e-300)
        best = (-np.inf, 0, 0.0)
        for axis, position in self._cuts(whole, u, least):
            gain = whole.misfit - second_constant
            for side in (np.less, np.greater_equal):
                inside = side(u[:, axis], position)
                part = frame.around(np.vstack([self.outline[side(outline[:, axis], position)], x[inside]]))
                if part.top_degree.any():
                    gain -= regress(part, x[inside], values[inside], noise, whole.decay, TRIAL_STEPS).misfit
            best = max(best, (gain, axis, position))
            if best[0] < -HOPELESS * np.sqrt(len(x)):
                break
        return best

    @staticmethod
    def _cuts(whole: Regression, u: Array, least: int) -> Iterator[tuple[int, float]]:
        # The axes that the terms just beyond the nodes' reach use most are those that are least resolved.
        unresolved = whole.basis.powers[len(u) // 2 :]
        need = unresolved.mean(axis=0) if len(unresolved) else whole.basis.powers.max(axis=0)
        binary = np.flatnonzero(whole.basis.frame.top_degree == 1)
        rough = [axis for axis in np.argsort(-need)[:CUT_AXES] if need[axis] > need.max() / 2]
        for axis in dict.fromkeys([*binary[np.argsort(-need[binary])[:1]], *rough]):
            ordered = np.sort(u[:, axis])
            gaps = np.flatnonzero(np.diff(ordered) > 1e-9) + 1
            gaps = gaps[(gaps >= least) & (gaps <= len(u) - least)]
            for gap in dict.fromkeys(gaps[np.abs(gaps - share * len(u)).argmin()] for share in CUT_SHARES if len(gaps)):
                yield int(axis), float(ordered[gap - 1 : gap + 1].mean())


def _rounded(u: Array) -> Array:
    """Coordinates in which the points spread equally in every direction in which they spread at all."""
    sample = u[: 10 * SAMPLE] - u[: 10 * SAMPLE].mean(axis=0)
    variances, axes = np.linalg.eigh(sample.T @ sample / len(sample))
    wide = variances > 1e-12 * variances.max()
    return (u - u[: 10 * SAMPLE].mean(axis=0)) @ (axes[:, wide] / np.sqrt(variances[wide]))
