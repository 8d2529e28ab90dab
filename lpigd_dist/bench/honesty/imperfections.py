"""The errors of a real simulator: an adaptive solver's jumps, and outputs that were printed or stored as float32.

They stay small beside the measurements' noise, so the exact model's optimum can still be found to the tolerance.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from lpigd_dist.bench.calls.case import Block, Case
from lpigd_dist.bench.honesty.choices import Choices
from lpigd_dist.bench.honesty.experiment import Readings
from lpigd_dist.bench.honesty.settings import Units
from lpigd_dist.calls import Array

# In standard errors: the most by which the solver's error can move the optimum, even if all rows err together.
LARGEST_SOLVER_SHIFT = 0.05
# The root mean square of the rounding, over the noise. Rows round independently, so each parameter moves by this.
LARGEST_ROUNDING = 0.01
# A gradient is about as large as its own scatter, so these digits are always enough.
GRADIENT_DIGITS = 5


def imperfect(choices: Choices, case: Case, experiment: Readings, units: Units) -> Case:
    assert case.near_optimum is not None
    oracle, values = case.oracle, case.oracle(case.lines, case.near_optimum)
    noise = units.y.factor * experiment.noise if case.is_simulator else values.std(axis=0)
    if experiment.loss != "bernoulli" and choices.chance(0.22):
        relative = choices.decades(0.003, 1) * LARGEST_SOLVER_SHIFT / float(np.linalg.norm(values / noise))
        choices.words.append(f"solver error {relative:.0e}")
        oracle = _with_jumps(choices, oracle, relative, experiment, units)
    if choices.chance(0.22):

        def is_harmless(rounding: Callable[[Array], Array]) -> bool:
            return bool(np.sqrt(np.mean(((rounding(values) - values) / noise) ** 2)) <= LARGEST_ROUNDING)

        fewest = next((digits for digits in range(4, 15) if is_harmless(partial(printed, digits=digits))), 15)
        digits = max(fewest, 0 if case.is_simulator else GRADIENT_DIGITS) + int(choices.rng.integers(3))
        single = is_harmless(_as_float32) and choices.chance(0.35)
        choices.words.append("float32" if single else f"{digits} digits")
        oracle = partial(_rounded, oracle, _as_float32 if single else partial(printed, digits=digits))
    return replace(case, oracle=oracle)


def printed(values: Array, digits: int) -> Array:
    """The values as they are read back after being printed with this many significant digits."""
    exponent = digits - 1 - np.floor(np.log10(np.maximum(abs(values), 1e-280)))
    power = 10.0 ** abs(exponent)
    return np.where(exponent >= 0, np.round(values * power) / power, np.round(values / power) * power)


def _as_float32(values: Array) -> Array:
    return values.astype(np.float32).astype(float)


def _rounded(oracle: Block, rounding: Callable[[Array], Array], x: Array, theta: Array) -> Array:
    return rounding(oracle(x, theta))


def _with_jumps(choices: Choices, oracle: Block, relative: float, experiment: Readings, units: Units) -> Block:
    """The error is constant while the solver takes the same steps, and jumps when x or theta changes their number."""
    rng, d = choices.rng, experiment.x.shape[1]
    stairs, low = choices.decades(30, 3e4), experiment.x.min(axis=0)
    along_x = rng.uniform(0.3, 1, d) / np.where(np.ptp(experiment.x, axis=0) > 0, np.ptp(experiment.x, axis=0), 1)
    along_theta = rng.uniform(-1, 1, len(experiment.truth))

    def with_error(x: Array, theta: Array) -> Array:
        # A sum over each row alone does not depend on the rows beside it, as a matrix product's rounding can.
        place = ((units.x.to_model(x[:, :d]) - low) * along_x).sum(axis=1)
        stiffness = np.arcsinh(units.theta.to_model(theta) / experiment.sizes) @ along_theta
        steps = np.floor(stairs * (place + stiffness * (1 + place) / 2))
        return oracle(x, theta) * (1 + relative * np.sin(steps**2))[:, None]

    return with_error
