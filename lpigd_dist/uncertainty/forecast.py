"""A prediction's values and bands, from a result's error model or a posterior's draws."""

from dataclasses import dataclass, replace

import numpy as np

from lpigd_dist.calls import Array, Mask
from lpigd_dist.errors import JobError
from lpigd_dist.report.result import Result
from lpigd_dist.solver.asking import Asking
from lpigd_dist.solver.inference.error_model import ErrorModel
from lpigd_dist.solver.problem import Parameter, Problem
from lpigd_dist.text import counted
from lpigd_dist.uncertainty.groups import NO_BANDS, predict_groups

BANDS = ("stderr", "low", "high", "measurement_low", "measurement_high")


@dataclass(frozen=True)
class BandForecast:
    values: Array
    bands: dict[str, Array]  # by the names in `BANDS`, or empty
    warnings: list[str]


def forecast(
    problem: Problem, fitted: Result, accuracy: Array, has_bands: bool, draws: Array | None
) -> Asking[BandForecast]:
    """`problem.sigma` is NaN where a row has none of its own."""
    from lpigd_dist.solver.inference.predict import at_start, plain_evaluations, predict
    from lpigd_dist.solver.uncertainty import bands

    if fitted.per:
        return BandForecast((yield from predict_groups(problem, fitted, accuracy)), {}, [NO_BANDS] * has_bands)
    if not has_bands or fitted.error_model is None:
        theta = np.array([fitted.parameters[parameter.name] for parameter in problem.parameters])
        note = (
            "There are no bands, as the result has no estimate of its noise. If an earlier release made it, fit again."
        )
        return BandForecast((yield from predict(problem, theta, accuracy, fitted.node_inputs)), {}, [note] * has_bands)
    model, warnings = ErrorModel.from_dict(fitted.error_model), []
    free = [name for name in fitted.parameters if name not in fitted.fixed]
    parameters = tuple(_as_fitted(each, fitted, model, free) for each in problem.parameters)
    evaluations = plain_evaluations(replace(problem, parameters=parameters, prior_covariance=None))
    space, found = evaluations.space, (yield from at_start(evaluations, accuracy, fitted.node_inputs))
    if draws is None:
        spread = yield from bands.linear_spread(
            evaluations, found, model.robust[[free.index(name) for name in space.names]], model
        )
        if fitted.unidentified:
            warnings.append(f"The bands leave out what the data cannot determine: {', '.join(fitted.unidentified)}.")
    else:
        z = draws[:, [list(fitted.parameters).index(name) for name in space.names]]
        low, high = model.bounds[:, [free.index(name) for name in space.names]]
        if (z < low).any() or (z > high).any() or (z[:, space.log] <= 0).any():
            raise JobError("Some draws lie outside the parameters' bounds. Give draws of this fit's posterior.")
        z[:, space.log] = np.log(z[:, space.log])
        spread = yield from bands.drawn_spread(evaluations, found, z)
        if spread.error > 2 * bands.ACCURACY:
            warnings.append(f"The outputs are rough in the parameters, so the bands may be off by {spread.error:.0%}.")
    if (model.widening > 1).any():
        warnings.append("The fit's residuals are of unequal size or go together. The bands follow the robust errors.")
    sigma = np.full((1, len(model.scale)), np.nan) if problem.sigma is None else problem.sigma
    if (np.isnan(sigma) & (model.sigma[0] > 1e-9 * model.sigma[1])).any():
        warnings.append("Rows without a sigma get the band of a measurement with the fit's typical one.")
    values = found.at_rows()
    measurement = bands.measurement_band(values, spread, np.where(np.isnan(sigma), model.sigma[1], sigma), model)
    return BandForecast(
        values, dict(zip(BANDS, (spread.stderr, spread.low, spread.high, *measurement), strict=True)), warnings
    )


def extrapolated(problem: Problem, fitted: Result, along: tuple[str, ...]) -> tuple[Mask, list[str]]:
    """The rows with an input outside the range that was fitted, and a warning of them."""
    outside, named = np.zeros(len(problem.x), bool), []
    columns = [*problem.x.T, *(() if problem.along is None else problem.along.T)]
    ranges = zip(*fitted.error_model["ranges"], strict=True) if fitted.error_model else ()
    for name, column, (low, high) in zip((*problem.inputs, *along), columns, ranges, strict=False):
        if (beyond := (column < low) | (column > high)).any():
            outside |= beyond
            named.append(f"{name} from {low:.6g} to {high:.6g}")
    warning = (
        f"The prediction extrapolates at {int(outside.sum()):,} of {counted(len(outside), 'row')}: the fit had "
        f"{', '.join(named)}. The bands hold there only if the model does."
    )
    return outside, [warning] * bool(named)


def _as_fitted(parameter: Parameter, fitted: Result, model: ErrorModel, free: list[str]) -> Parameter:
    name = parameter.name
    low, high = model.bounds[:, free.index(name)] if name in free else (-np.inf, np.inf)
    return Parameter(
        name, fitted.parameters[name], low, high, name in model.logged, name not in free, format=parameter.format
    )
