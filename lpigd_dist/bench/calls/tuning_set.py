"""The generated problems that the solver was tuned on."""

from dataclasses import replace

import numpy as np
from numpy.random import Generator
from scipy.special import expit

from lpigd_dist.bench.calls.builders import oracle_case, simulator_case
from lpigd_dist.bench.calls.case import Case
from lpigd_dist.calls import Array


def narrow_peaks(rng: Generator) -> Case:
    """A spectrum whose two lines cover 3% of the range."""

    def model(x: Array, t: Array) -> Array:
        u = x[:, 0]
        return t[0] + t[1] * u + t[2] * np.exp(-(((u - t[3]) / t[4]) ** 2)) + t[5] / (1 + ((u - t[6]) / t[7]) ** 2)

    baseline = [(1, 0.8, -5, 5), (-0.4, 0, -5, 5)]
    gaussian = [(2, 1.5, 0, 10), (0.312, 0.31, 0.28, 0.34), (0.004, 0.006, 0.001, 0.03)]
    lorentzian = [(1.2, 1, 0, 10), (0.737, 0.74, 0.7, 0.78), (0.003, 0.005, 0.001, 0.03)]
    return simulator_case(rng, rng.random((8000, 1)), model, baseline + gaussian + lorentzian, 0.05)


def kink(rng: Generator) -> Case:
    """Growth limited by the scarcer of two resources. The kink moves with the parameters."""

    def model(x: Array, t: Array) -> Array:
        return np.minimum(t[0] * x[:, 0] / (t[1] + x[:, 0]), t[2] * np.sqrt(x[:, 1]) + t[3])

    spans = [(3, 2.5, 0.5, 10), (0.4, 0.6, 0.05, 3), (2, 1.5, 0.1, 10), (0.3, 0.5, -2, 2)]
    return simulator_case(rng, rng.uniform(0.05, 1.5, (10_000, 2)), model, spans, 0.08)


def jump(rng: Generator) -> Case:
    """Friction in a pipe, which jumps where the flow turns turbulent."""

    def model(x: Array, t: Array) -> Array:
        flow = x[:, 0] * x[:, 1]
        return np.where(flow < 1.6, t[0] / flow, t[1] * flow ** -t[2]) + t[3] * x[:, 1]

    spans = [(0.64, 1, 0.1, 3), (1.1, 0.8, 0.1, 3), (0.25, 0.4, 0, 1), (0.05, 0, -1, 1)]
    return simulator_case(rng, rng.uniform(0.6, 2.2, (6000, 2)), model, spans, 0.04)


def oscillation(rng: Generator) -> Case:
    """Thirty cycles of a damped ring."""

    def model(x: Array, t: Array) -> Array:
        return t[0] * np.exp(-t[1] * x[:, 0]) * np.sin(t[2] * x[:, 0] + t[3])

    spans = [(2, 1.5, 0.1, 10), (0.15, 0.25, 0, 2), (18.85, 18.75, 15, 22), (0.5, 0.3, -3, 3)]
    return simulator_case(rng, rng.uniform(0, 10, (12_000, 1)), model, spans, 0.1)


def clustered(rng: Generator) -> Case:
    """A reaction rate, measured around seven set points of very unequal popularity."""

    def model(x: Array, t: Array) -> Array:
        return t[0] * np.exp(-t[1] * (400 / x[:, 0] - 1)) * x[:, 1] ** t[2] / (1 + t[3] * x[:, 2])

    low, span, shares = np.array([350, 0.5, 0.2]), np.array([100, 2, 3]), 0.4 ** np.arange(7)
    centres = rng.random((7, 3))[rng.choice(7, 15_000, p=shares / shares.sum())]
    x = low + span * (centres + 0.012 * rng.normal(size=centres.shape))
    return simulator_case(rng, x, model, [(3, 2, 0.1, 20), (8, 6, 1, 20), (0.7, 1, 0, 3), (0.5, 1, 0, 5)], 0.05)


