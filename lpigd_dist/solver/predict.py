"""A simulator's outputs at every row for one theta, from as few calls as the accuracy allows."""

from dataclasses import replace

import numpy as np

from lpigd_dist.calls import Array
from lpigd_dist.interpolation.adaptive import Interpolant
from lpigd_dist.interpolation.cell import Stake
from lpigd_dist.interpolation.market import FRUGAL, buy
from lpigd_dist.interpolation.patchwork import shard_spans
from lpigd_dist.interpolation.table import Table
from lpigd_dist.solver.caller import Asking, Caller
from lpigd_dist.solver.layout import own_sites, shared_sites
from lpigd_dist.solver.nodes import EMPTY
from lpigd_dist.solver.problem import Problem
from lpigd_dist.solver.space import Space

FIRST_NODES, AUDITS = 16, 8
PACE = replace(FRUGAL, growth=1.0)
SAFETY = 0.5  # of the accuracy, that the estimate has to reach


def predict(problem: Problem, theta: Array, accuracy: Array) -> Asking[Array]:
    """(n, q) outputs, with a root mean square error below `accuracy` (q,). At 0, every distinct row is called."""
    fixed = (replace(entry, start=value, fixed=True) for entry, value in zip(problem.parameters, theta, strict=True))
    caller = Caller(problem, Space(tuple(fixed)))
    sites, exact = own_sites(problem, 0), not (accuracy > 0).all()
    if not exact:
        sites = yield from shared_sites(caller, sites, 0)
    interpolant, table = (
        Interpolant(sites, len(sites) if exact else FIRST_NODES, PACE, np.random.default_rng(0)),
        Table(),
    )
    witnesses = EMPTY

    def scaled(values: Array) -> Array:
        return (values / accuracy)[..., None]

    while True:
        wanted = np.union1d(interpolant.wanted, witnesses)
        (answer,) = yield from caller.ask(sites, [(wanted[~table.holds(sites.line_start[wanted])], caller.space.start)])
        table = table.plus(answer.values.lines, answer.values.data)
        interpolant.learn(table, scaled, 0.0)
        cells, stakes = interpolant.patchwork, []
        for cell, ratio in zip(cells.cells, interpolant.check(table, table, scaled, 1.0), strict=True):
            values = scaled(cells.at_nodes(table, cell.nodes))
            size = np.sum(cell.amplitudes(values.reshape(len(values), -1)) ** 2) / values.shape[1]
            stakes.append(Stake.pointwise(cell, size * len(cell.region) / len(sites)).scaled(ratio))
        buy(interpolant.offers(stakes, 1.0, EMPTY), SAFETY**2, PACE)
        witnesses = EMPTY if interpolant.pending else interpolant.audit(AUDITS, EMPTY, interpolant.rough)[1]
        if not interpolant.pending and not len(witnesses):
            break
    coefficients, outputs = cells.coefficients(table), np.empty((len(sites.rows), len(accuracy)))
    for start, stop in shard_spans(sites, len(sites)):
        span, shard = sites.row_span(start, stop), cells.shard(start, stop)
        outputs[sites.rows[span]] = shard.interpolate(coefficients, table)[sites.row_line[span] - shard.first_line]
    return outputs
