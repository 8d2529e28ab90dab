"""An enzyme's reaction rate. Put your own simulator here; code outside the function runs once in each worker."""

import numpy as np

GAS_CONSTANT = 8.314e-3  # kJ/(mol K)


def simulate(x: np.ndarray, theta: np.ndarray) -> float:
    """`x` is one row's inputs and `theta` the parameters, both in job.toml's order. Return a number for each output."""
    substrate, temperature = x
    top_rate, half_saturation, activation_energy = theta
    warming = np.exp(activation_energy / GAS_CONSTANT * (1 / 298.15 - 1 / (temperature + 273.15)))
    return top_rate * warming * substrate / (half_saturation + substrate)