def heavy_tails(rng: Generator) -> Case:
    """One input spans six decades, and the other has Student's t distribution with 2 degrees of freedom."""

    def model(x: Array, t: Array) -> Array:
        return t[0] * np.log1p(x[:, 0] / t[1]) + t[2] * np.arcsinh(t[3] * x[:, 1])

    x = np.column_stack([rng.lognormal(0, 1.8, 20_000), rng.standard_t(2, 20_000)])
    return simulator_case(rng, x, model, [(1.5, 1, 0, 10), (2, 1, 0.05, 20), (0.8, 1, 0, 5), (0.6, 1, 0.05, 5)], 0.3)


def discrete(rng: Generator) -> Case:
    """A switch, a count, five dose levels and one continuous input."""

    def model(x: Array, t: Array) -> Array:
        switch, count, dose, age = x.T
        return t[0] * (1 + t[1] * switch) * dose / (dose + t[2] * (1 + count) ** t[3]) * np.exp(-t[4] * age)

    n = 9000
    x = np.column_stack([rng.random(n) < 0.15, rng.poisson(2, n), rng.choice([0.1, 0.3, 1, 3, 10], n), rng.random(n)])
    spans = [(5, 3, 0, 20), (0.3, 0, -1, 2), (0.8, 1.5, 0.05, 10), (0.5, 1, 0, 3), (0.7, 0.3, -1, 3)]
    return simulator_case(rng, x, model, spans, 0.2)


def wrong_model(rng: Generator) -> Case:
    """An exponential fitted to a wavy power law: the misfit is several times the noise."""

    def nature(x: Array, t: Array) -> Array:
        return t[0] / (1 + 4 * t[1] * x[:, 0]) ** 1.5 + 0.4 * np.sin(5 * x[:, 1]) + 0.3

    def model(x: Array, t: Array) -> Array:
        return t[0] * np.exp(-t[1] * x[:, 0] * (1 + 0.3 * x[:, 1]))

    case = simulator_case(rng, rng.uniform(0, 2, (5000, 2)), nature, [(4, 1, 0.1, 20), (1, 0.3, 0.01, 20)], 0.05)
    return replace(case, oracle=model)


def solver_noise(rng: Generator) -> Case:
    """Values carry a repeatable error of 2e-7, as from an iteration that is stopped early."""

    def model(x: Array, t: Array) -> Array:
        exact = t[0] * np.tanh(t[1] * x[:, 0]) + t[2] * np.exp(-t[3] * x[:, 0] * x[:, 1])
        return exact + 2e-7 * np.sin(1e13 * exact)

    spans = [(1.5, 1, 0, 5), (1.2, 2, 0.1, 5), (0.8, 0.5, 0, 5), (1.5, 1, 0.1, 5)]
    return simulator_case(rng, rng.uniform(0, 2, (4000, 2)), model, spans, 0.03)


def butler_volmer(rng: Generator) -> Case:
    """Solver noise: an electrode's current behind a resistance. Bisection finds its overpotential to 1e-8 V."""

    def model(x: Array, t: Array) -> Array:
        applied, kelvin = x.T
        exchange, per_volt = t[0] * np.exp(t[3] * (1 - 298 / kelvin)), 11_604.5 / kelvin

        def current(overpotential: Array) -> Array:
            return exchange * np.exp(t[1] * per_volt * overpotential) * -np.expm1(-per_volt * overpotential)

        overpotential = np.zeros(len(x))
        for step in 0.3 * 0.5 ** np.arange(1, 26):
            overpotential -= step * np.sign(overpotential + t[2] * current(overpotential) - applied)
        return current(overpotential)

    spans = [(0.02, 0.05, 0.001, 1), (0.42, 0.5, 0.1, 0.9), (0.15, 0.08, 0.01, 2), (12, 8, 0, 30)]
    return simulator_case(rng, rng.uniform([-0.3, 283], [0.3, 343], (3000, 2)), model, spans, 0.01)


