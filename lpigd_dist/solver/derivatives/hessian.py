"""A gradient oracle's Hessian, from differences of the summed gradient.

Moves go along the axes of the rows' scatter, and each is made as long as changes the gradient by a given number of
standard errors. So neither the parameters' units nor their offsets matter.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from lpigd_dist.calls import Array
from lpigd_dist.solver.asking import Asking, alongside
from lpigd_dist.solver.derivatives.step_sizes import StepRange, find_step
from lpigd_dist.solver.optimize.models import Scatter
from lpigd_dist.solver.tuning import TUNING

# This gives the summed gradient at a z, or None if the oracle fails there.
GradientAt = Callable[[Array], Asking[Array | None]]


def hessian_axes(model: Scatter) -> Array:
    """(p, p) moves, one in each line, that would be a standard error long if the loss were a log-likelihood."""
    lengths = np.linalg.norm(model.root, axis=0)
    lengths = np.where(lengths > 0, lengths, 1 / model.sizes)
    inner = np.minimum(model.z - model.space.low, model.space.high - model.z) > TUNING.first_step * model.sizes
    values, vectors = np.linalg.eigh(((model.root / lengths).T @ (model.root / lengths))[np.ix_(inner, inner)])
    axes = np.diag(np.sign(model.space.room(model.z)))
    axes[np.ix_(inner, inner)] = (vectors / np.sqrt(np.abs(values) + TUNING.first_step**2)).T
    return axes / lengths


def from_changes(moves: Array, changes: Array) -> Array:
    """The symmetric matrix that turns these moves into these changes of the gradient, one in each line."""
    reach = np.abs(moves).max(axis=0) + 1e-300
    matrix = np.linalg.lstsq(moves / reach, changes, rcond=1e-14)[0] / reach[:, None]
    return (matrix + matrix.T) / 2


def measure_hessian(
    model: Scatter, gradient_at: GradientAt, stiffness: float, response: float, central: bool
) -> Asking[Array | None]:
    """Around the model's z. The Hessian is guessed to be `stiffness` times the scatter. None if probes keep failing."""
    axes, space, z = hessian_axes(model), model.space, model.z
    base, found = (yield from gradient_at(z)), dict[tuple[int, float], tuple[Array, Array]]()

    def respond(k: int, step: float) -> Asking[float]:
        ends: list[tuple[Array, Array]] = []
        for sign in (1, -1):
            point = space.snapped(z + sign * step * axes[k])
            if len(ends) < 1 + central and (gradient := (yield from gradient_at(point))) is not None:
                ends.append((point, gradient))
        if not ends or base is None:
            return np.inf
        (ahead, there), (behind, back) = [*ends, (z, base)][:2]
        found[k, step] = ahead - behind, there - back
        return float(np.linalg.norm(axes @ (there - back))) / len(ends)

    def allowed(axis: Array) -> StepRange:
        shortest = 4 / (np.abs(axis) / space.quanta(z)).max()
        longest = max(1 / np.abs(axis / model.sizes).max(), 1000 * response / stiffness)
        spread = 2.0 if central else TUNING.legible_change
        return StepRange(shortest, longest, response / spread, response, response * spread)

    steps = yield from alongside(
        [find_step(partial(respond, k), response / stiffness, allowed(axis)) for k, axis in enumerate(axes)]
    )
    if any(not any(key[0] == k for key in found) for k in range(len(axes))):
        return None
    moves, changes = np.array(
        [found[k, step] if step else (axis, 0 * axis) for k, (step, axis) in enumerate(zip(steps, axes, strict=True))]
    ).transpose(1, 0, 2)
    return from_changes(moves, changes)
