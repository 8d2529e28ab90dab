"""From what the oracle returns to the numbers that are interpolated, and back."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from lpigd_dist.calls import Array, Mask
from lpigd_dist.solver.losses.terms import Loss
from lpigd_dist.solver.space import Space
from lpigd_dist.solver.tuning import TUNING


class Reading(Protocol):
    def refuses(self, raw: Array) -> Mask:
        """Which of these returned numbers cannot be used."""

    def read(self, raw: Array, z: Array) -> Array: ...


@dataclass(frozen=True)
class GradientReading:
    """A gradient oracle answers for every parameter in natural units, and the search wants its gradient in z."""

    space: Space

    def refuses(self, raw: Array) -> Mask:
        return np.zeros(raw.shape, bool)

    def read(self, raw: Array, z: Array) -> Array:
        return raw[:, self.space.moving] * self.space.stretch(z)


@dataclass(frozen=True)
class OutputLink:
    """A simulator's outputs go through the job's transform, and then through the loss's link."""

    loss: Loss
    logged: Mask  # (q,)
    rooted: Mask  # (q,)
    knee: Array  # (q,): where this is not 0, η = asinh(f / knee), which is a logarithm for values far above it.

    @classmethod
    def of(cls, loss: Loss, transform: tuple[str, ...], outputs: int) -> "OutputLink":
        names = np.array(transform or ["none"] * outputs)
        return cls(loss, names == "log", names == "sqrt", np.zeros(outputs))

    def stabilised(self, y: Array, sigma: Array | None) -> "OutputLink":
        """Where sigma grows with the value over decades, an error in the logarithm matters equally everywhere."""
        if sigma is None or len(sigma) == 1 or self.loss.scale_from == "nothing":
            return self
        knee = np.zeros(len(self.knee))
        for j in np.flatnonzero(~self.logged & ~self.rooted):
            size, own = np.abs(y[~np.isnan(y[:, j]), j]), sigma[~np.isnan(y[:, j]), j]
            bend = np.quantile(own, 0.01) * np.median(size / own) + 1e-300
            logs = np.log(own), np.log(own) - np.log(np.hypot(size, bend))
            before, after = (np.subtract(*np.quantile(each, [0.95, 0.05])) for each in logs)
            knee[j] = bend if before > after + np.log(TUNING.stabilised_ratio) else 0.0
        return replace(self, knee=knee)

    def refuses(self, raw: Array) -> Mask:
        low, high = self.loss.domain
        return (raw < low) | (raw > high) | (self.logged & (raw <= 0)) | (self.rooted & (raw < 0))

    def read(self, raw: Array, z: Array) -> Array:
        return self.linked(self.transformed(raw))[0]

    def linked(self, transformed: Array) -> tuple[Array, Array]:
        """η and its derivative in the transformed output."""
        (eta, rate), knee = self.loss.link(transformed), np.where(self.knee > 0, self.knee, 1.0)
        if not self.knee.any():
            return eta, rate
        return np.where(self.knee > 0, np.arcsinh(eta / knee), eta), np.where(
            self.knee > 0, 1 / np.hypot(eta, knee), rate
        )

    def unbent(self, eta: Array) -> tuple[Array, Array | float]:
        """The number that the loss takes, and its derivative in η. A wild interpolant must not overflow it."""
        if not self.knee.any():
            return eta, 1.0
        bent = np.clip(eta * (self.knee > 0), -100.0, 100.0)
        return np.where(self.knee > 0, self.knee * np.sinh(bent), eta), np.where(
            self.knee > 0, self.knee * np.cosh(bent), 1.0
        )

    def transformed(self, f: Array) -> Array:
        f = f.copy()
        f[:, self.logged], f[:, self.rooted] = np.log(f[:, self.logged]), np.sqrt(f[:, self.rooted])
        return f

    def rate(self, f: Array) -> Array:
        """dη/df."""
        inner = self.transformed(f)
        slowness = np.select([self.logged, self.rooted], [f, np.maximum(2 * inner, 1e-150)], 1.0)
        return self.linked(inner)[1] / slowness

    def outputs(self, eta: Array) -> Array:
        f = self.loss.unlink(self.unbent(eta)[0]).copy()
        f[:, self.logged], f[:, self.rooted] = np.exp(f[:, self.logged]), f[:, self.rooted] ** 2
        return f
