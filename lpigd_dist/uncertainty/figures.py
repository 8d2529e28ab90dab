"""The report's plots of profiles, of the posterior and of bands."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from lpigd_dist.calls import Array
from lpigd_dist.report import plots
from lpigd_dist.report.html import Supplement, add_supplement
from lpigd_dist.report.page import MOST_OUTPUTS
from lpigd_dist.report.plots import COLUMNS, LINES, Mark, Plot, Scale
from lpigd_dist.report.result import Result

if TYPE_CHECKING:
    from lpigd_dist.uncertainty.outcome import AnalysisOutcome
    from lpigd_dist.uncertainty.posteriors import Posterior
    from lpigd_dist.uncertainty.profiles import Profile

MOST_CORNER = 8  # With more parameters the panels are too small to read.
BINS = 30
ORANGE = " Measurements are orange."
LOG_RATIO = 5.0  # A `log` parameter that spans less reads better on a plain axis.


def show_profiles(profile: "Profile", logged: Sequence[str], heights: Mapping[str, float]) -> None:
    """`heights` has the rise at which each interval ends."""
    made = []
    for name, curve in profile.curves.items():
        across = _scale(curve[:, 0], name in logged)
        up = Scale.around(curve[:, 1], np.array([0.0, 1.1 * heights[name]]), log=False)
        x, y = across.place(curve[:, 0]), up.place(curve[:, 1])
        guide = Mark("guide", plots.line([0, 1], [float(up.place(heights[name]))] * 2))
        marks = [guide, Mark("curve", plots.line(x, y)), Mark("steps", plots.line(x, y, joined=False))]
        made.append(Plot(across.axis(name), up.axis("rise of −2 log L"), marks))
    hint = f"The {100 * profile.level:g}% interval is where the curve lies below the dashed line. {_verdict(profile)}"
    add_supplement(profile.result, "profiles", Supplement("Profile likelihoods", hint, made))


def show_corner(posterior: "Posterior", logged: Sequence[str]) -> None:
    columns = dict(zip(posterior.result.parameters, posterior.draws.T, strict=True))
    names, made = list(posterior.medians)[:MOST_CORNER], []
    scales = {name: _scale(np.quantile(columns[name], [0.001, 0.999]), name in logged) for name in names}
    for line, name in enumerate(names):
        scale = scales[name]
        for other in names[:line]:
            counts = plots.counts(scales[other].cells(columns[other], COLUMNS), scale.cells(columns[name], LINES))
            made.append(Plot(scales[other].axis(other), scale.axis(name), plots.density("rows", counts)))
        counts, edges = np.histogram(scale.place(columns[name]), BINS, (0, 1))
        outline = plots.line(np.repeat(edges, 2), np.r_[0, np.repeat(0.95 * counts / counts.max(), 2), 0])
        ends = [
            Mark("guide", plots.line([end] * 2, [0, 1])) for end in scale.place(np.array(posterior.intervals[name]))
        ]
        made.append(Plot(scale.axis(name), plots.Axis("", []), [Mark("area", outline), *ends]))
    hint = f"The draws of each parameter and each pair. The dashed lines hold 95%. {_verdict(posterior)}"
    add_supplement(posterior.result, "posterior", Supplement("Posterior", hint, made, len(names)))


def show_bands(
    result: Result,
    across: tuple[str, Array] | None,
    outputs: Mapping[str, Sequence[Array]],
    source: str,
    is_curve: bool,
) -> None:
    """Each output has its values, measurements, and the ends of the model's band and of a measurement's.

    With `is_curve` the rows differ in nothing but `across`, so neighbours can be joined.
    """
    made, has_measurements = [], False
    for name, (values, measured, *ends) in list(outputs.items())[:MOST_OUTPUTS]:
        label, x = across or (f"{name}, predicted", values)
        sideways, up = Scale.around(x), Scale.around(*ends, measured, log=False)
        columns = sideways.cells(x, COLUMNS)
        if is_curve and np.isfinite(ends).all():
            marks = _ribbons(sideways.place(x), *(up.place(each) for each in (values, *ends)))
        else:
            marks = []
            for style, (low, high) in (("band wide", ends[2:]), ("band", ends[:2])):
                # Each row fills its column from one end to the other, so any number of rows takes the same room.
                starts, stops = (plots.counts(columns, up.cells(each, LINES)) for each in (high, low))
                marks.append(Mark(style, plots.runs(np.cumsum(starts - stops, axis=0) + stops > 0, cap=0)))
        marks.append(Mark("nodes many", plots.dots(plots.counts(columns, up.cells(measured, LINES)) > 0), 0.7))
        made.append(Plot(sideways.axis(label), up.axis(name), marks))
        has_measurements |= bool(np.isfinite(measured).any())
    hint = f"95% bands of the last prediction, from {source}: dark for the model's value, light for a new measurement."
    add_supplement(result, "bands", Supplement("Prediction bands", hint + ORANGE * has_measurements, made))


def _ribbons(x: Array, values: Array, *ends: Array) -> list[Mark]:
    """From places between 0 and 1, through two rows in each column at most."""
    rows = np.unique((2 * COLUMNS * x).astype(np.intp), return_index=True)[1]
    around = np.r_[x[rows], x[rows[::-1]]]
    wide, narrow = (plots.line(around, np.r_[low[rows], high[rows[::-1]]]) for low, high in (ends[2:], ends[:2]))
    return [Mark("ribbon wide", wide), Mark("ribbon", narrow), Mark("curve", plots.line(x[rows], values[rows]))]


def _scale(values: Array, is_logged: bool) -> Scale:
    return Scale.around(values, log=bool(is_logged and values.max() > LOG_RATIO * values.min() > 0))


def _verdict(outcome: "AnalysisOutcome") -> str:
    return " ".join([f"{outcome.status.capitalize()}. {outcome.message}", *outcome.warnings])
