"""Logistic regression of a part's failure on its load and age. Put your own gradient here."""

import numpy as np


def gradient(x: np.ndarray, theta: np.ndarray) -> np.ndarray:
    """The gradient in `theta` of one row's loss. Both arrays are in job.toml's order."""
    load, age, failed = x
    features = np.array([1.0, load, age])
    chance = 0.5 + 0.5 * np.tanh(0.5 * features @ theta)
    return (chance - failed) * features
