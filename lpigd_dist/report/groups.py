"""What a fit says of its groups: the result's fields, per.csv, and the report's plots and table."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from lpigd_dist.calls import Array
from lpigd_dist.files import replacing
from lpigd_dist.report import plots
from lpigd_dist.report.answer import Answer
from lpigd_dist.report.fitted import as_text, measurements
from lpigd_dist.report.plots import COLUMNS, Mark, Plot, Scale
from lpigd_dist.report.summary import Cells
from lpigd_dist.solver.problem import Grouping, GroupValues, Problem

FILE = "per.csv"
WORST_GROUPS = 10  # A longer table is not read, and the fitted values hold every residual.
MOST_BARS = 30


@dataclass(frozen=True)
class GroupViews:
    distributions: list[Plot]
    worst: list[Cells]  # one table for each column


def result_fields(problem: Problem, per: tuple[GroupValues, ...]) -> dict[str, Any]:
    def by_label(each: GroupValues, values: Array) -> dict[str, float | None]:
        return dict(zip(each.labels, pl.Series(values, nan_to_null=True).to_list(), strict=True))

    return {
        "per_column": {each.name: each.per for each in problem.parameters if each.per},
        "per": {each.parameter: by_label(each, each.values) for each in per},
        "per_stderr": {each.parameter: by_label(each, each.stderr) for each in per},
        "spread": {each.parameter: each.spread for each in per if each.spread is not None},
        "spread_stderr": {each.parameter: each.spread_stderr for each in per if each.spread is not None},
    }


def write_per(path: Path, result: Answer) -> None:
    """One line for each value, so that parameters of different columns share the file."""
    lines = [
        (as_text(result.per_column[name]), as_text(label), as_text(name), value, result.per_stderr[name][label])
        for name, values in result.per.items()
        for label, value in values.items()
    ]
    schema = {"column": str, "label": str, "parameter": str, "value": float, "stderr": float}
    with replacing(path) as file:
        pl.DataFrame(lines, schema, orient="row").write_csv(file)


def group_views(problem: Problem, per: tuple[GroupValues, ...], fitted: Array | None) -> GroupViews:
    logged = {each.name: each.log for each in problem.parameters}
    return GroupViews(
        [_histogram(each, logged[each.parameter]) for each in per],
        [_worst(problem, grouping, fitted) for grouping in problem.groupings if fitted is not None],
    )


def _histogram(found: GroupValues, log: bool) -> Plot:
    across = Scale.around(found.values, log=log)
    bars = min(round(2 * len(found.values) ** (1 / 3)) + 2, MOST_BARS)
    counts = np.bincount(across.cells(found.values, COLUMNS).astype(np.intp) * bars // COLUMNS, minlength=bars)[:bars]
    up = Scale(0.0, 1.05 * max(counts.max(), 1))
    outline = plots.line(np.repeat(np.linspace(0, 1, bars + 1), 2), np.r_[0.0, np.repeat(counts / up.high, 2), 0.0])
    return Plot(across.axis(found.parameter), up.axis("groups"), [Mark("area", outline)])


def _worst(problem: Problem, grouping: Grouping, fitted: Array) -> Cells:
    """Residuals are transformed and weighed as in the fit, and divided by each output's root mean square."""
    measured, fitted = measurements(problem).copy(), fitted.copy()
    with np.errstate(all="ignore"):
        for j, name in enumerate(problem.transform):
            if name != "none":
                measured[:, j], fitted[:, j] = (getattr(np, name)(each[:, j]) for each in (measured, fitted))
        squares = np.ma.masked_invalid(((measured - fitted) / (1.0 if problem.sigma is None else problem.sigma)) ** 2)
        squares = squares / squares.mean(axis=0)
    sums, counts = (
        np.bincount(grouping.codes, each) for each in (squares.filled(0).sum(axis=1), squares.count(axis=1))
    )
    ratios = np.sqrt(sums / np.maximum(counts, 1))
    order = np.argsort(-ratios, kind="stable")[:WORST_GROUPS]
    lines: list[tuple[str, ...]] = [(grouping.labels[i], f"{counts[i]:,.0f}", f"{ratios[i]:.2f}") for i in order]
    return Cells((grouping.column, "measurements", "relative rmse"), lines, [])