def at_bound(rng: Generator) -> Case:
    """The data would have the last parameter below its minimum."""

    def model(x: Array, t: Array) -> Array:
        return t[0] * (1 - np.exp(-t[1] * x[:, 0])) + t[2] * x[:, 1] ** 2 + t[3] * x[:, 0] * x[:, 1]

    spans = [(2, 1, 0, 10), (1.5, 1, 0.1, 10), (0.5, 1, -5, 5), (-0.05, 0.5, 0, 5)]
    return simulator_case(rng, rng.uniform(0, 2, (7000, 2)), model, spans, 0.1)


def no_effect(rng: Generator) -> Case:
    """The model ignores its third parameter and its third input."""

    def model(x: Array, t: Array) -> Array:
        return t[0] * expit(t[1] * (x[:, 0] - t[3] * x[:, 1]))

    spans = [(3, 2, 0, 10), (2.5, 1, 0.1, 10), (1, 1, 0, 2), (0.6, 0.2, -2, 2)]
    return simulator_case(rng, rng.normal(size=(6000, 3)), model, spans, 0.15)


def three_outputs(rng: Generator) -> Case:
    """Two reactions in series, with three concentrations measured to different precisions."""

    def model(x: Array, t: Array) -> Array:
        first, second = t[1] * np.exp(t[3] * x[:, 1]), t[2] * np.exp(t[4] * x[:, 1])
        a = np.exp(-first * x[:, 0])
        b = first / (second - first) * (a - np.exp(-second * x[:, 0]))
        return t[0] * np.column_stack([a, b, 1000 * (1 - a - b)])

    spans = [(1, 1.3, 0.1, 5), (2, 1.5, 1, 5), (0.3, 0.2, 0.01, 0.45), (0.6, 0.4, 0.3, 2), (0.8, 0.5, 0, 1)]
    return simulator_case(rng, rng.random((3000, 2)) * [5, 1], model, spans, np.array([0.01, 0.03, 20]))


def eight_inputs(rng: Generator) -> Case:
    """Eight independent inputs, of falling importance."""

    def model(x: Array, t: Array) -> Array:
        return t[0] * np.exp(x[:, :4] @ t[1:5]) / (1 + (1 + x[:, 4:]) ** 2 @ t[5:])

    rates = [(true, 0.1, -2, 2) for true in (0.6, -0.4, 0.3, 0.2)]
    losses = [(true, 0.1, 0, 2) for true in (0.15, 0.08, 0.04, 0.02)]
    return simulator_case(rng, rng.uniform(-1, 1, (20_000, 8)), model, [(4, 3, 0.1, 20), *rates, *losses], 0.2)


def thirty_parameters(rng: Generator) -> Case:
    """A positive field, whose logarithm is a sum of bumps on a 6 by 5 grid."""
    centres = np.stack(np.meshgrid(np.linspace(0, 1, 6), np.linspace(0, 1, 5)), axis=-1).reshape(-1, 2)

    def model(x: Array, t: Array) -> Array:
        return np.exp(np.exp(-15 * ((x[:, :1] - centres[:, 0]) ** 2 + (x[:, 1:] - centres[:, 1]) ** 2)) @ t)

    spans = [(0.5 * np.sin(1.7 * j), 0.0, -3.0, 3.0) for j in range(30)]
    return simulator_case(rng, rng.random((5000, 2)), model, spans, 0.05)


def rough(rng: Generator) -> Case:
    """Six inputs and far more wiggles than rows: interpolation can save nothing."""

    def model(x: Array, t: Array) -> Array:
        return t[0] * np.exp(t[1] * np.sin(x @ [91, 57, 73, 39, 113, 67])) + t[2] * np.cos(80 * x[:, 0] * x[:, 5])

    return simulator_case(rng, rng.random((2000, 6)), model, [(2, 1, 0, 10), (0.7, 0.3, -3, 3), (0.5, 1, -5, 5)], 0.1)


