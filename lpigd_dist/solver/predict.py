"""A simulator's outputs at every row for one theta, from as few calls as the accuracy allows."""

from dataclasses import replace

import numpy as np

from lpigd_dist.calls import Array
from lpigd_dist.interpolation.adaptive import Interpolant
from lpigd_dist.interpolation.market import FRUGAL, buy
from lpigd_dist.interpolation.patchwork import shard_spans
from lpigd_dist.interpolation.sites import EMPTY
from lpigd_dist.interpolation.table import Table
from lpigd_dist.solver.caller import Asking, Caller
from lpigd_dist.solver.layout import own_sites, shared_sites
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
    interpolant, table = (
        Interpolant(sites, len(sites) if exact else FIRST_NODES, FRUGAL, np.random.default_rng(0)),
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
        ratios = interpolant.check(table, table, scaled, 1.0) / np.sqrt(sites.line_start[-1])
        stakes = [
            stake.scaled(ratio) for stake, ratio in zip(interpolant.plain_stakes(table, scaled), ratios, strict=True)
        ]
        buy(interpolant.offers(stakes, 1.0, EMPTY, GROWTH), SAFETY**2, FRUGAL)
        witnesses = EMPTY if interpolant.pending else interpolant.audit(AUDITS, EMPTY, interpolant.rough)[1]
        if not interpolant.pending and not len(witnesses):
            break
    cells = interpolant.patchwork
    coefficients, outputs = cells.coefficients(table), np.empty((len(sites.rows), len(accuracy)))
    for start, stop in shard_spans(sites, len(sites)):
        span, shard = sites.row_span(start, stop), cells.shard(start, stop)
        outputs[sites.rows[span]] = shard.interpolate(coefficients, table)[sites.row_line[span] - shard.first_line]
    return outputs
