"""Values and bands at rows that each have their own parameters.

The parameters in which the rows differ become further inputs, so that one interpolant serves all groups. A move of such
a parameter then moves every row's value of it alike.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import scipy

from lpigd_dist.calls import Array, Calls, Indices
from lpigd_dist.solver.asking import Asking, Outcome, alongside
from lpigd_dist.solver.evaluations import EvaluationFailed, Evaluations
from lpigd_dist.solver.groups.layout import joint_codes, split_by_groups
from lpigd_dist.solver.inference.predict import Interpolated, at_start, plain_evaluations
from lpigd_dist.solver.problem import Problem
from lpigd_dist.solver.space import Space
from lpigd_dist.solver.uncertainty import bands
from lpigd_dist.solver.uncertainty.bands import MOST_DRAWS, TAILS, Spread
from lpigd_dist.solver.uncertainty.group_errors import NEW, GroupErrorModel, square_root

MOST_INPUTS = 7  # With more, one interpolant saves next to no calls, and each group gets its own.
LEAST_FREEDOM = 4  # With less, the draws of a new group would go to values that no model takes.
CELLS_AT_ONCE = 1000


def predict_groups(
    problem: Problem, thetas: Array, codes: Indices, accuracy: Array, model: GroupErrorModel | None
) -> Asking[tuple[Array, Spread | None]]:
    """Each row's parameters and the codes of its labels are (n, all parameters). Without a `model`, no bands."""
    whole = replace(split_by_groups(problem), y=None, sigma=None, censored=None, groupings=(), prior_covariance=None)
    # A new group's errors are far larger than a known one's, so the two are interpolated apart.
    kinds = joint_codes(list((codes == NEW).T))
    masks = [kinds == kind for kind in range(kinds.max() + 1)]
    parts = (_Rows(whole.with_rows(rows), thetas[rows], codes[rows]) for rows in masks)
    found = yield from alongside([part.predict(accuracy, model) for part in parts])
    columns = np.empty((4, len(thetas), len(problem.outputs)))
    for rows, (values, spread) in zip(masks, found, strict=True):
        columns[:, rows] = values if spread is None else (values, spread.stderr, spread.low, spread.high)
    error = max(spread.error if spread else 0.0 for _, spread in found)
    return columns[0], Spread(columns[1], columns[2], columns[3], error) if model else None


@dataclass
class _Rows:
    """Rows whose labels are new in the same columns."""

    problem: Problem
    thetas: Array
    codes: Indices

    def __post_init__(self) -> None:
        self._varies, self._middle = np.ptp(self.thetas, axis=0) > 0, np.median(self.thetas, axis=0)
        varying = [each for each, varies in zip(self.problem.parameters, self._varies, strict=True) if varies]
        self._own, self._space = Space(varying), Space(self.problem.started_at(self._middle).parameters)

    def predict(self, accuracy: Array, model: GroupErrorModel | None) -> Asking[tuple[Array, Spread | None]]:
        evaluations = plain_evaluations(self._extended())
        values = yield from self._translated(at_start(evaluations, accuracy, None))
        spread = (yield from self._translated(self._spread(evaluations, values, model))) if model else None
        return values.at_rows(), spread

    def _extended(self) -> Problem:
        problem, own = self.problem.started_at(self._middle), self.thetas[:, self._varies]
        parameters = tuple(
            replace(each, name=f"{each.name} (typical)", min=-np.inf, max=np.inf, format=None) if varies else each
            for each, varies in zip(problem.parameters, self._varies, strict=True)
        )
        x, categorical = np.hstack([problem.x, own]), problem.categorical
        if own.size and x.shape[1] - len(categorical) > MOST_INPUTS:
            x, categorical = np.column_stack([x, joint_codes(list(own.T))]), (*categorical, x.shape[1])
        inputs = (*problem.inputs, *(f"{name} (this group)" for name in self._own.names))
        return replace(problem, x=x, inputs=inputs, categorical=categorical, parameters=parameters)

    def _translated(self, asking: Asking[Outcome]) -> Asking[Outcome]:
        try:
            calls = next(asking)
            while True:
                calls = asking.send((yield self._for_oracle(calls) if self._varies.any() else calls))
        except StopIteration as end:
            return end.value

    def _for_oracle(self, calls: Calls) -> Calls:
        """Near a bound, a group's two sides of a difference shift inward together."""
        d, own, thetas = self.problem.x.shape[1], self._own, calls.thetas[calls.theta_index]
        values = calls.x[:, d : d + len(own)]
        z, moved, middle = (
            np.log(each, out=each.copy(), where=own.log)
            for each in (values, thetas[:, self._varies], self._middle[self._varies])
        )
        move = moved - middle
        z = np.clip(z, own.low + np.abs(move), own.high - np.abs(move)) + move
        limits = np.transpose([(each.min, each.max) for each in self.problem.parameters])[:, self._varies]
        thetas[:, self._varies] = np.where(move == 0, values, np.clip(np.exp(z, out=z, where=own.log), *limits))
        thetas, index = np.unique(thetas, axis=0, return_inverse=True)
        return replace(calls, x=calls.x[:, :d], thetas=thetas, theta_index=index.ravel())

    def _spread(self, evaluations: Evaluations, values: Interpolated, model: GroupErrorModel) -> Asking[Spread]:
        space, centres = self._space, values.at_rows()
        cells, row_cell = np.unique(self.codes[:, space.moving], axis=0, return_inverse=True)
        roots = np.concatenate([model.roots(each) for each in np.array_split(cells, len(cells) // CELLS_AT_ONCE + 1)])
        new, determined = cells[0] == NEW, ~np.isnan(roots).any(axis=(1, 2))
        freedom, stderr = min([model.freedom, *model.between_freedom[new]]), np.full(centres.shape, np.nan)
        if new.any() and len(cells) == 1 and determined[0] and freedom >= LEAST_FREEDOM:
            with suppress(EvaluationFailed):  # The linearised band needs no call so far out.
                return (yield from _drawn(evaluations, values, roots[0], freedom))
        if determined.any():
            roots[determined] = bands.bounded(roots[determined], space.high - space.low)
            units = np.median(np.linalg.norm(roots[determined], axis=2), axis=0)[:, None] + 1e-150
            usual = _usual(roots[determined] / units)
            found = yield from bands.directional_changes(evaluations, values, units * usual)
            turns = np.linalg.pinv(usual, 1e-13) @ (roots / units)
            for rows, columns in found.cells.rows(found.table):
                stderr[rows] = np.linalg.norm(columns @ turns[row_cell.ravel()[rows]], axis=2)
        return bands.student_spread(centres, stderr, freedom, model)


def _usual(roots: Array) -> Array:
    """A root of the groups' mean covariance, in which a vague group has no more say than the others."""
    sizes = np.linalg.norm(roots, axis=(1, 2), keepdims=True) + 1e-150
    return square_root(np.hstack(list(roots / sizes))) * np.median(sizes) / np.sqrt(len(roots))


def _drawn(evaluations: Evaluations, values: Interpolated, root: Array, freedom: float) -> Asking[Spread]:
    """Groups differ by too much for a linear model. The draws are normal, and widened to have Student's 95%."""
    space, wider = evaluations.space, scipy.special.stdtrit(freedom, TAILS[1]) / scipy.special.ndtri(TAILS[1])
    moves = np.random.default_rng(0).normal(size=(MOST_DRAWS, len(root))) @ root.T * wider
    spread = yield from bands.drawn_spread(evaluations, values, np.clip(space.start + moves, space.low, space.high))
    return replace(spread, stderr=spread.stderr / wider)
