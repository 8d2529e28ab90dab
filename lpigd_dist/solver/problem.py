"""What the solver is given, already validated, and what it gives back."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from lpigd_dist.calls import Array, Indices, Mask

MOST_COVARIED = 200  # A gradient oracle with more parameters gets no p × p matrix, and so no covariance.


@dataclass(frozen=True)
class Prior:
    mean: float  # natural units
    sd: float  # in natural logarithms for a log parameter


@dataclass(frozen=True)
class Parameter:
    name: str
    start: float
    min: float = -np.inf
    max: float = np.inf
    log: bool = False
    fixed: bool = False
    prior: Prior | None = None
    format: str | None = None  # the oracle sees float(format(value, this)), as in a fixed-width template
    per: str | None = None  # the column for each of whose labels it has its own value
    random: bool = False  # those values are drawn around a typical one


@dataclass(frozen=True)
class Grouping:
    """A column that some parameter's `per` names."""

    column: str
    labels: tuple[str, ...]
    codes: Indices  # (n,), into labels, each of which has a row

    def with_rows(self, kept: Mask) -> "Grouping":
        used, codes = np.unique(self.codes[kept], return_inverse=True)
        return Grouping(self.column, tuple(self.labels[code] for code in used), codes)


@dataclass(frozen=True)
class Population:
    """What is known of all the rows, where a problem holds only a sample of them."""

    rows: int
    measured: Array  # (q,): the rows that have each output
    sigma: Array  # (2, q), as `ErrorModel.sigma`
    digests: tuple[str, str]  # as `error_model.digests` gives them
    checksums: tuple[int, ...]  # of each shard


@dataclass(frozen=True)
class Problem:
    """n rows, d inputs, q outputs. Without `y` the oracle is a gradient oracle."""

    x: Array  # (n, d), finite; d may be 0 for trajectories
    parameters: tuple[Parameter, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...] = ()
    y: Array | None = None  # (n, q); NaN where an output was not measured
    sigma: Array | None = None  # (n, q) or (1, q), positive
    absolute_sigma: bool = False
    transform: tuple[Literal["none", "log", "sqrt"], ...] = ()  # for each output, or empty
    categorical: tuple[int, ...] = ()  # columns of x that hold a category's index
    group: Indices | None = None  # (n,), codes from 0
    along: Array | None = None  # (n, 1 + signals), in the file's order
    row_numbers: Indices | None = None  # (n,), what messages call each row: its line in the file
    censored: Array | None = None  # (n, q); -1 where the value lies below y, 1 where it lies above, else 0
    prior_covariance: Array | None = None  # (p, p), on the searched scale; zero for a parameter that it does not name
    groupings: tuple[Grouping, ...] = ()
    observable: bool = False  # The last column of `along` is a label's code, and `group` splits no trajectory.
    drops_failed_rows: bool = False  # This is `failed_rows = "drop"`.
    population: Population | None = None  # With this, the arrays above are a sample.

    @property
    def rows(self) -> int:
        return self.population.rows if self.population else len(self.x)

    @property
    def has_signals(self) -> bool:
        return self.along is not None and self.along.shape[1] > 1 and not self.observable

    @property
    def has_groups(self) -> bool:
        return any(each.per for each in self.parameters)

    @property
    def by_row(self) -> dict[str, Any]:
        """Every field that has a line for each row must be named here."""
        names = ("x", "y", "sigma", "group", "along", "row_numbers", "censored")
        arrays = {name: array for name in names if (array := getattr(self, name)) is not None}
        return {name: array for name, array in arrays.items() if len(array) == len(self.x)}

    def with_rows(self, kept: Mask) -> "Problem":
        taken = {name: array[kept] for name, array in self.by_row.items()}
        if self.group is not None:
            taken["group"] = np.unique(taken["group"], return_inverse=True)[1]
        taken.setdefault("row_numbers", np.flatnonzero(kept))
        return replace(self, groupings=tuple(each.with_rows(kept) for each in self.groupings), **taken)

    def started_at(self, theta: Array | None) -> "Problem":
        if theta is None:
            return self
        starts = zip(self.parameters, theta.tolist(), strict=True)
        return replace(self, parameters=tuple(replace(parameter, start=start) for parameter, start in starts))


@dataclass(frozen=True)
class Method:
    """The job's [method] table. None means: choose from measurements."""

    tolerance: float = 0.1
    loss: str = "squared"  # a key of `LOSSES`
    nodes: Literal["adaptive", "grid", "all"] = "adaptive"
    optimizer: str = "auto"  # a key of `OPTIMIZERS`
    max_calls: int | None = None
    seed: int = 0
    starts: int = 1  # beyond the first, drawn within the bounds
    points: int | None = None
    degree: int | None = None
    bandwidth: float | None = None
    kernel: str = "box"
    step: float | None = None
    iterations: int | None = None
    epsilon: float | None = None
    mu: float | None = None  # the strong convexity, for nesterov, sgd and svrg
    batch: int | None = None  # rows in a mini-batch


@dataclass(frozen=True)
class Iteration:
    """An accepted theta, and how the fit stands there."""

    theta: Array  # (p,), natural units, fixed parameters included
    loss: float | None  # None for a gradient oracle
    error_estimate: float | None  # in the tolerance's unit
    nodes: int


@dataclass(frozen=True)
class GroupValues:
    """One parameter's value for each label of its column, in natural units."""

    parameter: str
    labels: tuple[str, ...]
    values: Array
    stderr: Array  # NaN for a value that is at a bound or undetermined
    spread: float | None = None  # of a random parameter, on the searched scale
    spread_stderr: float | None = None


@dataclass(frozen=True)
class FittedShards:
    """The fitted values of a table that is not in memory."""

    sample: Array  # at the rows of the job's problem
    shards: Callable[[], Iterable[tuple[Problem, Array]]]


@dataclass(frozen=True)
class Solution:
    """The best answer so far. A number that does not exist is NaN."""

    status: Literal["converged", "budget", "stalled", "running"]  # budget: `iterations` ran out
    message: str
    theta: Array  # (p,)
    stderr: Array  # (p,); NaN for a fixed, bound or unidentified parameter
    stderr_robust: Array  # (p,)
    covariance: Array | None  # (p, p), natural units
    at_bound: tuple[str, ...]
    unidentified: tuple[str, ...]
    loss: float | None
    rmse: Mapping[str, float]  # in each output's own unit
    error_estimate: float | None
    nodes: Array  # (nodes, d)
    fitted: Array | None  # (n, q) at theta, from the interpolant
    warnings: tuple[str, ...] = ()
    intervals: Array | None = None  # (p, 2), at 95%; an open side is infinite, and a fixed parameter has NaN
    log_likelihood: float | None = None
    per: tuple[GroupValues, ...] = ()  # `theta` then has the typical values
    failed_rows: tuple[int, ...] = ()  # These were dropped, and are counted as in `Problem.row_numbers`.
    fitted_shards: FittedShards | None = None
