"""What the report shows, as plain data that a running fit can store and `lpigd report` can render."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from itertools import combinations, islice

import numpy as np
from numpy.typing import NDArray

from lpigd_dist.calls import Array
from lpigd_dist.job.job import Job
from lpigd_dist.report import plots
from lpigd_dist.report.fitted import call_columns, column_labels, measurements
from lpigd_dist.report.groups import GroupViews, group_views
from lpigd_dist.report.plots import COLUMNS, LINES, Axis, Mark, Plot, Scale
from lpigd_dist.report.result import Result, Step
from lpigd_dist.report.standing import Standing
from lpigd_dist.report.summary import Cells, figures, parameter_table
from lpigd_dist.solver.problem import GroupValues
from lpigd_dist.workers.scheduler import Outcome

# Beyond these, a page is no longer read; the result and the fitted values hold everything.
MOST_CORRELATED, MOST_OUTPUTS, MOST_RESIDUAL_PLOTS, MOST_NODE_PLOTS, MOST_STEPS, MOST_WORKERS = 16, 24, 60, 12, 200, 256
# With more nodes than this in a plot, full-sized dots would hide the rows.
FEW_NODES = 400
TIME_SLICES = 400
OUTCOMES: tuple[Outcome, ...] = ("done", "unused", "lost", "failed")


@dataclass(frozen=True)
class Section:
    plots: list[Plot] = field(default_factory=list)
    left_out: int = 0


@dataclass(frozen=True)
class RowPlots:
    """The parts of a page that cost a pass over the rows."""

    predicted: Section
    residuals: Section
    nodes: Section
    groups: GroupViews | None = None


@dataclass(frozen=True)
class Workers:
    names: list[str]
    left_out: int
    time: Axis
    slices: int
    marks: list[Mark]
    busy: float  # the share of the workers' time that gave values


@dataclass(frozen=True)
class Page:
    name: str
    verdict: str  # a result's status, or "unfinished" or "failed"
    message: str
    warnings: list[str]
    figures: list[str]
    table: Cells
    correlations: dict[str, list[float]]
    time: str = ""
    predicted: Section = field(default_factory=Section)
    residuals: Section = field(default_factory=Section)
    nodes: Section = field(default_factory=Section)
    convergence: Section = field(default_factory=Section)
    workers: Workers | None = None
    groups: GroupViews | None = None


def result_page(result: Result, name: str = "") -> Page:
    """What can be shown from a result alone."""
    table, correlations = parameter_table(result), _correlations(result)
    return Page(name, result.status, result.message, result.warnings, figures(result), table, correlations)


def row_plots(job: Job, fitted: Array | None, nodes: Array, per: tuple[GroupValues, ...] = ()) -> RowPlots:
    rows = _Rows(job, fitted)
    return RowPlots(
        _section(rows.predicted(), len(rows.outputs), MOST_OUTPUTS),
        _section(rows.residuals(), len(rows.outputs) * len(rows.abscissae), MOST_RESIDUAL_PLOTS),
        _section(rows.nodes(nodes), len(rows.pairs), MOST_NODE_PLOTS),
        group_views(job.problem, per, fitted) if per else None,
    )


def fit_page(result: Result, standing: Standing, rows: RowPlots, verdict: str) -> Page:
    return replace(
        result_page(result, standing.job.name),
        verdict=verdict,
        time=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M:%S %Z"),
        predicted=rows.predicted,
        residuals=rows.residuals,
        nodes=rows.nodes,
        groups=rows.groups,
        convergence=Section(list(_convergence(result, standing.tolerance))),
        workers=_workers(standing),
    )


def _section(made: Iterator[Plot], total: int, most: int) -> Section:
    return Section(list(islice(made, most)), max(total - most, 0))


def _correlations(result: Result) -> dict[str, list[float]]:
    """Of all the parameters that have a variance or, among many, of those most correlated with another."""
    if result.covariance is None:
        return {}
    covariance = np.array(result.covariance, dtype=float)
    free = np.flatnonzero(np.diag(covariance) > 0)
    if len(free) < 2:
        return {}
    spread = np.sqrt(np.diag(covariance)[free])
    matrix = np.nan_to_num(covariance[np.ix_(free, free)] / spread / spread[:, None])
    strongest = np.abs(matrix - np.eye(len(free))).max(axis=0)
    shown = np.sort(np.argsort(-strongest, kind="stable")[:MOST_CORRELATED])
    names = list(result.parameters)
    return {names[free[i]]: (matrix[i, shown].round(2) + 0.0).tolist() for i in shown}  # + 0.0: no -0.00


@dataclass(frozen=True)
class _Column:
    """One number for each row, with its place on either axis. It is read only if a plot shows it."""

    name: str
    values: Array
    labels: Sequence[str] = ()
    log: bool | None = None

    @cached_property
    def scale(self) -> Scale:
        return Scale.around(self.values, log=self.log)

    @cached_property
    def across(self) -> NDArray[np.uint8]:
        return self.scale.cells(self.values, COLUMNS)

    @cached_property
    def up(self) -> NDArray[np.uint8]:
        return self.scale.cells(self.values, LINES)

    @property
    def axis(self) -> Axis:
        return self.scale.axis(self.name, self.labels)


class _Rows:
    """The plots that show every row."""

    def __init__(self, job: Job, fitted: Array | None) -> None:
        problem, signature = job.problem, job.oracle.signature
        labels = column_labels(signature)
        columns = [_Column(name, values, labels.get(name, ())) for name, values in call_columns(problem, signature)]
        self._inputs = columns[: len(problem.inputs)]
        self._order = _Column("row", np.arange(1.0, len(problem.x) + 1), log=False)
        self.abscissae = [*columns, self._order]
        self.outputs: list[tuple[str, Array, Array]] = []
        if problem.y is not None and fitted is not None:
            self.outputs = list(zip(problem.outputs, measurements(problem).T, fitted.T, strict=True))
        self._beside = self._order if problem.y is None else _Column(problem.outputs[0], problem.y[:, 0])
        # Disjoint neighbours come first, so that every input is shown before any is shown twice.
        pairs = sorted(combinations(range(len(self._inputs)), 2), key=lambda pair: (pair[1] - pair[0], pair[0] % 2))
        self.pairs: Sequence[tuple[int, int | None]] = [(0, None)] if len(self._inputs) == 1 else pairs

    def predicted(self) -> Iterator[Plot]:
        for name, measured, fitted in self.outputs:
            scale = Scale.around(measured, fitted)
            rows = plots.counts(scale.cells(fitted, COLUMNS), scale.cells(measured, LINES))
            marks = [*plots.density("rows", rows), Mark("guide", plots.line([0, 1], [0, 1]))]
            yield Plot(scale.axis(f"{name}, predicted"), scale.axis(f"{name}, measured"), marks)

    def residuals(self) -> Iterator[Plot]:
        for name, measured, fitted in self.outputs:
            residuals = measured - fitted
            scale = Scale.around(residuals, np.zeros(1), log=False)
            lines, zero = scale.cells(residuals, LINES), float(scale.place(0.0))
            for column in self.abscissae:
                marks = plots.density("rows", plots.counts(column.across, lines))
                marks.append(Mark("guide", plots.line([0, 1], [zero, zero])))
                marks.append(Mark("trend", plots.trend(column.across, residuals, scale)))
                yield Plot(column.axis, scale.axis(f"{name}, residual"), marks)

    def nodes(self, nodes: Array) -> Iterator[Plot]:
        for first, second in self.pairs:
            x, y = self._inputs[first], self._beside if second is None else self._inputs[second]
            # With one input, the nodes stand in a line along the foot of the plot.
            lines = np.ones(len(nodes), np.uint8) if second is None else y.scale.cells(nodes[:, second], LINES)
            filled = plots.counts(x.scale.cells(nodes[:, first], COLUMNS), lines) > 0
            marks = plots.density("rows", plots.counts(x.across, y.up))
            styles = ("halo", "nodes") if filled.sum() <= FEW_NODES else ("nodes many",)
            marks += [Mark(style, plots.dots(filled)) for style in styles]
            yield Plot(x.axis, y.axis, marks)


def _convergence(result: Result, tolerance: float | None) -> Iterator[Plot]:
    """The iterations and then the result, since calls go on after the last step."""
    shown = result.history[:: max(1, len(result.history) // MOST_STEPS)]
    steps: list[Step | Result] = [*shown, result]
    calls = np.array([*(step.calls for step in shown), result.oracle_calls + result.replayed_calls], dtype=float)
    across = Scale.around(calls, np.zeros(1), log=False)
    errors = np.array([step.error_estimate or np.nan for step in steps], dtype=float)
    losses = np.array([step.loss for step in steps], dtype=float)
    for name, values, goal in (("error estimate", errors, tolerance), ("loss", losses, None)):
        known = np.isfinite(values)
        if not known.any():
            continue
        up = Scale.around(values, np.array([goal] if goal else []), log=bool(values[known].min() > 0))
        x, y = across.place(calls[known]), up.place(values[known])
        marks = [Mark("guide", plots.line([0, 1], [float(up.place(goal))] * 2))] if goal else []
        marks += [Mark("curve", plots.line(x, y)), Mark("steps", plots.line(x, y, joined=False))]
        yield Plot(across.axis("calls"), up.axis(name), marks)


def _workers(standing: Standing) -> Workers | None:
    everyone, seconds = standing.timeline.workers, standing.seconds
    if not everyone:
        return None
    names, edges = everyone[:MOST_WORKERS], standing.began + np.linspace(0, seconds, TIME_SLICES + 1)
    shares = {each: np.array([standing.timeline.shares(name, each, edges) for name in names]) for each in OUTCOMES}
    # Three coats of paint: any work at all, a third of the slice, and two thirds.
    marks = [
        Mark(outcome, path, 0.6)
        for outcome in OUTCOMES
        for least in (1e-9, 1 / 3, 2 / 3)
        if (path := plots.runs(shares[outcome] > least, cap=0))
    ]
    unit, size = ("seconds", 1) if seconds < 600 else ("minutes", 60) if seconds < 36_000 else ("hours", 3600)
    time = Scale(0, seconds / size).axis(unit)
    return Workers(names, len(everyone) - len(names), time, TIME_SLICES, marks, float(shares["done"].mean()))
