"""Properties of the cuts that a cell makes."""

import numpy as np
import pytest

from lpigd_dist.solver.surrogate.cell import first_cell, relearned
from lpigd_dist.solver.surrogate.region import Region
from lpigd_dist.solver.surrogate.sites import merge_rows


def cells_for(function, seed, inputs, count):
    sites = merge_rows(np.random.default_rng(seed).uniform(-1, 1, (2000, inputs)), (), seed)
    nodes = np.arange(count)  # Sites come in a random order.
    cell = first_cell(Region(sites, np.arange(len(sites))), count)
    return sites, relearned(cell, nodes, function(sites.x[nodes])[:, None], 0.0, 1.0)


def jump(x):
    return x[:, -1] + (x[:, 0] > 0.1)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("inputs", [1, 2])
def test_cuts_share_out_every_site_and_node_once(seed, inputs):
    sites, cells = cells_for(jump, seed, inputs, 40 * inputs)
    assert len(cells) > 1
    assert sorted(np.concatenate([cell.region.members for cell in cells])) == list(range(len(sites)))
    assert sorted(np.concatenate([cell.nodes for cell in cells])) == list(range(40 * inputs))
    assert all(np.isin(cell.nodes, cell.region.members).all() for cell in cells)


@pytest.mark.parametrize("seed", range(4))
def test_cuts_leave_most_sites_in_cells_that_a_jump_does_not_cross(seed):
    sites, cells = cells_for(jump, seed, 1, 45)
    clean = [cell for cell in cells if np.ptp(1 * (sites.x[cell.region.members, 0] > 0.1)) == 0]
    assert sum(len(cell.region) for cell in clean) > len(sites) / 2


@pytest.mark.parametrize("seed", range(4))
def test_a_smooth_function_is_not_cut(seed):
    assert len(cells_for(lambda x: np.exp(x[:, 0] - x[:, 1] / 2), seed, 2, 40)[1]) == 1
