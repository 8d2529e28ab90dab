"""What the user of a random problem decides: units and offsets, and each parameter's start, bounds and prior."""

from dataclasses import dataclass

import numpy as np

from lpigd_dist.bench.honesty.choices import Choices
from lpigd_dist.bench.honesty.experiment import Readings
from lpigd_dist.calls import Array, Mask
from lpigd_dist.solver.problem import Parameter, Prior

# In units of the noise. Beyond this an offset's own rounding would move the optimum, for the judge too.
LARGEST_INPUT_OFFSET, LARGEST_OUTPUT_OFFSET = 1e9, 1e7
# A user would change a start at which the model overflows.
LARGEST_START_VALUE = 1e30


@dataclass(frozen=True)
class Conversion:
    """A user's value is origin + factor * the model's, column by column."""

    factor: Array
    origin: Array

    def to_user(self, values: Array) -> Array:
        return self.origin + self.factor * values

    def to_model(self, values: Array) -> Array:
        return (values - self.origin) / self.factor


@dataclass(frozen=True)
class Units:
    x: Conversion
    y: Conversion
    theta: Conversion


def choose_units(choices: Choices, experiment: Readings) -> Units:
    kind = choices.pick({"own units": 0.35, "units to 1e±3": 0.3, "units to 1e±12": 0.35}, silent="own units")
    reach = {"own units": 0, "units to 1e±3": 3, "units to 1e±12": 12}[kind]
    x, y, theta = (
        Conversion(10 ** choices.rng.uniform(-reach, reach, size), np.zeros(size))
        for size in (experiment.x.shape[1], experiment.y.shape[1], len(experiment.truth))
    )
    mean = experiment.mean(experiment.x, experiment.truth)
    positions = [j for j, coefficient in enumerate(experiment.coefficients) if coefficient.position_on == 0]
    if not experiment.family.inputs[0].log and choices.chance(0.6 if positions else 0.15):
        ranges = choices.decades(10, LARGEST_INPUT_OFFSET * min(np.median(experiment.noise / mean.std(axis=0)), 0.1))
        choices.words.append(f"input offset of {ranges:.0e} ranges")
        x.origin[0] = ranges * x.factor[0] * np.ptp(experiment.x[:, 0])
    theta.factor[positions], theta.origin[positions] = x.factor[0], x.origin[0]
    if experiment.loss in ("poisson", "bernoulli"):
        y.factor[:] = 1
    elif not experiment.in_logarithms and choices.chance(0.12, "output offset"):
        y.origin[:] = y.factor * experiment.noise.min(axis=0) * choices.decades(1e3, LARGEST_OUTPUT_OFFSET)
    return Units(x, y, theta)


def choose_parameters(choices: Choices, experiment: Readings, units: Units) -> tuple[Parameter, ...]:
    rng, p = choices.rng, len(experiment.truth)
    truth, sizes = units.theta.to_user(experiment.truth), units.theta.factor * experiment.sizes
    known = np.array([coefficient.width is not None for coefficient in experiment.coefficients])
    positive = ~known & (truth > 0)
    logged = positive & (rng.random(p) < 0.7) & choices.chance(0.25, "log parameters")
    start = _start(choices, experiment, units, known, logged)
    low, high = np.full(p, -np.inf), np.full(p, np.inf)
    bounds = choices.pick(
        {"unbounded": 0.55, "bounds at 0": 0.15, "wide bounds": 0.2, "a bound binds": 0.1}, "unbounded"
    )
    if bounds != "unbounded":
        low[positive & ~logged] = 0
    if bounds == "wide bounds":
        reach = sizes * np.where(known, 4, 10 ** rng.uniform(1.1, 3, p))
        low = np.minimum(np.where(positive, np.where(logged, truth * sizes / reach, 0), truth - reach), start)
        high = np.maximum(truth + reach, start)
    if bounds == "a bound binds":
        j = rng.integers(p)
        side = 1 if start[j] > truth[j] else -1
        (low if side == 1 else high)[j] = truth[j] + side * sizes[j] * choices.decades(0.002, 0.1)
    start, priors = np.clip(start, low, high), _priors(choices, experiment, truth, sizes, logged)
    return tuple(
        Parameter(f"t{j + 1}", float(start[j]), float(low[j]), float(high[j]), bool(logged[j]), prior=priors[j])
        for j in range(p)
    )


def _start(choices: Choices, experiment: Readings, units: Units, known: Mask, logged: Mask) -> Array:
    """Even a careless user reads a centre or a frequency off a plot, so the `known` parameters always start near."""
    rng, p = choices.rng, len(known)
    start = units.theta.to_user(experiment.truth + experiment.sizes * rng.uniform(-0.4, 0.4, p))
    kind = choices.pick({"near start": 0.3, "start 3 to 10 times off": 0.35, "ones": 0.18, "zeros": 0.17})
    careless = {
        "near start": start,
        "start 3 to 10 times off": units.theta.to_user(
            experiment.truth * rng.uniform(3, 10, p) ** rng.choice([-1, 1], p)
        ),
        "ones": np.ones(p),
        "zeros": np.where(logged | (rng.random(p) < 0.3), start, 0.0),
    }[kind]
    for j in rng.permutation(np.flatnonzero(~known)):
        trial = np.where(np.arange(p) == j, careless, start)
        if _can_start(experiment, units.theta.to_model(trial)):
            start = trial
    return start


def _can_start(experiment: Readings, t: Array) -> bool:
    mean = experiment.mean(experiment.x, t)
    if experiment.in_logarithms or (experiment.loss == "poisson" and experiment.form == "gradient"):
        return bool(((mean > 1 / LARGEST_START_VALUE) & (mean < LARGEST_START_VALUE)).all())
    least = 0 if experiment.loss == "poisson" else -LARGEST_START_VALUE
    return bool(((mean >= least) & (mean < LARGEST_START_VALUE)).all())


def _priors(choices: Choices, experiment: Readings, truth: Array, sizes: Array, logged: Mask) -> list[Prior | None]:
    rng, p = choices.rng, len(truth)
    needed = np.isfinite(experiment.y).sum() < 3 * p
    if experiment.form == "gradient" or not choices.chance(1.0 if needed else 0.18, "priors"):
        return [None] * p
    widths = 10 ** rng.uniform(-1.7, 0, p)
    misses = widths * rng.normal(size=p)
    means = np.where(logged, truth * np.exp(misses), truth + sizes * misses)
    sds, given = np.where(logged, widths, sizes * widths), needed | (rng.permutation(p) <= rng.integers(p))
    return [Prior(float(mean), float(sd)) if has else None for mean, sd, has in zip(means, sds, given, strict=True)]
