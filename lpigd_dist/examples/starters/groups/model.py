"""A drug's concentration after one tablet. Put your own simulator here; it need not know of the groups."""

import numpy as np

DOSE = 300.0  # mg


def simulate(x: np.ndarray, theta: np.ndarray) -> float:
    """`theta` holds the values of the row's own subject, in job.toml's order."""
    (time,), (absorption, volume, clearance) = x, theta
    elimination = clearance / volume
    curve = (np.exp(-elimination * time) - np.exp(-absorption * time)) / (absorption - elimination)
    return DOSE / volume * absorption * curve
