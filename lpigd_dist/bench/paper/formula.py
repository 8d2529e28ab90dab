"""The paper's equations (15), (16), (19), (22) and (23) as printed: the slow yardstick for `grid_weights`."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from lpigd_dist.calls import Array
from lpigd_dist.solver.grid.formula import KERNELS
from lpigd_dist.theory import multi_indices


def literal_grid(m: int, d: int) -> Array:
    return np.array(list(itertools.product(np.arange(1, m + 1) / m, repeat=d)))


def literal_systems(x: Array, m: int, l: int, h: float, kernel: str) -> Iterator[tuple[Array, Array, np.ndarray]]:
    """For each row: B(x), the columns (mh)^-d U(u) prod K(u_j), and which nodes they belong to."""
    d = x.shape[1]
    nodes, s = literal_grid(m, d), multi_indices(d, l)
    factorials = np.array([math.prod(map(math.factorial, index)) for index in s])
    for row in x:
        u = (nodes - row) / h
        near = (np.abs(u) <= 1).all(axis=1)
        U = (u[near, None, :] ** s).prod(axis=2) / factorials
        weighted = U.T * KERNELS[kernel](u[near]).prod(axis=1) / (m * h) ** d
        yield weighted @ U, weighted, near


def literal_weights(x: Array, m: int, l: int, h: float, kernel: str = "box") -> Array:
    """(n, m^d): w* for rows in [h, 1 - h]^d."""
    weights = np.zeros((len(x), m ** x.shape[1]))
    for row, (B, weighted, near) in zip(weights, literal_systems(x, m, l, h, kernel), strict=True):
        row[near] = np.linalg.solve(B, weighted)[0]
    return weights
