"""Ordinary models from science and engineering, each in its field's own units.

A model maps inputs x (k, d) and parameters t (p,) to (k,) or (k, q). A smooth one also takes complex parameters,
which gives its exact derivatives.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.signal import lfilter

from lpigd_dist.bench.calls.case import Block
from lpigd_dist.calls import Array


@dataclass(frozen=True)
class InputRange:
    low: float
    high: float
    log: bool = False  # spread evenly over its decades
    zeros: float = 0.0  # the share of rows at which it is exactly 0


@dataclass(frozen=True)
class Coefficient:
    typical: float
    width: float | None = None  # for a centre or a frequency, which any user starts within about this of the truth
    position_on: int | None = None  # the input whose unit and offset it shares

    @property
    def size(self) -> float:
        return self.width or abs(self.typical)


@dataclass(frozen=True)
class Family:
    name: str
    model: Block
    inputs: tuple[InputRange, ...]
    coefficients: tuple[Coefficient, ...]
    response: Literal["real", "positive", "log odds"]
    kinked: bool
    driven: bool  # the inputs are the time and the signal of one run, and each output depends on the earlier ones


FAMILIES: list[Family] = []


def _family(
    inputs: list[InputRange],
    coefficients: list[Coefficient | float],
    response: Literal["real", "positive", "log odds"] = "positive",
    kinked: bool = False,
    driven: bool = False,
) -> Callable[[Block], Block]:
    def register(model: Block) -> Block:
        full = tuple(each if isinstance(each, Coefficient) else Coefficient(each) for each in coefficients)
        FAMILIES.append(Family(model.__name__, model, tuple(inputs), full, response, kinked, driven))
        return model

    return register


@_family([InputRange(60, 3600)], [5, 0.002, 1])
def decay(x: Array, t: Array) -> Array:
    return t[0] * np.exp(-t[1] * x[:, 0]) + t[2]


@_family([InputRange(0.05, 40)], [80, 0.9, 20, 0.08])
def two_lifetimes(x: Array, t: Array) -> Array:
    return t[0] * np.exp(-t[1] * x[:, 0]) + t[2] * np.exp(-t[3] * x[:, 0])


@_family([InputRange(0.5, 200, log=True), InputRange(0, 50)], [120, 15, 12])
def inhibited_enzyme(x: Array, t: Array) -> Array:
    return t[0] * x[:, 0] / (t[1] * (1 + x[:, 1] / t[2]) + x[:, 0])


@_family([InputRange(1e-3, 100, log=True)], [8, 90, 0.3, 1.4])
def dose_response(x: Array, t: Array) -> Array:
    return t[0] + t[1] / (1 + (t[2] / x[:, 0]) ** t[3])


@_family([InputRange(300, 600), InputRange(0.05, 5, log=True)], [2e6, 7000, 0.8])
def arrhenius(x: Array, t: Array) -> Array:
    return t[0] * np.exp(-t[1] / x[:, 0]) * x[:, 1] ** t[2]


@_family([InputRange(0.05, 0.75)], [1e-9, 1.7, 2e-8])
def diode(x: Array, t: Array) -> Array:
    return t[0] * np.expm1(x[:, 0] / (0.02585 * t[1])) + t[2] * x[:, 0]


@_family([InputRange(-100, 100)], [1.1, 0.4, Coefficient(3, 10, 0), 10])
def resonance(x: Array, t: Array) -> Array:
    return t[0] * (1 - t[1] / (1 + ((x[:, 0] - t[2]) / t[3]) ** 2))


@_family([InputRange(400, 700)], [30, 0.05, 200, Coefficient(540, 15, 0), 18])
def emission_line(x: Array, t: Array) -> Array:
    return t[0] + t[1] * (x[:, 0] - 400) + t[2] * np.exp(-0.5 * ((x[:, 0] - t[3]) / t[4]) ** 2)


@_family([InputRange(0, 2)], [0.03, 1.1, Coefficient(14, 0.8), Coefficient(0.5, 0.6)], "real")
def ringdown(x: Array, t: Array) -> Array:
    return t[0] * np.exp(-t[1] * x[:, 0]) * np.cos(t[2] * x[:, 0] + t[3])


@_family([InputRange(0, 120)], [4000, 0.09, Coefficient(55, 15, 0)])
def logistic_growth(x: Array, t: Array) -> Array:
    return t[0] / (1 + np.exp(-t[1] * (x[:, 0] - t[2])))


@_family([InputRange(3e3, 1e6, log=True), InputRange(0.7, 100, log=True)], [0.023, Coefficient(0.8, 0.2), 0.4])
def heat_transfer(x: Array, t: Array) -> Array:
    return t[0] * x[:, 0] ** t[1] * x[:, 1] ** t[2]


@_family([InputRange(275, 450)], [Coefficient(11.7, 1), 3800, Coefficient(-46, 20)])
def vapour_pressure(x: Array, t: Array) -> Array:
    return np.exp(t[0] - t[1] / (x[:, 0] + t[2]))


@_family([InputRange(0.5, 20), InputRange(250, 600)], [0.36, 0.028], "real")
def real_gas(x: Array, t: Array) -> Array:
    return 8.314e-3 * x[:, 1] / (1 / x[:, 0] - t[1] / 2) - t[0] * x[:, 0] ** 2


@_family([InputRange(0.01, 0.4), InputRange(1e-3, 1e3, log=True), InputRange(0, 0.6)], [350, 600, 0.4, 0.02, 1.1])
def flow_stress(x: Array, t: Array) -> Array:
    return (t[0] + t[1] * x[:, 0] ** t[2]) * (1 + t[3] * np.log(x[:, 1])) * (1 - (x[:, 2] + 0.01) ** t[4])


@_family([InputRange(200, 2000), InputRange(-150, 150), InputRange(0, 30), InputRange(1, 8)], [5e4, 0.15, 0.08, 0.3])
def plume(x: Array, t: Array) -> Array:
    across, up = t[1] * x[:, 0], t[2] * x[:, 0]
    shape = np.exp(-0.5 * ((x[:, 1] / across) ** 2 + ((x[:, 2] - 25) / up) ** 2))
    return t[0] * shape / (across * up * x[:, 3]) + t[3]


@_family([InputRange(0.25, 24), InputRange(100, 600), InputRange(50, 110)], [1.5, 0.1, 0.45])
def oral_dose(x: Array, t: Array) -> Array:
    rise_and_fall = np.exp(-t[1] * x[:, 0]) - np.exp(-(t[0] + t[1]) * x[:, 0])
    return x[:, 1] / (t[2] * x[:, 2]) * (1 + t[1] / t[0]) * rise_and_fall


@_family([InputRange(1e-4, 0.01)], [2e5, 450, 1.5e4], kinked=True)
def yielding_steel(x: Array, t: Array) -> Array:
    return np.minimum(t[0] * x[:, 0], t[1] + t[2] * x[:, 0])


@_family([InputRange(-10, 30), InputRange(0, 12)], [40, 6, Coefficient(15, 4, 0), 0.05], kinked=True)
def heating_demand(x: Array, t: Array) -> Array:
    return t[0] + t[1] * np.maximum(t[2] - x[:, 0], 0) * (1 + t[3] * x[:, 1])


@_family([InputRange(20, 1100, zeros=0.55), InputRange(-5, 45)], [5, 0.004, 3500], "real", kinked=True)
def clipped_inverter(x: Array, t: Array) -> Array:
    return np.minimum(t[0] * x[:, 0] * (1 - t[1] * (x[:, 1] + 0.03 * x[:, 0] - 25)), t[2])


@_family([InputRange(20, 1800), InputRange(80, 1000)], [60, 600, 0.06, 1.5], "real", kinked=True)
def photosynthesis(x: Array, t: Array) -> Array:
    return np.minimum(t[0] * x[:, 1] / (x[:, 1] + t[1]), t[2] * x[:, 0] / (1 + x[:, 0] / 900)) - t[3]


@_family([InputRange(2, 300), InputRange(290, 330)], [2, 0.03, 0.008, 4000])
def reaction_chain(x: Array, t: Array) -> Array:
    first = t[1] * np.exp(t[3] * (1 / 310 - 1 / x[:, 1])) * x[:, 0]
    second = t[2] * x[:, 0]
    left, middle = np.exp(-first), first * (np.exp(-second) - np.exp(-first)) / (first - second)
    return np.column_stack([t[0] * share for share in (left, middle, 1 - left - middle)])


@_family([InputRange(1, 1e5, log=True)], [20, 250, 2e-5, 120])
def impedance(x: Array, t: Array) -> Array:
    turn, diffusion = x[:, 0] * t[1] * t[2], t[3] / np.sqrt(x[:, 0])
    return np.column_stack([t[0] + t[1] / (1 + turn**2) + diffusion, t[1] * turn / (1 + turn**2) + diffusion])


@_family([InputRange(0, 90)], [0.8, 0.05, 0.5, 25, 0.04])
def changing_spectrum(x: Array, t: Array) -> Array:
    """Twenty channels of a spectrometer, while one dye turns into another."""
    channels, left = np.linspace(-60, 60, 20), np.exp(-t[1] * x[:, :1])
    before, after = (np.exp(-0.5 * ((channels - centre) / t[3]) ** 2) for centre in (-20, 25))
    return t[0] * left * before + t[2] * (1 - left) * after + t[4]


@_family([InputRange(0, 1100)], [2.0, 2.4, 3.1, 2.8, 2.2, 1.9, 2.5, 3.3, 3.6, 3.0, 2.7, 3.2])
def layered_ground(x: Array, t: Array) -> Array:
    """A sounding averages twelve layers. With priors, the rows may be hardly more than the parameters."""
    kernel = np.exp(-0.5 * ((x[:, :1] - 100 * np.arange(12)) / 70) ** 2)
    return kernel.sum(axis=1) / (kernel @ (1 / t))


@_family([InputRange(0, 1000), InputRange(0.1, 40, log=True, zeros=0.6)], [0.4, 2.5, 0.25, 30, 0.3], driven=True)
def catchment(x: Array, t: Array) -> Array:
    """Rain drains through a quick and a slow reservoir, one row a day."""
    quick, slow = (lfilter([1 - kept], [1, -kept], x[:, 1]) for kept in np.exp(-1 / t[[1, 3]]))
    return t[0] * quick + t[2] * slow + t[4]


@_family([InputRange(20, 80), InputRange(90, 190), InputRange(15, 40)], [-7, 0.05, 0.02, 0.06], "log odds")
def disease_risk(x: Array, t: Array) -> Array:
    return t[0] + x @ t[1:]


@_family([InputRange(0.1, 100, log=True), InputRange(1, 96, log=True)], [1.3, 20, 0.6], "log odds")
def toxicity(x: Array, t: Array) -> Array:
    return t[0] * np.log(x[:, 0] * x[:, 1] ** t[2] / t[1])
