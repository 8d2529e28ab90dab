"""A battery cell driven by a measured current: a resistor and one RC pair. Put your own simulator here."""

import math

import numpy as np


def simulate(x: np.ndarray, theta: np.ndarray, along: np.ndarray) -> list[float]:
    """`along` holds the time and the current in each row of one test. Return the voltage in each."""
    (temperature,) = x
    capacity, resistance, polarisation, relaxation_time = theta
    ohmic = resistance * math.exp(0.02 * (25 - temperature))
    charge, lag, voltages = 1.0, 0.0, []
    for (time, current), next_time in zip(along, [*along[1:, 0], along[-1, 0]], strict=True):
        voltages.append(3.2 + 0.6 * charge + 0.4 * charge**2 - ohmic * current - lag)
        charge -= current * (next_time - time) / (3600 * capacity)
        lag += (polarisation * current - lag) * -math.expm1((time - next_time) / relaxation_time)
    return voltages
