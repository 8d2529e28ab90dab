"""The space that is searched: z holds the parameters that are not fixed, in logarithms where the job says so."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lpigd_dist.calls import Array, Mask
from lpigd_dist.solver.problem import Parameter


class Space:
    def __init__(self, parameters: Sequence[Parameter], prior_covariance: Array | None = None) -> None:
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
        self.has_prior = np.array([prior is not None for prior in priors], bool)
        self.prior_sd = np.array([prior.sd if prior else np.inf for prior in priors])
        self._correlated, self._decorrelate = np.zeros(len(priors), bool), np.zeros((0, 0))
        if prior_covariance is not None:
            self._correlated = np.diag(prior_covariance)[self.moving] > 0
            chosen, sd = self.moving[self._correlated], self.prior_sd[self._correlated]
            correlation = prior_covariance[np.ix_(chosen, chosen)] / np.outer(sd, sd)
            self._decorrelate = np.linalg.inv(np.linalg.cholesky(correlation))
        self.prior_mean = self._searched(np.array([prior.mean if prior else 1.0 for prior in priors]))

    def __len__(self) -> int:
        return len(self.moving)

    def theta(self, z: Array) -> Array:
        """Every parameter, in natural units and within its bounds."""
        theta = self._all.copy()
        natural = np.where(z <= self.low, self._limits[0], np.where(z >= self.high, self._limits[1], self._natural(z)))
        theta[self.moving] = np.where(z == self._given, theta[self.moving], np.clip(natural, *self._limits))
        return theta

    def find(self, theta: Array) -> Array | None:
        """The z of this theta. None if it is outside the bounds, or differs in a fixed parameter."""
        z = self._searched(theta[self.moving])
        inside = np.isfinite(z).all() and (z >= self.low).all() and (z <= self.high).all()
        return z if inside and not np.delete(theta != self._all, self.moving).any() else None

    def stretch(self, z: Array) -> Array:
        """d theta / d z."""
        return np.where(self.log, self._natural(z), 1.0)

    def room(self, z: Array) -> Array:
        """The longest move that each parameter can make, signed toward its farther bound."""
        return np.where(self.high - z >= z - self.low, self.high - z, self.low - z)

    @cached_property
    def prior_rows(self) -> Array:
        """(priors, p): the priors as measurements. Their loss is |prior_rows (z - prior_mean)|² / 2."""
        rows = np.eye(len(self))
        rows[np.ix_(self._correlated, self._correlated)] = self._decorrelate
        return (rows / self.prior_sd)[self.has_prior]

    def prior_gradient(self, z: Array) -> Array:
        """It forms no p × p matrix, since a gradient oracle may have very many parameters."""
        pull = (z - self.prior_mean) / self.prior_sd
        pull[self._correlated] = self._decorrelate.T @ (self._decorrelate @ pull[self._correlated])
        return pull / self.prior_sd

    def free(self, z: Array) -> Mask:
        return (z > self.low) & (z < self.high)

    def named(self, chosen: Mask) -> tuple[str, ...]:
        return tuple(self.names[index] for index in np.flatnonzero(chosen))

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
        return np.maximum(np.maximum(quanta / self.stretch(z), np.spacing(np.abs(z))), 1e-120)

    def _natural(self, z: Array) -> Array:
        return np.where(self.log, np.exp(np.clip(z, -700, 700) * self.log), z)

    def _searched(self, natural: Array) -> Array:
        with np.errstate(divide="ignore"):
            return np.where(self.log, np.log(np.maximum(natural, 0.0)), natural)


@dataclass(frozen=True)
class ParameterSizes:
    """For each parameter, a change in z that is large.

    It begins as the parameter's own value. Where the response shows that the value says nothing, as for a date or a
    start of 0, `least` is the measured size and `origin` is where it was measured.
    """

    space: Space
    least: Array
    origin: Array

    @classmethod
    def of(cls, space: Space, z: Array) -> "ParameterSizes":
        """A prior tells the size better than the value does, if that is 0 or far short of the prior's mean."""
        own = np.where(space.log | (z == 0), 1.0, np.abs(z))
        told = np.where(
            z == 0, space.prior_sd, np.clip(np.abs(space.prior_mean - z), own, np.maximum(space.prior_sd, own))
        )
        return cls(space, np.where(space.has_prior & ~space.log, told, own), np.zeros(len(z)))

    def at(self, z: Array) -> Array:
        return np.minimum(
            np.maximum(self.least, np.abs(z - self.origin) * ~self.space.log), self.space.high - self.space.low
        )

    def measured(self, which: Mask, sizes: Array, z: Array) -> "ParameterSizes":
        return ParameterSizes(self.space, np.where(which, sizes, self.least), np.where(which, z, self.origin))
