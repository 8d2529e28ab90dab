"""`profile`: each parameter's profile likelihood and interval."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lpigd_dist.api import Location
from lpigd_dist.calls import Array
from lpigd_dist.errors import JobError
from lpigd_dist.job.validation import listing
from lpigd_dist.report.result import Result, number
from lpigd_dist.uncertainty import figures
from lpigd_dist.uncertainty.fitted import Fitted
from lpigd_dist.uncertainty.outcome import AnalysisOutcome, to_width, widened

FILE = "profile.json"
REMARKS = {"bound": "{} end at its bound", "open": "open {}"}


@dataclass(frozen=True, eq=False, repr=False)
class Profile(AnalysisOutcome):
    level: float
    ends: dict[str, list[str]]  # each side is "closed", "bound" or "open"
    curves: dict[str, Array]  # (points, 2): the parameter, and the rise of -2 log L, widened like the interval
    lower_minimum: dict[str, float] | None  # parameters that fit better than the result's

    def __repr__(self) -> str:
        table = [("parameter", "value", f"{100 * self.level:g}% from", "to", "")]
        for name, ends in self.intervals.items():
            sides = zip(self.ends[name], ("lower", "upper"), ("below", "above"), strict=True)
            remarks = [
                REMARKS[kind].format(end if kind == "bound" else way) for kind, end, way in sides if kind in REMARKS
            ]
            value, low, high = to_width([self.result.parameters[name], *ends], ends)
            table.append((name, value, low, high, ", ".join(remarks)))
        return self._text(table)


def profile(
    result: Result | Location,
    parameters: str | Sequence[str] | None = None,
    level: float = 0.95,
    *,
    robust: bool = True,
    progress: bool = False,
    **options: Any,
) -> Profile:
    """The profile likelihoods of a simulator's fit, with the intervals that they give.

    result: a `Result` of this process, or the output folder of a job file's fit.
    parameters: the names to profile; by default all that are not fixed.
    robust: widen the intervals where the robust errors lead. False gives the plain likelihood's.
    options: keys of [run], `max_calls` and `seed`.
    """
    from lpigd_dist.solver.uncertainty.design import Design
    from lpigd_dist.solver.uncertainty.profile import ProfileSearch

    if not (isinstance(level, int | float) and 0.5 <= level <= 0.9999):
        raise JobError(f"level is {level!r}. Give a share between 0.5 and 0.9999, such as 0.95.")
    fitted = Fitted.open(result, "profile", options)
    model, notes = widened(fitted.model, robust)
    design = Design(fitted.problem, fitted.job.method, model, fitted.result.node_inputs, integrates_noise=False)
    space, names = design.space, [parameters] if isinstance(parameters, str) else list(parameters or design.space.names)
    for name in (name for name in names if name not in space.names):
        raise JobError(f"{name!r} is not a free parameter of the fit. Choose from {listing(space.names)}.")
    search = ProfileSearch(design, np.unique([space.names.index(name) for name in names]), level)
    cost = fitted.run("profiling", search.run, progress)
    found, intervals, kinds = search.outcome(), dict[str, list[float | None]](), dict[str, list[str]]()
    for end in found.ends:
        name, value = space.names[end.index], float(space.theta(end.z)[space.moving[end.index]])
        open_end = 0.0 if space.log[end.index] and end.side < 0 else None
        intervals.setdefault(name, []).append(open_end if end.kind == "open" else value)
        kinds.setdefault(name, []).append(end.kind)
        notes += [f"The data still allows {name} = {value:.3g}, so that side is open."] * (end.kind == "open")
    curves = {
        space.names[index]: np.column_stack([np.exp(curve[:, 0]) if space.log[index] else curve[:, 0], curve[:, 1]])
        for index, curve in found.curves.items()
    }
    (status, message), lower = cost.stop or (found.status, found.message), None
    if found.lower:
        lower = dict(zip(fitted.result.parameters, space.theta(found.lower[0]).tolist(), strict=True))
        at = ", ".join(f"{name} = {lower[name]:.6g}" for name in space.names)
        notes.append(
            f"The profile found a lower minimum, better by {found.lower[1]:.3g} in log-likelihood, at {at}. "
            "The intervals are around that one. Fit again from there."
        )
    made = Profile(
        status,  # type: ignore[arg-type]
        message,
        intervals,
        number(found.error),
        {name: float(model.widening[space.names.index(name)]) for name in intervals},
        [*fitted.warnings, *cost.warnings, *notes],
        cost.oracle_calls,
        cost.replayed_calls,
        cost.rounds,
        level,
        kinds,
        curves,
        lower,
        result=fitted.result,
    )
    if fitted.result.folder and made._may_replace(FILE):
        made._store(FILE)
        figures.show_profiles(made, model.logged, dict(zip(space.names, search.heights.tolist(), strict=True)))
    return made
