"""The demo's simulator: a cooled batch reactor in which A turns into B, and B decays, giving off heat.

    a' = -k1 a,    b' = k1 a - k2 b,    T' = HEATING k1 a - COOLING (T - jacket)
    k_i = rate_i exp(-energy_i / R (1 / T - 1 / REFERENCE))

x is the jacket's temperature in K and the batch's time in minutes. The output is the yield b at that time.
"""

from typing import Any

import numpy as np
from scipy.integrate import odeint

from lpigd_dist.calls import Array

GAS_CONSTANT = 8.314e-3  # kJ / (mol K)
REFERENCE = 340.0  # K, where the rates are quoted
HEATING = 25.0  # K that turning all of A would add
COOLING = 0.4  # per minute
SOLVER_TOLERANCE = 1e-9  # far below the measurements' noise
STEPS = 60  # of `simulate_many`, whose error is then under a thousandth of that noise


def slopes(state: Any, _time: float, jacket: Any, theta: Array) -> tuple[Any, Any, Any]:
    a, b, temperature = state
    coldness = (1 / temperature - 1 / REFERENCE) / GAS_CONSTANT
    formed = theta[0] * np.exp(-theta[1] * coldness) * a
    decayed = theta[2] * np.exp(-theta[3] * coldness) * b
    return -formed, formed - decayed, HEATING * formed - COOLING * (temperature - jacket)


def simulate(x: Array, theta: Array) -> float:
    jacket, time = x
    states = odeint(slopes, [1, 0, jacket], [0, time], (jacket, theta), rtol=SOLVER_TOLERANCE, atol=SOLVER_TOLERANCE)
    return states[-1, 1]


def simulate_many(x: Array, theta: Array) -> Array:
    """All rows at once by classical Runge-Kutta, to make up measurements. The fit never uses it."""
    jacket, step = x[:, 0].copy(), x[:, 1] / STEPS
    state = np.array([np.ones(len(x)), np.zeros(len(x)), jacket])
    for _ in range(STEPS):
        first = np.array(slopes(state, 0, jacket, theta))
        second = np.array(slopes(state + step / 2 * first, 0, jacket, theta))
        third = np.array(slopes(state + step / 2 * second, 0, jacket, theta))
        fourth = np.array(slopes(state + step * third, 0, jacket, theta))
        state += step / 6 * (first + 2 * second + 2 * third + fourth)
    return state[1]
