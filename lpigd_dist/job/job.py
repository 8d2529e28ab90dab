"""The validated job that the command line, the job file and the Python calls all build."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lpigd_dist.oracles.protocol import Oracle
from lpigd_dist.solver.problem import Method, Parameter, Problem
from lpigd_dist.workers.protocol import RunSettings


@dataclass(frozen=True)
class Source:
    """Where a job came from. A fit stores it, so that `predict` can build the same oracle and read the same columns."""

    path: Path  # the job file, absolute; the job's own paths are relative to its folder
    text: str  # its TOML when the fit ran


@dataclass(frozen=True)
class Job:
    """Everything that one fit needs."""

    name: str  # the job file's, or the Python function's
    problem: Problem
    method: Method
    oracle: Oracle
    run: RunSettings = field(default_factory=RunSettings)
    timeout: float | None = None  # seconds for one call
    warnings: tuple[str, ...] = ()  # from reading the data, such as dropped rows; they join the result's
    source: Source | None = None  # None for a job made in Python
    columns: dict[str, Any] = field(default_factory=dict)  # see `DataTable.oracle_columns`


@dataclass(frozen=True)
class Hosted:
    """A job without its rows: what `lpigd serve` hosts."""

    name: str
    oracle: Oracle
    parameters: tuple[Parameter, ...]
    run: RunSettings = field(default_factory=RunSettings)
    timeout: float | None = None
    limits: dict[str, tuple[float, float]] = field(default_factory=dict)  # the allowed range of some inputs
