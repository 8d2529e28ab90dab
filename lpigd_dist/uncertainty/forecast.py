"""A prediction's values and bands, from a result's error model or a posterior's draws."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from lpigd_dist.calls import Array, Mask
from lpigd_dist.errors import JobError
from lpigd_dist.report.result import Result
from lpigd_dist.solver.asking import Asking
from lpigd_dist.solver.inference.error_model import ErrorModel
from lpigd_dist.solver.problem import Parameter, Problem
from lpigd_dist.text import counted
from lpigd_dist.uncertainty.groups import row_parameters

if TYPE_CHECKING:
    from lpigd_dist.solver.uncertainty.bands import Spread

NO_BANDS = "There are no bands, as the result has no estimate of its noise. If an earlier release made it, fit again."
TOO_MANY = " A fit with very many groups keeps none."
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
    from lpigd_dist.solver.uncertainty import bands
    from lpigd_dist.solver.uncertainty.group_errors import GroupErrorModel

    stored, kind = fitted.error_model if has_bands else None, GroupErrorModel if fitted.per else ErrorModel
    model = None if stored is None else kind.from_dict(stored)
    values, spread = yield from _predicted(problem, fitted, accuracy, model, draws)
    if model is None or spread is None:
        return BandForecast(values, {}, [NO_BANDS + TOO_MANY * bool(fitted.per)] * has_bands)
    warnings = []
    if draws is None and fitted.unidentified:
        warnings.append(f"The bands leave out what the data cannot determine: {', '.join(fitted.unidentified)}.")
    if vague := int(np.isnan(spread.stderr).any(axis=1).sum()):
        warnings.append(f"There are no bands for {counted(vague, 'row')} whose group's values the fit left open.")
    if spread.error > 2 * bands.ACCURACY:
        warnings.append(f"The outputs are rough in the parameters, so the bands may be off by {spread.error:.0%}.")
    if (model.widening > 1).any():
        warnings.append("The fit's residuals are of unequal size or go together. The bands follow the robust errors.")
    sigma = np.full((1, len(model.scale)), np.nan) if problem.sigma is None else problem.sigma
    if (np.isnan(sigma) & (model.sigma[0] > 1e-9 * model.sigma[1])).any():
        warnings.append("Rows without a sigma get the band of a measurement with the fit's typical one.")
    measurement = bands.measurement_band(values, spread, np.where(np.isnan(sigma), model.sigma[1], sigma), model)
    return BandForecast(
        values, dict(zip(BANDS, (spread.stderr, spread.low, spread.high, *measurement), strict=True)), warnings
    )


def _predicted(
    problem: Problem, fitted: Result, accuracy: Array, model: ErrorModel | None, draws: Array | None
) -> Asking[tuple[Array, "Spread | None"]]:
    from lpigd_dist.solver.inference.predict import at_start, plain_evaluations
    from lpigd_dist.solver.uncertainty import bands
    from lpigd_dist.solver.uncertainty.group_bands import predict_groups
    from lpigd_dist.solver.uncertainty.group_errors import GroupErrorModel

    free, by_name = [name for name in fitted.parameters if name not in fitted.fixed], problem.parameters
    problem = replace(
        problem, parameters=tuple(_as_fitted(each, fitted, model, free) for each in by_name), prior_covariance=None
    )
    order = [free.index(each.name) for each in problem.parameters if not each.fixed and model]
    if fitted.per:
        if draws is not None:
            raise JobError("A fit with parameters for each group has no posterior. Leave the draws out.")
        of_groups = model.reordered(order) if isinstance(model, GroupErrorModel) else None
        return (yield from predict_groups(problem, *row_parameters(problem, fitted), accuracy, of_groups))
    evaluations = plain_evaluations(problem)
    space, found = evaluations.space, (yield from at_start(evaluations, accuracy, fitted.node_inputs))
    if model is None:
        return found.at_rows(), None
    if draws is None:
        return found.at_rows(), (yield from bands.linear_spread(evaluations, found, order, model))
    z, (low, high) = draws[:, [list(fitted.parameters).index(name) for name in space.names]], model.bounds[:, order]
    if (z < low).any() or (z > high).any() or (z[:, space.log] <= 0).any():
        raise JobError("Some draws lie outside the parameters' bounds. Give draws of this fit's posterior.")
    z[:, space.log] = np.log(z[:, space.log])
    return found.at_rows(), (yield from bands.drawn_spread(evaluations, found, z))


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


def _as_fitted(parameter: Parameter, fitted: Result, model: ErrorModel | None, free: list[str]) -> Parameter:
    """The job's own bounds and `log` may be absent, or have changed since."""
    name = parameter.name
    plain = Parameter(name, fitted.parameters[name], fixed=name not in free, format=parameter.format, per=parameter.per)
    if model is None or plain.fixed:
        return plain
    low, high = model.bounds[:, free.index(name)]
    return replace(plain, min=low, max=high, log=name in model.logged)
