"""How often a prediction's bands hold the true value and a new measurement, over repeated data."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from lpigd_dist.bench.calls.case import Case, Counter
from lpigd_dist.bench.coverage import NOISE, SCENARIOS
from lpigd_dist.bench.table import text_table
from lpigd_dist.bench.uncertainty.contest import at_answer
from lpigd_dist.calls import Array, drive
from lpigd_dist.solver.inference.error_model import ErrorModel
from lpigd_dist.solver.inference.predict import at_start, plain_evaluations
from lpigd_dist.solver.problem import Grouping, Parameter, Problem
from lpigd_dist.solver.uncertainty.bands import Spread, linear_spread, measurement_band
from lpigd_dist.solver.uncertainty.group_bands import predict_groups
from lpigd_dist.solver.uncertainty.group_errors import NEW, GroupErrorModel

# These scenarios of `lpigd bench coverage` have the same rows in every data set.
PLAIN = ("independent", "few_rows", "20_groups", "unequal", "serial_0.8_2000", "log_parameter", "poisson", "huber")
# In these, parameters have a value for each group: whether those are random, and whether the predicted groups are new.
WITH_GROUPS = {"per": (False, False), "per_new": (False, True), "random": (True, False), "random_new": (True, True)}
NAMES = (*PLAIN, *WITH_GROUPS)
GROUPS, TRUTH = 20, np.array([2.0, 1.3, 0.5])


@dataclass(frozen=True)
class Cover:
    scenario: str
    repeats: int
    model: float  # the share of rows and data sets
    model_error: float  # its sampling error
    measurement: float


def repeat(scenario: str, seed: int) -> tuple[float, float]:
    if scenario in WITH_GROUPS:
        return _with_groups(*WITH_GROUPS[scenario], np.random.default_rng(seed))
    case, later = (SCENARIOS[scenario](np.random.default_rng([seed, each])) for each in range(2))
    problem, found = at_answer(case, counter := Counter(case))
    model, evaluations = found.error_model, plain_evaluations(problem)
    assert model and case.near_optimum is not None and later.problem.y is not None
    values = drive(at_start(evaluations, np.array([0.01 * found.rmse["level"]]), found.nodes), counter.answer)
    spread = drive(linear_spread(evaluations, values, list(range(len(model.robust))), model), counter.answer)
    return _shares(values.at_rows(), spread, model, case.oracle(problem.x, case.near_optimum), later.problem.y[:, 0])


def _with_groups(is_random: bool, is_new: bool, rng: Generator) -> tuple[float, float]:
    """Each group decays from its own height at its own rate. The bands are for the fit's groups, or for new ones."""
    decay = SCENARIOS["few_rows"](rng).oracle
    codes, x = np.repeat(np.arange(GROUPS), 8), np.tile(np.linspace(0, 4, 8), GROUPS)[:, None]
    fitted, new = (TRUTH * rng.lognormal(0, [0.25, 0.25, 0], (GROUPS, 3))[codes] for _ in range(2))
    own = (Parameter(name, 1.5, log=True, per="unit", random=is_random) for name in ("height", "rate"))
    y, units = rng.normal(decay(x, fitted.T), NOISE)[:, None], Grouping("unit", tuple(map(str, range(GROUPS))), codes)
    case = Case("", Problem(x, (*own, Parameter("floor", 0.7)), ("time",), ("level",), y, groupings=(units,)), decay)
    problem, found = at_answer(case, counter := Counter(case))
    model = found.error_model
    assert isinstance(model, GroupErrorModel)
    thetas, places = np.tile(found.theta, (len(x), 1)), np.outer(codes * 0 + NEW if is_new else codes, [1, 1, 0])
    for j, each in enumerate(() if is_new else found.per):
        thetas[:, j] = each.values[codes]
    accuracy, truth = np.array([0.01 * found.rmse["level"]]), decay(x, (new if is_new else fitted).T)
    values, spread = drive(predict_groups(problem, thetas, places, accuracy, model), counter.answer)
    assert spread
    return _shares(values, spread, model, truth, rng.normal(truth, NOISE))


def _shares(values: Array, spread: Spread, model: ErrorModel, truth: Array, y: Array) -> tuple[float, float]:
    bands = (spread.low, spread.high, truth), (*measurement_band(values, spread, model.sigma[1], model), y)
    of_model, of_measurement = (np.mean((low[:, 0] <= each) & (each <= high[:, 0])) for low, high, each in bands)
    return float(of_model), float(of_measurement)


def tally(scenario: str, shares: Sequence[tuple[float, float]]) -> Cover:
    model, measurement = np.transpose(shares)
    return Cover(scenario, len(shares), model.mean(), model.std() / np.sqrt(len(shares)), measurement.mean())


def table(results: Sequence[Cover]) -> str:
    lines = ((c.scenario, c.repeats, 100 * c.model, 100 * c.model_error, 100 * c.measurement) for c in results)
    return text_table("bands|data sets|model's value %|±|new measurement %", lines)
