"""Generated problems in which one run of the simulator gives every observation, so no row can be saved."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.random import Generator
from scipy.integrate import odeint
from scipy.linalg import eigh_tridiagonal
from scipy.signal import lfilter
from scipy.special import expit

from lpigd_dist.bench.calls.builders import simulator_case
from lpigd_dist.bench.calls.case import Block, Case
from lpigd_dist.calls import Array

# Each parameter starts up to this factor from the truth, and is bounded at the second factor.
START_FACTOR, BOUND_FACTOR = 2.0, 30.0


def _one_run(
    rng: Generator, along: Array, model: Block, truth: Sequence[float], noise: float | Array, off: float = START_FACTOR
) -> Case:
    """The model takes the whole run's times and signals. Every parameter is positive and searched in logarithms."""
    spans = [(true, true * off ** rng.uniform(-1, 1), true / BOUND_FACTOR, true * BOUND_FACTOR) for true in truth]
    case = simulator_case(rng, along, model, spans, noise)
    parameters = tuple(replace(parameter, log=True) for parameter in case.problem.parameters)
    return replace(case, problem=replace(case.problem, x=along[:, :0], inputs=(), along=along, parameters=parameters))


def _integrated(change: Callable[[Array, float], Sequence[float]], first: Sequence[float], times: Array) -> Array:
    return odeint(change, first, np.append(0, times), rtol=1e-9, atol=1e-12, mxstep=20_000)[1:]


def epidemic(rng: Generator) -> Case:
    """Daily cases of an outbreak that a lockdown slows, from an adaptive solver. The rates are strongly correlated."""

    def model(x: Array, t: Array) -> Array:
        spread, recovery, cut, seeded, reported = t

        def change(shares: Array, day: float) -> list[float]:
            healthy, exposed, ill = shares
            caught = spread * healthy * ill / (1 + cut * expit((day - 45) / 3))
            return [-caught, caught - exposed / 4, exposed / 4 - recovery * ill]

        return np.log(reported * _integrated(change, [1, seeded, 0], x[:, 0])[:, 1])

    return _one_run(rng, np.arange(1.0, 151)[:, None], model, [0.55, 0.2, 0.8, 1e-4, 2e4], 0.05, 1.5)


def predator_and_prey(rng: Generator) -> Case:
    """Two populations over three cycles. A wrong period puts the later cycles out of step."""

    def model(x: Array, t: Array) -> Array:
        def change(logs: Array, year: float) -> list[float]:
            return [t[0] - t[1] * np.exp(logs[1]), t[2] * np.exp(logs[0]) - t[3]]

        return _integrated(change, np.log(t[4:]).tolist(), x[:, 0])

    years = np.linspace(0.5, 30, 60)[:, None]
    return _one_run(rng, years, model, [0.55, 0.028, 0.024, 0.8, 33, 6], np.array([0.1, 0.15]), 1.25)


def snowmelt(rng: Generator) -> Case:
    """Three years of a mountain river, driven by measured weather. The day on which the snow runs out is a kink."""

    def model(x: Array, t: Array) -> Array:
        melt_rate, rain_above, quick_share, quick_days, slow_share, slow_days = t
        rain = x[:, 1] * expit(x[:, 2] - rain_above)
        unlimited = np.cumsum(x[:, 1] - rain - melt_rate * np.maximum(x[:, 2], 0))
        snow = unlimited - np.minimum(np.minimum.accumulate(unlimited), 0)
        water = x[:, 1] - np.diff(snow, prepend=0)
        quick, slow = (
            lfilter([1 - kept], [1, -kept], water) for kept in np.exp(-1 / np.array([quick_days, slow_days]))
        )
        return quick_share * quick + slow_share * slow

    days = np.arange(1095.0)
    weather = rng.exponential(9, 1095) * (rng.random(1095) < 0.4), rng.normal(3 - 10 * np.cos(days / 58.1), 3)
    return _one_run(rng, np.column_stack([days, *weather]), model, [3, 1.5, 0.35, 3, 0.45, 40], 0.3)


def layered_wall(rng: Generator) -> Case:
    """Heat soaks through twenty layers past ten thermometers. Each layer has its own conductivity."""

    def model(x: Array, t: Array) -> Array:
        links = np.repeat(t, 2)
        rates, modes = eigh_tridiagonal(links + np.append(links[1:], 0.5), -links[1:])
        return (-np.expm1(-x[:, :1] * rates) / rates * links[0] * modes[0]) @ modes[1::4].T

    truth = np.exp(0.6 * np.sin(np.arange(20) / 2))
    return _one_run(rng, np.geomspace(0.5, 2000, 80)[:, None], model, truth.tolist(), np.full(10, 2e-4))


PROBLEMS = epidemic, predator_and_prey, snowmelt, layered_wall
