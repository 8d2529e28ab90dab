"""What a profile and a posterior have in common: how they ended, what they cost, and how they are shown."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lpigd_dist.files import write_text
from lpigd_dist.report.answer import Status
from lpigd_dist.report.result import Result
from lpigd_dist.report.summary import rounded
from lpigd_dist.solver.inference.error_model import ErrorModel
from lpigd_dist.text import aligned, counted, printable

FORMAT = 1


@dataclass(frozen=True, eq=False, repr=False)
class AnalysisOutcome:
    status: Status
    message: str
    intervals: dict[str, list[float | None]]  # None for an open side, or one that was not reached
    error_estimate: float | None  # in standard errors
    widening: dict[str, float]  # how many times as wide as the plain likelihood's the robust errors made each
    warnings: list[str]
    oracle_calls: int
    replayed_calls: int
    rounds: int
    result: Result = field(kw_only=True)

    def to_dict(self) -> dict[str, Any]:
        plain = {name: value for name, value in vars(self).items() if not isinstance(value, Result | np.ndarray)}
        return {"format": FORMAT, "parameters": self.result.parameters} | plain

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, allow_nan=False, default=np.ndarray.tolist)

    def _may_replace(self, name: str) -> bool:
        """An unfinished one does not take the place of one that converged."""
        return bool(self.intervals) and (self.status == "converged" or not is_converged(self.result, name))

    def _store(self, name: str) -> None:
        assert self.result.folder
        write_text(self.result.folder / name, self.to_json() + "\n")

    def _text(self, table: Sequence[Sequence[str]], *figures: str) -> str:
        lines = [*aligned(table, f"<{'>' * (len(table[0]) - 2)}<", indent="  "), ""] if len(table) > 1 else []
        replayed = [f"{self.replayed_calls:,} replayed"] * bool(self.replayed_calls)
        cost = ", ".join([counted(self.oracle_calls, "call"), *replayed, counted(self.rounds, "round")])
        closing = [*figures, cost, *(f"warning: {warning}" for warning in self.warnings)]
        return "\n".join([printable(f"{self.status}: {self.message}"), "", *lines, *map(printable, closing)])


def is_converged(result: Result, name: str) -> bool:
    """Whether the fit's folder holds such a file, of this very answer, that converged."""
    try:
        stored = json.loads((result.folder / name).read_bytes()) if result.folder else {}
    except (OSError, ValueError):
        return False
    return stored.get("status") == "converged" and stored.get("parameters") == result.parameters


def widened(model: ErrorModel, robust: bool) -> tuple[ErrorModel, list[str]]:
    """The model to work with, and what has to be said of it."""
    if (model.widening == 1).all():
        return model, []
    times = f"up to {model.widening.max():.1f} times"
    if not robust:
        note = f"This is the plain likelihood, as was asked. The residuals show that it is {times} too sure."
        return replace(model, widening=np.ones(len(model.widening))), [note]
    return model, [
        f"The residuals are of unequal size or go together, so the likelihood is widened {times}, "
        "to match the robust errors."
    ]


def to_width(values: Sequence[float | None], ends: Sequence[float | None]) -> list[str]:
    """Each value to a hundredth of the interval's width, and a small one to two digits."""
    known = [each for each in (*values, *ends) if each is not None]
    error = (max(known) - min(known)) / 4
    return ["-" if each is None else rounded(each, min(error, abs(each)) or error)[0] for each in values]
