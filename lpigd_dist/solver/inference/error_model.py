"""What a simulator's fit keeps of its errors, so that bands, profiles and posteriors need not find them again."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from lpigd_dist.calls import Array
from lpigd_dist.solver.problem import Problem, Solution
from lpigd_dist.solver.surrogate.sites import MIXER


@dataclass(frozen=True)
class ErrorModel:
    """Parameters are on the searched scale, without the fixed ones, and none is held at a bound."""

    information: Array  # (r, p): R, where RᵀR is the inverse of the plain covariance.
    robust: Array  # (p, r): a root of the robust covariance.
    freedom: float  # These are its degrees of freedom.
    widening: Array  # (p,): each interval over the plain one where the robust errors lead, and otherwise all 1.
    scale: Array  # (q,): the noise in units of sigma, as the fit weighs it.
    dispersion: float  # The loss at that scale has to be divided by this, which matters for Huber's.
    leverage: Array  # (q,): each output's part of the effective number of parameters.
    noise: Array  # (q,): the standard deviation that gives a new measurement its band, in units of sigma.
    noise_freedom: Array  # (q,)
    sigma: Array  # (2, q): how much sigma varies among the rows, and its root mean square.
    ranges: Array  # (2, inputs + along): the least and largest values of the rows.
    logged: tuple[str, ...]  # These parameters are searched in logarithms.
    bounds: Array  # (2, p), in natural units.
    loss: str
    transform: tuple[str, ...]
    measurements: str  # This is a digest of the measured outputs.
    conditions: str  # This is a digest of the inputs and sigma.

    def to_dict(self) -> dict[str, Any]:
        """For JSON, which has no infinity: an absent bound is None."""
        values = ((each.name, getattr(self, each.name)) for each in fields(self))
        return {name: _plain(value) for name, value in values}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "ErrorModel":
        values = {each.name: stored[each.name] for each in fields(cls)}
        values |= {each.name: np.array(values[each.name], float) for each in fields(cls) if each.type == Array}
        values |= {name: tuple(values[name]) for name in ("logged", "transform")}
        values["bounds"] = np.where(np.isnan(values["bounds"]), [[-np.inf], [np.inf]], values["bounds"])
        return cls(**values)


@dataclass(frozen=True)
class SimulatorSolution(Solution):
    """A solution with a likelihood."""

    log_likelihood_error: float | None = None
    aic: float | None = None
    bic: float | None = None
    error_model: ErrorModel | None = None


def digests(problem: Problem) -> tuple[str, str]:
    """Of the measurements, and of the conditions under which they were made. The order of the rows plays no part."""
    if problem.population:
        return problem.population.digests
    assert problem.y is not None
    measured = problem.y if problem.censored is None else np.r_[problem.y, np.where(problem.censored, 1.0, np.nan)]
    return _digest(measured), _digest(problem.x, problem.along, problem.sigma)


def _digest(*arrays: Array | None) -> str:
    total = 0
    for array in (each for each in arrays if each is not None):
        bits = (array[~np.isnan(array)].astype(float) + 0.0).view(np.uint64) + MIXER
        for _ in range(2):
            bits = (bits ^ (bits >> np.uint64(32))) * MIXER
        total += int(bits.sum())
    return f"{total % 2**64:016x}"


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return np.where(np.isfinite(value), value.astype(object), np.array(None)).tolist()
    return list(value) if isinstance(value, tuple) else value
