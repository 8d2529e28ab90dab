"""The rows of a random problem, in its family's own units: where it was measured, and with what noise."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.special import expit

from lpigd_dist.bench.calls.case import Block
from lpigd_dist.bench.honesty.choices import Choices
from lpigd_dist.bench.honesty.families import FAMILIES, Coefficient, Family, InputRange
from lpigd_dist.calls import Array

LossName = Literal["squared", "huber", "poisson", "bernoulli"]
Form = Literal["rows", "trajectories", "gradient"]

FEWEST_ROWS, MOST_ROWS = 15, 20_000
# Rows times outputs, which keeps a draw with many outputs cheap.
MOST_READINGS = 40_000
# An output whose noise is estimated by itself has this many readings, so that no shrinkage matters.
ENOUGH_READINGS = 30
# Fewer outcomes of 0 or 1 are often separable, and then have no minimum.
FEWEST_OUTCOMES = 100
# A feature on 1% of the rows needs about this many to have some.
ROWS_FOR_A_RARE_FEATURE = 500


@dataclass(frozen=True)
class Readings:
    family: Family
    form: Form
    loss: LossName
    model: Block  # to (k, q): the family's, with any rare feature and a count's exposure
    coefficients: tuple[Coefficient, ...]
    truth: Array  # (p,)
    x: Array  # (n, d); a trajectory's time comes first
    y: Array  # (n, q)
    noise: Array  # (n, q), each reading's true standard deviation
    sigma: Array | None = None  # what the user gives
    absolute_sigma: bool = False
    in_logarithms: bool = False

    @property
    def sizes(self) -> Array:
        return np.array([coefficient.size for coefficient in self.coefficients])

    def mean(self, x: Array, t: Array) -> Array:
        return expit(self.model(x, t)) if self.loss == "bernoulli" else self.model(x, t)


def run_experiment(choices: Choices) -> Readings:
    experiment = _with_noise_levels(choices, design(choices))
    if len(experiment.x) >= ROWS_FOR_A_RARE_FEATURE and experiment.loss != "bernoulli" and choices.chance(0.3):
        experiment = _with_rare_feature(choices, experiment)
    return _with_gaps(choices, replace(experiment, y=_readings(choices, experiment)))


def take_readings(choices: Choices, planned: Readings, departures: Array) -> Readings:
    """Of a design in which each row's parameters depart from the typical ones by its column of (p, n) `departures`."""
    experiment = _with_noise_levels(choices, planned)
    y = _readings(choices, replace(experiment, truth=experiment.truth[:, None] + departures))
    return _with_gaps(choices, replace(experiment, y=y))


