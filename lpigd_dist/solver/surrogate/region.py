"""The sites of one cell, and the shape that suits the values on them: which frame, and where to cut."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain

import numpy as np
import scipy

from lpigd_dist.calls import Array, Indices, Mask
from lpigd_dist.solver.surrogate.basis import FEW_LEVELS, Frame, input_frame, useful_degrees
from lpigd_dist.solver.surrogate.regression import Regression, regress, usual_decay
from lpigd_dist.solver.surrogate.sites import EMPTY, Sites
from lpigd_dist.solver.tuning import TUNING

# With more sites or inputs than these a convex hull takes too long, and the outermost candidates stand for it.
HULL_SITES, HULL_INPUTS = 200_000, 3


@dataclass(frozen=True)
class Region:
    sites: Sites
    members: Indices  # sorted, so in random order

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
        return min(TUNING.nodes_per_input * self.dimension, TUNING.most_cell_nodes)

    @property
    def sampled(self) -> int:
        """How many of the `candidates` are a fair sample."""
        return max(TUNING.sample_sites, 3 * self.most_nodes)

    @cached_property
    def plain_frame(self) -> Frame:
        return input_frame(self.x, self.top_degree, EMPTY)

    @cached_property
    def candidates(self) -> Indices:
        """A fair sample of the members, then the outermost of the rest."""
        if len(self) <= self.sampled + TUNING.rim_sites:
            return self.members
        u = self.plain_frame(self.x)
        whitened = _whitened(u)[self.sampled :]
        far = np.argpartition(np.einsum("ij,ij->i", whitened, whitened), -TUNING.rim_sites)[-TUNING.rim_sites :]
        directions = np.random.default_rng(0).normal(size=(TUNING.rim_sites // 4, whitened.shape[1]))
        reaches = chain(u[self.sampled :].T, (whitened @ direction for direction in directions))
        rim = [end for reach in reaches for end in (reach.argmin(), reach.argmax())]
        return self.members[np.r_[: self.sampled, self.sampled + np.union1d(far, rim)]]

    def corners(self, most: int) -> Indices:
        """The corners of the members' convex hull, or the most prominent ones if there are too many."""
        members, u = self._hull
        if len(members) <= most:
            return members
        directions = np.random.default_rng(0).normal(size=(most, u.shape[1]))
        return members[np.unique([(u @ direction).argmax() for direction in directions])]

    @cached_property
    def _hull(self) -> tuple[Indices, Array]:
        members = np.union1d(self.members[:HULL_SITES], self.candidates)
        u = _whitened(self.plain_frame(self.sites.coordinates(members)))
        if u.shape[1] == 1:
            corners = np.union1d(u.argmin(), u.argmax())
        elif u.shape[1] <= HULL_INPUTS and len(u) > u.shape[1] + 1:
            corners = np.sort(scipy.spatial.ConvexHull(u, qhull_options="QJ").vertices)
        else:
            corners = np.searchsorted(members, self.candidates)
        return members[corners], u[corners]

    @cached_property
    def candidate_x(self) -> Array:
        return self.sites.coordinates(self.candidates)

    def first_frame(self) -> Frame:
        """Along the inputs, unless they lie near a surface of fewer dimensions."""
        return self._principal_frame(self.x) or self.plain_frame

    def _principal_frame(self, x: Array) -> Frame | None:
        continuous = self.top_degree >= FEW_LEVELS
        if continuous.sum() < 2:
            return None
        spread = np.cov(self.plain_frame(self.candidate_x).T)
        variances = np.linalg.eigvalsh(spread[np.ix_(continuous, continuous)])
        return (
            self.plain_frame.turned(spread, x, thin=True)
            if variances[0] < TUNING.thin_ratio**2 * variances[-1]
            else None
        )

    def reframed(self, current: Regression, x: Array, values: Array, noise: float) -> Regression:
        """The regression in the frame that explains the values best."""
        best, price = current, 0.0
        span = np.vstack([self.candidate_x, x])

        def consider(frame: Frame, decay: Array, cost: float) -> None:
            nonlocal best, price
            trial = regress(frame, x, values, noise, decay, TUNING.scoring_steps)
            if trial.misfit + cost < best.misfit + price:
                best, price = trial, cost

        for column in self._skewed():
            frame = best.basis.frame
            toggled = input_frame(span, self.top_degree, np.setxor1d(frame.logged, [column]))
            consider(toggled, usual_decay(toggled) if frame.rotated else best.decay, TUNING.shape_price)
        turning = np.count_nonzero(self.top_degree >= FEW_LEVELS)
        if current.basis.frame.rotated:
            consider(self.plain_frame, usual_decay(self.plain_frame), -TUNING.shape_price * turning)
        elif principal := self._principal_frame(span):
            consider(principal, usual_decay(principal), TUNING.shape_price)
        if turning > 1 and len(x) > 3 * turning + 3:
            turned = best.basis.frame.turned(self._gradient_covariance(best, values), span)
            paid = best.basis.frame.rotated
            consider(
                turned,
                best.decay if paid else usual_decay(turned),
                TUNING.shape_price if paid else TUNING.shape_price * turning,
            )
        if best is current:
            return current
        return regress(best.basis.frame.around(self.x), x, values, noise, best.decay, 1)

    def _skewed(self) -> Indices:
        low, high = self.candidate_x.min(axis=0), self.candidate_x.max(axis=0)
        skewed = np.flatnonzero((low > 0) & (high > TUNING.skewed_ratio * low) & (self.top_degree > 2))
        return skewed if len(skewed) <= 4 else skewed[:0]  # with many inputs the trials cost more than they find

    def _gradient_covariance(self, regression: Regression, values: Array) -> Array:
        """(e, e) covariance of the interpolant's gradient. Its first axis crosses a ridge or a kink."""
        u = regression.basis.frame(self.candidate_x[: TUNING.sample_sites // 3])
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
        u, candidate_x = frame(x), frame(self.candidate_x)
        second_constant = _price_of_a_constant(values)
        best = (-np.inf, 0, 0.0)
        for axis, position in self._cuts(whole, u, least):
            gain = whole.misfit - second_constant
            for side in (np.less, np.greater_equal):
                inside = side(u[:, axis], position)
                part = frame.around(np.vstack([self.candidate_x[side(candidate_x[:, axis], position)], x[inside]]))
                if part.top_degree.any():
                    gain -= regress(
                        part, x[inside], values[inside], noise, whole.decay, TUNING.scoring_steps // 2
                    ).misfit
            best = max(best, (gain, axis, position))
            if best[0] < -TUNING.hopeless_cut * np.sqrt(len(x)):
                break
        if np.isfinite(best[0]):
            self.sites.cuts.append(partial(_is_below, frame, *best[1:]))
        return best

    def odd_level(self, whole: Regression, x: Array, values: Array, noise: float) -> tuple[int, float] | None:
        """A discrete input and its value, if the nodes with that value spoil an otherwise smooth regression."""
        if not len(self._discrete):
            return None
        worst, price = whole.worst_node(values), _price_of_a_constant(values)

        def misfit(left_out: Mask) -> float:
            rest = regress(
                self.plain_frame,
                x[~left_out],
                values[~left_out],
                noise,
                usual_decay(self.plain_frame),
                TUNING.scoring_steps,
            )
            return rest.misfit + left_out.sum() * price

        shared = [
            j for j in self._discrete if 1 < np.count_nonzero(x[:, j] == x[worst, j]) < len(x) - self.dimension - 3
        ]
        best, column = min(((misfit(x[:, j] == x[worst, j]), j) for j in shared), default=(np.inf, 0))
        # One odd node alone may as well lie on a narrow peak along another input.
        gains = best + TUNING.upset_change < whole.misfit and best + TUNING.upset_change < misfit(
            np.arange(len(x)) == worst
        )
        if not gains:
            return None
        self.sites.cuts.append(partial(_is_at, column, x[worst, column]))
        return column, x[worst, column]

    @cached_property
    def _discrete(self) -> Indices:
        return np.flatnonzero([2 < len(np.unique(column)) < len(column) / 2 for column in self.candidate_x.T])

    @staticmethod
    def _cuts(whole: Regression, u: Array, least: int) -> Iterator[tuple[int, float]]:
        # The axes that the terms just beyond the nodes' reach use most are those that are least resolved.
        unresolved = whole.basis.powers[len(u) // 2 :]
        need = unresolved.mean(axis=0) if len(unresolved) else whole.basis.powers.max(axis=0)
        shares = 0.5, TUNING.uneven_cut, 1 - TUNING.uneven_cut
        binary = np.flatnonzero(whole.basis.frame.top_degree == 1)
        rough = [axis for axis in np.argsort(-need)[:2] if need[axis] > need.max() / 2]
        for axis in dict.fromkeys([*binary[np.argsort(-need[binary])[:1]], *rough]):
            ordered = np.sort(u[:, axis])
            gaps = np.flatnonzero(np.diff(ordered) > 1e-9) + 1
            gaps = gaps[(gaps >= least) & (gaps <= len(u) - least)]
            for gap in dict.fromkeys(gaps[np.abs(gaps - share * len(u)).argmin()] for share in shares if len(gaps)):
                yield int(axis), float(ordered[gap - 1 : gap + 1].mean())


def _is_below(frame: Frame, axis: int, position: float, x: Array) -> Mask:
    return frame(x)[:, axis] < position


def _is_at(column: int, level: float, x: Array) -> Mask:
    return x[:, column] == level


def _price_of_a_constant(values: Array) -> float:
    """What one more free value costs in log-likelihood."""
    return float(np.log(np.linalg.norm(values.std(axis=0)) * np.sqrt(2 * np.pi) + 1e-300))


def _whitened(u: Array) -> Array:
    """Coordinates in which the points spread equally in every direction in which they spread at all."""
    sample = u[: 10 * TUNING.sample_sites] - u[: 10 * TUNING.sample_sites].mean(axis=0)
    variances, axes = np.linalg.eigh(sample.T @ sample / len(sample))
    wide = variances > 1e-12 * variances.max()
    return (u - u[: 10 * TUNING.sample_sites].mean(axis=0)) @ (axes[:, wide] / np.sqrt(variances[wide]))
