"""The space that is searched: z holds the parameters that are not fixed, in logarithms where the job says so."""

from collections.abc import Sequence

import numpy as np

from lpigd_dist.calls import Array, Mask
from lpigd_dist.solver.problem import Parameter


class Space:
    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self.moving = np.flatnonzero([not parameter.fixed for parameter in parameters])
        self._all = np.array([parameter.start for parameter in parameters], float)
        moving = [parameter for parameter in parameters if not parameter.fixed]
        self.names = tuple(parameter.name for parameter in moving)
        self.log = np.array([parameter.log for parameter in moving], bool)
        self._limits = np.array([[parameter.min, parameter.max] for parameter in moving], float).reshape(-1, 2).T
        self._formats = [(index, parameter.format) for index, parameter in enumerate(moving) if parameter.format]
        self.low, self.high = map(self._searched, self._limits)
        self._given = self._searched(self._all[self.moving])
        self.start = self.snapped(self._given)
        priors = [parameter.prior for parameter in moving]
        self.prior_root = np.array([1 / prior.sd if prior else 0.0 for prior in priors])
        self.prior_mean = self._searched(np.array([prior.mean if prior else 1.0 for prior in priors]))

    def __len__(self) -> int:
        return len(self.moving)

    def theta(self, z: Array) -> Array:
        """Every parameter, in natural units and within its bounds."""
        theta = self._all.copy()
        natural = np.where(z <= self.low, self._limits[0], np.where(z >= self.high, self._limits[1], self._natural(z)))
        theta[self.moving] = np.where(z == self._given, theta[self.moving], np.clip(natural, *self._limits))
        return theta

    def stretch(self, z: Array) -> Array:
        """d theta / d z."""
        return np.where(self.log, self._natural(z), 1.0)

    def sizes(self, z: Array) -> Array:
        """A change that is large for each parameter, as far as its value and bounds tell."""
        guess = np.where(self.start == 0, 1.0, np.abs(self.start))
        return np.minimum(np.where(self.log, 1.0, np.maximum(np.abs(z), guess)), self.high - self.low)

    def held(self, z: Array, gradient: Array) -> Mask:
        """The parameters that this gradient presses against a bound."""
        return ((z <= self.low) & (gradient > 0)) | ((z >= self.high) & (gradient < 0))

    def snapped(self, z: Array) -> Array:
        """The nearest point within the bounds that the oracle sees unrounded."""
        z = np.clip(z, self.low, self.high)
        if not self._formats:
            return z
        natural, quanta = self._natural(z), self.quanta(z) * self.stretch(z)
        for index, spec in self._formats:
            low, high = self._limits[:, index]
            value = float(format(natural[index], spec))
            inward = quanta[index] * ((value < low or (self.log[index] and value <= 0)) * 1 - (value > high) * 1)
            z[index] = self._searched(np.full(len(z), float(format(value + inward, spec))))[index]
        return np.clip(z, self.low, self.high)

    def quanta(self, z: Array) -> Array:
        """The least change in z that the oracle can see."""
        natural = self._natural(z)
        quanta = np.spacing(np.abs(natural))
        for index, spec in self._formats:
            mantissa, _, exponent = format(natural[index], "#" + spec.lstrip("#")).lower().partition("e")
            quanta[index] = 10.0 ** (int(exponent or 0) - len(mantissa.partition(".")[2]))
        return np.maximum(quanta / self.stretch(z), np.spacing(np.abs(z)))

    def _natural(self, z: Array) -> Array:
        return np.where(self.log, np.exp(np.clip(z, -700, 700) * self.log), z)

    def _searched(self, natural: Array) -> Array:
        with np.errstate(divide="ignore"):
            return np.where(self.log, np.log(np.maximum(natural, 0.0)), natural)
