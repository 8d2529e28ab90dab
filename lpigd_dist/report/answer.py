"""The fields of result.json, which the summary shows and `Result` builds on."""

from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["converged", "budget", "stalled", "interrupted"]


@dataclass(frozen=True, eq=False, repr=False)
class Answer:
    """The fields of result.json, in its order. A value that does not exist is None."""

    status: Status
    message: str
    parameters: dict[str, float]
    stderr: dict[str, float | None]
    covariance: list[list[float | None]] | None
    at_bound: list[str]
    stderr_robust: dict[str, float | None]
    unidentified: list[str]
    rmse: dict[str, float | None]
    warnings: list[str]
    loss: float | None
    error_estimate: float | None
    rows: int
    nodes: int
    rounds: int
    oracle_calls: int
    replayed_calls: int
    failed_calls: int
    seconds: float
    columns: dict[str, Any] = field(default_factory=dict)  # the [data] keys that turn rows into calls
    fixed: list[str] = field(default_factory=list)
    failed_rows: list[int] = field(default_factory=list)  # those that were dropped, as messages count them
    # [low, high] at 95%, with None for an open side. A parameter without an interval, as a fixed one, has None.
    intervals: dict[str, list[float | None] | None] = field(default_factory=dict)
    log_likelihood: float | None = None
    log_likelihood_error: float | None = None  # what interpolation may have added; twice this in `aic` and `bic`
    aic: float | None = None
    bic: float | None = None
    # For a parameter with `per`: its column, and its value and error for each label. `parameters` has the typical one.
    per_column: dict[str, str] = field(default_factory=dict)
    per: dict[str, dict[str, float]] = field(default_factory=dict)
    per_stderr: dict[str, dict[str, float | None]] = field(default_factory=dict)
    spread: dict[str, float] = field(default_factory=dict)  # of a random one; in natural logarithms with `log`
    spread_stderr: dict[str, float | None] = field(default_factory=dict)
    error_model: dict[str, Any] | None = None  # what bands, profiles and posteriors start from
