"""An unknown with next to no effect may lie on a plateau, with lower ground some decades away."""

from dataclasses import replace

import numpy as np

from lpigd_dist.calls import Array, Mask
from lpigd_dist.solver.asking import Asking
from lpigd_dist.solver.groups.layout import listed
from lpigd_dist.solver.groups.objective import GroupLocalModel, Point
from lpigd_dist.solver.groups.simulator import Simulator
from lpigd_dist.solver.groups.tuning import FAR_RUN
from lpigd_dist.solver.tuning import TUNING

# The walk's first strides are short, so as not to leap over a dip, and its last ones cover any unit.
DECADES = np.r_[np.arange(1, 7) / 2, np.arange(4, 9), 10, 12, 15]


def weak_unknowns(model: GroupLocalModel) -> Mask:
    """Those that a change by their whole size moves by less than a standard error, with the others held."""
    layout = model.layout
    curvature = layout.joined(np.diag(model.inverse.schur), layout.split(model.hessian.diagonal)[1])
    return (curvature * model.sizes**2 < 1) & layout.joined(True, ~layout.drawn)


def explore(model: GroupLocalModel, simulator: Simulator, weak: Mask) -> Asking[Point | None]:
    """A lower point, if the weak values of some parameter reach one over level ground, or at the groups' median."""
    layout, point, space = model.layout, model.point, model.objective.space
    weak = weak & (layout.by_unknown(np.broadcast_to(~simulator.exact[:, None], layout.index.shape)) == 0)
    simulator.evaluations.reason = "explore: a parameter has next to no effect"
    if found := (yield from _from_the_median(model, simulator, weak)):
        return found
    for k in np.unique(layout.owner[weak]):
        places, u, eta = layout.places(k), point.u.copy(), point.eta.copy()
        # A typical value takes all its groups along.
        together = layout.random[k]
        chosen = (layout.owner == k) & (weak | together)
        here, size = np.where(chosen, point.u, 0.0), model.sizes[layout.first[k]] if together else model.sizes
        walks = [[here + side * each * np.log(10) for each in DECADES] for side in (1, -1)]
        if not space.log[k]:
            walks = [[here + side * size * (10**each - 1) / 2 for each in DECADES] for side in (1, -1)]
            # A divisor that has run off to infinity may have to come back from the other side.
            walks += [[side * here * 10**-each for each in DECADES] for side in (1, -1)]
        if not layout.shared[k] and not together:
            walks.append([np.full(len(u), np.median(point.u[places]))])
        best = np.full(len(u), TUNING.least_gain / 10)
        for walk in walks:
            going, lowest, last = chosen.copy(), np.zeros(len(u)), point.u
            for values in walk:
                trial = np.where(going, np.clip(values, *model.objective.bounds), point.u)
                trial[layout.index] = simulator.snapped(trial[layout.index])
                going &= (trial != last).any() if together else trial != last
                if not (cells := layout.using(going)).any():
                    break
                there = (yield from simulator.values([trial[layout.index]], cells))[0]
                falls, last = _falls(model, k, trial, there, together), trial
                better = going & (falls > best)
                rows = layout.using(better)[layout.row_cell]
                u[better], eta[rows], best[better] = trial[better], there[rows], falls[better]
                lowest = np.maximum(lowest, falls)
                going &= falls > lowest - 1 / 2
        if (u != point.u).any():
            return replace(point, u=u, eta=eta)
    return None


def _from_the_median(model: GroupLocalModel, simulator: Simulator, weak: Mask) -> Asking[Point | None]:
    """A group that is undetermined, or fits far worse than most, may do better with the other groups' values."""
    layout, point = model.layout, model.point
    poor = poorly_fitted(model)
    odd = (layout.split(weak)[1].any(axis=1) | poor) & (layout.by_group(np.where(simulator.exact, 0.0, 1.0)) == 0)
    usual = layout.split(point.u)[1][~poor]
    if not odd.any():
        return None
    u = np.where(layout.joined(False, odd[:, None]), layout.joined(0.0, np.median(usual, axis=0)), point.u)
    u[layout.index] = simulator.snapped(u[layout.index])
    there = (yield from simulator.values([u[layout.index]], odd[layout.cell_group]))[0]
    better = layout.by_group(model.falls(there)) + model.known_falls(u)[:-1] > TUNING.least_gain
    u, rows = np.where(layout.joined(False, better[:, None]), u, point.u), better[layout.row_group, None]
    return replace(point, u=u, eta=np.where(rows, there, point.eta)) if better.any() else None


def poorly_fitted(model: GroupLocalModel) -> Mask:
    """(G,): the groups whose residuals are far larger than the noise, or than those of the better groups."""
    layout = model.layout
    misfit = 2 * layout.by_group(layout.by_cell(model.terms.loss.sum(axis=1))) / np.maximum(model.counts, 1)
    told = misfit[model.counts > len(layout.inner)]
    return misfit > TUNING.surprising**2 * max(np.quantile(told, 0.25) if len(told) else 1.0, misfit.min())


def plateau(model: GroupLocalModel) -> str:
    """Why the answer may be no minimum, if several parameters have no effect, alone or together."""
    layout, space = model.layout, model.objective.space
    effects = np.einsum("cpp->cp", model.cell_hessian) * model.sizes[layout.index] ** 2
    dead = (layout.by_group(effects) < TUNING.least_effect**2) & ~space.has_prior
    if np.count_nonzero(dead.all(axis=0)) > 1:
        return f"{', '.join(space.named(dead.all(axis=0)))} change nothing here; try another start"
    # No long steps follow a direction along which several values trade off, so it may be the way that they ran off.
    u, start, log = model.point.u, space.start[layout.owner], space.log[layout.owner]
    ran = np.where(log, np.abs(u - start) > np.log(FAR_RUN), (np.abs(u) > FAR_RUN * np.abs(start)) & (start != 0))
    if ran.any() and model.inverse.outer_null.any() and len(np.unique(layout.owner[model.inverse.undetermined])) > 1:
        names = ", ".join(space.named(np.bincount(layout.owner, ran) > 0))
        return f"{names} ran far from the start, to where the parameters trade off; try bounds or another start"
    # Errors of the differences alone would give such a direction a slope of about one standard error.
    if nulls := np.count_nonzero(model.inverse.outer_null.any(axis=0)):
        undrowned = model.hessian.inverse(~model.held, 0 * model.error, TUNING.least_effect / model.sizes)
        if undrowned.squares(model.gradient)[0] > TUNING.surprising**2 * nulls:
            return "the loss still falls along a direction that the differences cannot resolve; try another start"
    stuck = (np.count_nonzero(dead[:, layout.inner] & ~layout.drawn, axis=1) > 1) & poorly_fitted(model)
    names = listed(layout.grouping.column, [layout.grouping.labels[each] for each in np.flatnonzero(stuck)])
    return f"{names} fit poorly, and their parameters change nothing here; try another start" * bool(stuck.any())


def _falls(model: GroupLocalModel, k: int, trial: Array, eta: Array, together: bool) -> Array:
    """For each value of parameter k, the fall of the loss of its rows and of its prior."""
    layout, objective, point = model.layout, model.objective, model.point
    falls = np.bincount(layout.index[:, k], model.falls(eta), len(trial))
    before, after = (objective.penalties(each, point.variances) for each in (point.u, trial))
    if together or layout.shared[k]:
        return np.full(len(trial), falls.sum() + np.sum(before - after))
    before, after = (objective.own_prior * (each - objective.prior_mean) ** 2 / 2 for each in (point.u, trial))
    return falls + before - after
