"""The lowest of the minima into which a kink splits the optimum.

Each row that crosses a kink jolts the gradient, so within a few jolts of one minimum there can be others. A tolerance
finer than that needs them told apart. Values on a simplex around theta show the rows whose kink is near; their tangent
planes at its corners give each branch, and the quadratic model stands for all other rows.
"""

import numpy as np
import scipy

from lpigd_dist.calls import Array, Indices
from lpigd_dist.solver.caller import Asking
from lpigd_dist.solver.carry import CROSSED
from lpigd_dist.solver.survey import Point
from lpigd_dist.solver.surveyor import Surveyor

REACH = 12.0  # times the jolt of a typical row: how far other minima may lie
MOST_ROWS = 40
DESCENT = 0.5 * 0.98 ** np.arange(700)  # step lengths, which shrink so that a minimum on a kink is reached too


def lowest(surveyor: Surveyor) -> Asking[tuple[Array, float]]:
    """The move to the lowest minimum nearby, and how much lower the loss is there. Raises CallFailed."""
    survey, sites, whiten = surveyor.survey, surveyor.nodes.sites, surveyor.survey.model.whiten
    rank, lines = whiten.shape[1], survey.values.lines  # the audit's corners are among these
    simplex = scipy.linalg.helmert(rank + 1).T * np.sqrt(rank * (rank + 1)) * REACH * surveyor.setting.jolt
    corners = [Point(surveyor.space.snapped(survey.z + whiten @ corner)) for corner in simplex]
    yield from surveyor.sampler.evaluate(corners, np.unique(sites.owners(lines)))
    bulge = np.mean([corner.values[lines] for corner in corners], axis=0) - survey.values.data
    sizes = np.abs(bulge * survey.importance).max(axis=1)
    near = np.sort(np.argsort(-sizes)[: min(np.count_nonzero(sizes > CROSSED * np.median(sizes)), MOST_ROWS)])
    if not len(near):
        return np.zeros(len(whiten)), 0.0
    lines, side = lines[near], np.sign(bulge[near])[..., None]
    for corner in corners:
        corner.stencil = surveyor.stencil(corner.z)
        yield from surveyor.sampler.difference(corner, np.unique(sites.owners(lines)))
    # Times `side`, each output is the highest of its planes.
    slopes = side[..., None] * np.stack([corner.slopes[lines] @ whiten for corner in corners], axis=2)
    heights = side * np.stack([c.values[lines] + c.slopes[lines] @ (survey.z - c.z) for c in corners], axis=2)
    heights -= heights.max(axis=2, keepdims=True)
    counted = np.take_along_axis(slopes, heights.argmax(axis=2)[..., None, None], axis=2)
    held = survey.slopes.holds(lines)  # a row on its kink was counted with a mixture of both branches
    counted[held, :, 0] = side[held] * (survey.slopes[lines[held]] @ whiten)
    pulls = (side[..., 0] * _pulls(surveyor, lines)).ravel()
    move, gain = _descend(survey.sums.gradient @ whiten, pulls, *(np.vstack(a) for a in (heights, slopes - counted)))
    return whiten @ move, gain


def _pulls(surveyor: Surveyor, lines: Indices) -> Array:
    """(lines, q): the slope of the loss in the values."""
    survey, sites, measured = surveyor.survey, surveyor.nodes.sites, surveyor.setting.measured
    assert survey.reducer is not None and measured is not None
    at = np.flatnonzero(np.isin(sites.row_line, lines))
    terms, _ = survey.reducer.rows(measured.take(sites.rows[at]), survey.values[sites.row_line[at]])
    pulls = np.zeros((len(lines), terms.slope.shape[1]))
    np.add.at(pulls, np.searchsorted(lines, sites.row_line[at]), terms.slope)
    return pulls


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