def _embedded(rng: Generator) -> tuple[Array, Array]:
    """20 inputs within 1e-3 of a curved three-dimensional surface, and the (20, 3) map that the model reads them by."""
    fixed = np.random.default_rng(0)
    plane, bends = fixed.normal(size=(2, 3, 20))
    latent = rng.uniform(-1, 1, (12_000, 3))
    x = latent @ plane + 0.3 * np.sin(0.7 * latent @ bends) + 1e-3 * rng.normal(size=(len(latent), 20))
    return x, np.linalg.pinv(plane)


def response(u: Array, t: Array) -> Array:
    return t[0] * np.exp(t[1] * u[:, 0]) / (1 + t[2] * u[:, 1] ** 2) + t[3] * np.sin(u[:, 2] + u[:, 0])


RESPONSE_SPANS = [(2, 1, 0, 10), (0.5, 0.2, -2, 2), (0.4, 0.8, 0, 3), (0.7, 1, -5, 5)]


def surface_3(rng: Generator) -> Case:
    """The twin of surface_20: the same rows and optimum, given by the three numbers that the model uses."""
    x, reading = _embedded(rng)
    return simulator_case(rng, x @ reading, response, RESPONSE_SPANS, 0.1)


def surface_20(rng: Generator) -> Case:
    """Twenty inputs near a three-dimensional surface."""
    x, reading = _embedded(rng)
    return simulator_case(rng, x, lambda rows, t: response(rows @ reading, t), RESPONSE_SPANS, 0.1)


def logistic_gradient(rng: Generator) -> Case:
    """A gradient oracle: logistic regression with an interaction. The last input is the label."""

    def features(x: Array) -> Array:
        return np.column_stack([np.ones(len(x)), x[:, 0], x[:, 1], x[:, 0] * x[:, 1]])

    def gradient(x: Array, t: Array) -> Array:
        return (expit(features(x) @ t) - x[:, 2])[:, None] * features(x)

    def loss(x: Array, t: Array) -> Array:
        return np.logaddexp(0, features(x) @ t) - x[:, 2] * (features(x) @ t)

    truth, x = np.array([-1, 1.5, -0.8, 0.4]), rng.normal(size=(20_000, 2))
    x = np.column_stack([x, rng.random(len(x)) < expit(features(x) @ truth)])
    return oracle_case(x, gradient, [(true, 0, -20, 20) for true in truth], loss)


def robust_gradient(rng: Generator) -> Case:
    """A gradient oracle: a decay under the pseudo-Huber loss. The last input is the measurement, with outliers."""

    def residual(x: Array, t: Array) -> Array:
        return t[0] * np.exp(-t[1] * x[:, 0]) + t[2] - x[:, 1]

    def gradient(x: Array, t: Array) -> Array:
        decay, r = np.exp(-t[1] * x[:, 0]), residual(x, t)
        return (r / np.hypot(0.5, r))[:, None] * np.column_stack([decay, -t[0] * x[:, 0] * decay, np.ones(len(x))])

    time = rng.uniform(0, 4, 10_000)
    x = np.column_stack([time, 3 * np.exp(-1.2 * time) + 0.5 + 0.2 * rng.standard_t(3, len(time))])
    spans = [(3, 2, 0, 10), (1.2, 0.7, 0.05, 5), (0.5, 0, -5, 5)]
    return oracle_case(x, gradient, spans, lambda rows, t: np.hypot(0.5, residual(rows, t)))


PROBLEMS = (
    *(narrow_peaks, kink, jump, oscillation, clustered, heavy_tails, discrete, wrong_model),
    *(solver_noise, butler_volmer, at_bound, no_effect, three_outputs, eight_inputs, thirty_parameters),
    *(rough, surface_3, surface_20, logistic_gradient, robust_gradient),
)
