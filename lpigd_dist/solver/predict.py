"""A simulator's outputs at every row for one theta, from as few calls as the accuracy allows."""

from dataclasses import replace

import numpy as np

from lpigd_dist.calls import Array
from lpigd_dist.interpolation.adaptive import Interpolant, buy
from lpigd_dist.interpolation.cell import Stake
from lpigd_dist.interpolation.patchwork import shard_spans
from lpigd_dist.interpolation.table import Table
from lpigd_dist.solver.caller import Asking, Caller
from lpigd_dist.solver.layout import own_sites, shared_sites
from lpigd_dist.solver.nodes import EMPTY
from lpigd_dist.solver.problem import Problem
from lpigd_dist.solver.space import Space

FIRST_NODES, AUDITS, GROWTH = 16, 8, 1.0
SAFETY = 0.5  # of the accuracy, that the estimate has to reach


def predict(problem: Problem, theta: Array, accuracy: Array) -> Asking[Array]:
    """(n, q) outputs, with a root mean square error below `accuracy` (q,). At 0, every distinct row is called."""
    fixed = (replace(entry, start=value, fixed=True) for entry, value in zip(problem.parameters, theta, strict=True))
    caller = Caller(problem, Space(tuple(fixed)))
    sites, exact = own_sites(problem, 0), not (accuracy > 0).all()
    if not exact:
        sites = yield from shared_sites(caller, sites, 0)
    interpolant, table = Interpolant(sites, len(sites) if exact else FIRST_NODES, np.random.default_rng(0)), Table()
    while True:
        wanted = interpolant.wanted
        (answer,) = yield from caller.ask(sites, [(wanted[~table.holds(sites.line_start[wanted])], caller.space.start)])
        table = table.plus(answer.values.lines, answer.values.data)
        interpolant.learn(table, lambda values: (values / accuracy)[..., None], 0.0)
        cells, stakes = interpolant.patchwork, []
        for cell in cells.cells:
            values = cells.at_nodes(table, cell.nodes) / accuracy
            size = np.sum(cell.amplitudes(values.reshape(len(values), -1)) ** 2) / values.shape[1]
            stakes.append(Stake.pointwise(cell, size * len(cell.region) / len(sites)))
        excess = sum(stake.cost for stake in stakes) - SAFETY**2
        if not (buy(interpolant.offers(stakes, 1.0, EMPTY, GROWTH), 1.2 * excess) or interpolant.audit(AUDITS, EMPTY)):
            break
    coefficients, outputs = cells.coefficients(table), np.empty((len(sites.rows), len(accuracy)))
    for start, stop in shard_spans(sites, len(sites)):
        span, shard = sites.row_span(start, stop), cells.shard(start, stop)
        outputs[sites.rows[span]] = shard.interpolate(coefficients, table)[sites.row_line[span] - shard.first_line]
    return outputs