def design(choices: Choices) -> Readings:
    rng = choices.rng
    family = FAMILIES[rng.integers(len(FAMILIES))]
    choices.words.append(family.name)

    def model(x: Array, t: Array) -> Array:
        return family.model(x, t).reshape(len(x), -1)

    truth = np.array([each.typical + each.size * rng.uniform(-0.25, 0.25) for each in family.coefficients])
    q = model(np.array([[each.high for each in family.inputs]]), truth).shape[1]
    has_gradient = q == 1 and not family.kinked and not family.driven
    binary, positive = family.response == "log odds", family.response == "positive"
    forms: dict[Form, float] = {
        "rows": 0.7 * (not family.driven),
        "trajectories": 0.2 * (not binary),
        "gradient": (0.7 if binary else 0.1) * has_gradient,
    }
    form = choices.pick(forms, silent="rows")
    losses: dict[LossName, float] = {"squared": 0.65, "huber": 0.22 * (form != "gradient"), "poisson": 0.13 * positive}
    if binary:
        losses = {"bernoulli": 1.0}
    loss = choices.pick(losses, silent="squared")
    fewest = FEWEST_OUTCOMES if binary else FEWEST_ROWS
    if loss == "huber" or form == "gradient":  # A median or a covariance needs rows well beyond the parameters.
        fewest = max(fewest, ENOUGH_READINGS, 5 * len(truth))
    n = round(choices.decades(fewest, min(MOST_ROWS, MOST_READINGS // q)))
    x = _inputs(choices, family, n, form)
    choices.words.append(f"{len(x):,} rows" + f" of {q} outputs" * (q > 1))
    values = model(x, truth)
    return Readings(family, form, loss, model, family.coefficients, truth, x, values, np.ones_like(values))


def _inputs(choices: Choices, family: Family, n: int, form: Form) -> Array:
    rng, d = choices.rng, len(family.inputs)
    if family.driven:
        shares = np.column_stack([np.linspace(0, 1, max(n, 100)), rng.random(max(n, 100))])
    elif form == "trajectories":
        runs = 1 if d == 1 else round(choices.decades(2 * d, max(2 * d, min(n // 8, 300))))
        times = np.linspace(0, 1, max(-(-n // runs), 6))
        shares = np.column_stack([np.tile(times, runs), np.repeat(rng.random((runs, d - 1)), len(times), axis=0)])
    else:
        # Each input is stratified, so that few rows still span its range.
        shares = (rng.permuted(np.tile(np.arange(n), (d, 1)), axis=1).T + rng.random((n, d))) / n
        layout = choices.pick({"even": 0.55, "sorted": 0.2, "skewed": 0.15 * (n > 100), "replicated": 0.1}, "even")
        if layout == "sorted":
            shares = shares[np.argsort(shares[:, 0])]
        elif layout == "skewed":
            shares = shares**2.5
        elif layout == "replicated":
            shares = np.round(24 * shares) / 24
    return np.column_stack([_spread(each, share) for each, share in zip(family.inputs, shares.T, strict=True)])


def _spread(span: InputRange, shares: Array) -> Array:
    above = (shares - span.zeros) / (1 - span.zeros)
    values = span.low * (span.high / span.low) ** above if span.log else span.low + (span.high - span.low) * above
    return np.where(above < 0, 0.0, values)


def _with_noise_levels(choices: Choices, experiment: Readings) -> Readings:
    rng, model, mean = choices.rng, experiment.model, experiment.mean(experiment.x, experiment.truth)
    n, q = mean.shape
    if experiment.loss == "bernoulli":
        return replace(experiment, noise=np.sqrt(mean * (1 - mean)))
    if experiment.loss == "poisson":
        count = choices.decades(max(0.5, 200 / n), 3000)
        choices.words.append(f"mean count {count:.2g}")
        exposure = count / mean.mean()
        return replace(experiment, model=lambda x, t: exposure * model(x, t), noise=np.sqrt(exposure * mean))
    level = choices.decades(3e-4, 0.15) * rng.uniform(0.5, 1.5, q)
    choices.words.append(f"noise {np.mean(level):.1g}")
    weighted, positive = experiment.form != "gradient", experiment.family.response == "positive"
    estimable = q == 1 or n >= ENOUGH_READINGS
    weights = choices.pick(
        {
            "unweighted": 0.5 * estimable,
            "uneven sigma": 0.15 * weighted,
            "relative sigma": 0.25 * (weighted and positive),
            "log transform": 0.1 * (weighted and positive and estimable),
        },
        silent="unweighted",
    )
    noise = level * (mean if weights in ("relative sigma", "log transform") else mean.std(axis=0) * np.ones((n, 1)))
    if weights == "uneven sigma":
        noise = noise * 10 ** rng.uniform(-1, 0.5, (n, 1))
    if weights in ("unweighted", "log transform"):
        return replace(experiment, noise=noise, in_logarithms=weights == "log transform")
    absolute = experiment.loss == "squared" and choices.chance(0.4, "absolute")
    sigma = noise if absolute else noise * choices.decades(0.1, 10)
    return replace(experiment, noise=noise, sigma=sigma, absolute_sigma=absolute)


def _with_rare_feature(choices: Choices, experiment: Readings) -> Readings:
    """One more parameter acts on about 1% of the rows, which together show it at 5 to 20 standard errors."""
    rng, model, x = choices.rng, experiment.model, experiment.x
    d = x.shape[1]
    weekly = choices.pick({"weak line": 1.0, "one hour of the week": float(experiment.form == "rows" and d < 4)})
    if weekly == "weak line":
        column, share = 0, rng.uniform(0.6, 0.95)
        low, centre, high = np.quantile(x[x[:, 0] != 0, 0], [share - 0.004, share, share + 0.004], method="nearest")
        width = max(high - low, 1e-4 * abs(centre)) / 2
    else:
        x = np.column_stack([x, np.arange(len(x)) % 168])
        column, centre, width = d, float(rng.integers(168)), 0.01
    relative = experiment.family.response == "positive"

    def with_feature(at: Array, t: Array) -> Array:
        plain = model(at[:, :d], t[:-1])
        return plain + t[-1] * np.exp(-0.5 * ((at[:, [column]] - centre) / width) ** 2) * (plain if relative else 1)

    effect = with_feature(x, np.append(experiment.truth, 1)) - with_feature(x, np.append(experiment.truth, 0))
    height = rng.uniform(5, 20) / np.linalg.norm(effect / experiment.noise)
    coefficients, truth = (*experiment.coefficients, Coefficient(float(height))), np.append(experiment.truth, height)
    return replace(experiment, model=with_feature, coefficients=coefficients, truth=truth, x=x)


def _readings(choices: Choices, experiment: Readings) -> Array:
    rng, mean = choices.rng, experiment.mean(experiment.x, experiment.truth)
    if experiment.loss == "bernoulli":
        return (rng.random(mean.shape) < mean).astype(float)
    if experiment.loss == "poisson":
        return rng.poisson(mean).astype(float)
    errors = rng.standard_t(3, mean.shape) if choices.chance(0.15, "heavy tails") else rng.normal(size=mean.shape)
    if choices.chance(0.6 if experiment.loss == "huber" else 0.05, "outliers"):
        errors += (rng.random(mean.shape) < rng.uniform(0.01, 0.1)) * rng.uniform(5, 30, mean.shape)
    errors *= experiment.noise * (mean != 0)  # A meter reads exactly 0 when nothing flows.
    return mean * np.exp(errors / mean) if experiment.in_logarithms else mean + errors


def _with_gaps(choices: Choices, experiment: Readings) -> Readings:
    """The last of several outputs may have been measured on few rows."""
    n, q = experiment.y.shape
    fewest = 2 if experiment.sigma is not None or experiment.loss == "poisson" else ENOUGH_READINGS
    if q == 1 or n <= 2 * fewest or not choices.chance(0.5):
        return experiment
    kept = round(choices.decades(fewest, min(n / 2, 10 * fewest)))
    choices.words.append(f"one output has {kept} readings")
    y = experiment.y.copy()
    y[choices.rng.permutation(n)[kept:], -1] = np.nan
    return replace(experiment, y=y)
