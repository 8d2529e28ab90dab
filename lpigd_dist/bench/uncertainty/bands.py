"""How often a prediction's bands hold the true value and a new measurement, over repeated data."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lpigd_dist.bench.calls.case import Counter
from lpigd_dist.bench.coverage import SCENARIOS
from lpigd_dist.bench.table import text_table
from lpigd_dist.bench.uncertainty.contest import at_answer
from lpigd_dist.calls import drive
from lpigd_dist.solver.inference.predict import at_start, plain_evaluations
from lpigd_dist.solver.uncertainty.bands import linear_spread, measurement_band

# These scenarios of `lpigd bench coverage` have the same rows in every data set.
NAMES = ("independent", "few_rows", "20_groups", "unequal", "serial_0.8_2000", "log_parameter", "poisson", "huber")


@dataclass(frozen=True)
class Cover:
    scenario: str
    repeats: int
    model: float  # the share of rows and data sets
    model_error: float  # its sampling error
    measurement: float


def repeat(scenario: str, seed: int) -> tuple[float, float]:
    case, later = (SCENARIOS[scenario](np.random.default_rng([seed, each])) for each in range(2))
    problem, found = at_answer(case, counter := Counter(case))
    model, evaluations = found.error_model, plain_evaluations(problem)
    assert model and case.near_optimum is not None
    values = drive(at_start(evaluations, np.array([0.01 * found.rmse["level"]]), found.nodes), counter.answer)
    spread = drive(linear_spread(evaluations, values, model.robust, model), counter.answer)
    low, high = measurement_band(values.at_rows(), spread, model.sigma[1], model)
    truth, y = case.oracle(problem.x, case.near_optimum)[:, None], later.problem.y
    return float(np.mean((spread.low <= truth) & (truth <= spread.high))), float(np.mean((low <= y) & (y <= high)))  # type: ignore[operator]


def tally(scenario: str, shares: Sequence[tuple[float, float]]) -> Cover:
    model, measurement = np.transpose(shares)
    return Cover(scenario, len(shares), model.mean(), model.std() / np.sqrt(len(shares)), measurement.mean())


def table(results: Sequence[Cover]) -> str:
    lines = ((c.scenario, c.repeats, 100 * c.model, 100 * c.model_error, 100 * c.measurement) for c in results)
    return text_table("bands|data sets|model's value %|±|new measurement %", lines)
