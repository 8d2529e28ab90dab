"""A problem as a pure function of its number: `draw(17).case` is what the solver gets.

A family's model is measured (rows, noise, rare features), written in a user's units, given careless settings (start,
bounds, priors), and served by an imperfect oracle. Each choice adds a few words to the description.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from lpigd_dist.bench.calls.case import Block, Case
from lpigd_dist.bench.honesty.choices import Choices
from lpigd_dist.bench.honesty.experiment import Readings, run_experiment
from lpigd_dist.bench.honesty.imperfections import imperfect
from lpigd_dist.bench.honesty.settings import Units, choose_parameters, choose_units
from lpigd_dist.calls import Array
from lpigd_dist.solver.problem import Method, Problem

# The imaginary step of an exact derivative, in each parameter's size.
COMPLEX_STEP = 1e-30
FILL_VALUES = -999.0, 9999.0, 1e7, 1e20, 9.96921e36
# Among fewer rows a single one can decide a parameter, and Huber's optimum then follows its fill value.
ROWS_FOR_FILL_VALUES = 300
# In units of the noise: the judge's stand-in for a fill value.
FAR = 1e5


@dataclass(frozen=True)
class RandomProblem:
    number: int
    description: str
    case: Case  # what the solver and SciPy get
    exact: Case  # for the judge: always a simulator, without solver error or rounding, and with the true theta
    sizes: Array  # (p,), a change of each searched parameter that alters the model's shape
    kinked: bool


def draw(number: int) -> RandomProblem:
    choices = Choices(np.random.default_rng(number))
    with np.errstate(all="ignore"):
        experiment = run_experiment(choices)
        units = choose_units(choices, experiment)
        exact = in_units(choices, experiment, units)
        exact = replace(exact, name=f"draw {number}", method=Method(loss=experiment.loss, seed=number))
        if experiment.form == "gradient":
            case = _as_gradient_oracle(exact, experiment, units)
        else:
            case, exact = _with_fill_values(choices, exact, units.y.factor * experiment.noise)
        case = imperfect(choices, case, experiment, units)
    logged = [parameter.log for parameter in exact.problem.parameters]
    sizes = np.where(logged, 1.0, units.theta.factor * experiment.sizes)
    return RandomProblem(number, ", ".join(choices.words), case, exact, sizes, experiment.family.kinked)


def in_units(choices: Choices, experiment: Readings, units: Units) -> Case:
    def simulate(x: Array, theta: Array) -> Array:
        """Most models can also take one theta for each row."""
        return units.y.to_user(experiment.mean(units.x.to_model(x), units.theta.to_model(theta).T))

    lines, y = units.x.to_user(experiment.x), units.y.to_user(experiment.y)
    along = 0 if experiment.form != "trajectories" else 2 if experiment.family.driven else 1
    problem = Problem(
        lines[:, along:],
        choose_parameters(choices, experiment, units),
        tuple(f"x{j + 1}" for j in range(along, lines.shape[1])),
        tuple(f"y{j + 1}" for j in range(y.shape[1])),
        y,
        sigma=None if experiment.sigma is None else units.y.factor * experiment.sigma,
        absolute_sigma=experiment.absolute_sigma,
        transform=("log",) * y.shape[1] if experiment.in_logarithms else (),
        along=lines[:, :along] if along else None,
    )
    return Case("", problem, simulate, near_optimum=units.theta.to_user(experiment.truth))


def _with_fill_values(choices: Choices, case: Case, noise: Array) -> tuple[Case, Case]:
    """Under Huber's loss, a few readings may hold a logger's code for "missing". The second case is the judge's.

    Beyond the bend an outlier's size cannot move the optimum, but 1e20 would round the judge's sums away.
    """
    clean = case.problem.y
    assert clean is not None
    if case.method.loss != "huber" or len(clean) < ROWS_FOR_FILL_VALUES or not choices.chance(0.5):
        return case, case
    fill = choices.rng.choice([value for value in FILL_VALUES if value > 0 or not case.problem.transform])
    choices.words.append(f"fill value {fill:g}")
    filled = clean.copy()
    filled[choices.rng.choice(len(clean), 3, replace=False), 0] = fill
    nearer = filled if case.problem.transform else np.clip(filled, clean - FAR * noise, clean + FAR * noise)
    return replace(case, problem=replace(case.problem, y=filled)), replace(
        case, problem=replace(case.problem, y=nearer)
    )


def _as_gradient_oracle(exact: Case, experiment: Readings, units: Units) -> Case:
    """The measurement becomes the last input, and the oracle returns the gradient of that row's loss."""
    assert exact.problem.y is not None
    model: Block = experiment.model
    factor, loss = units.y.factor[0], experiment.loss

    def loss_and_slope(value: Array, y: Array) -> tuple[Array, Array]:
        if loss == "bernoulli":
            return np.logaddexp(0, value) - y * value, expit(value) - y
        mean = units.y.to_user(value[:, None])[:, 0]
        if loss == "poisson":
            return mean - y * np.log(mean), np.where(mean > 0, factor * (1 - y / mean), np.nan)
        return (mean - y) ** 2 / 2, factor * (mean - y)

    def losses(x: Array, theta: Array) -> Array:
        return loss_and_slope(model(units.x.to_model(x[:, :-1]), units.theta.to_model(theta))[:, 0], x[:, -1])[0]

    def gradients(x: Array, theta: Array) -> Array:
        at, t, steps = units.x.to_model(x[:, :-1]), units.theta.to_model(theta), COMPLEX_STEP * experiment.sizes
        slopes = np.hstack([model(at, t + 1j * step).imag for step in np.diag(steps)]) / (steps * units.theta.factor)
        return loss_and_slope(model(at, t)[:, 0], x[:, -1])[1][:, None] * slopes

    x = np.hstack([exact.problem.x, exact.problem.y])
    problem = Problem(x, exact.problem.parameters, (*exact.problem.inputs, "y"))
    return replace(exact, problem=problem, oracle=gradients, loss=losses, method=replace(exact.method, loss="squared"))
