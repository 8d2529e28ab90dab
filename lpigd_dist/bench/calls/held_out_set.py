"""The generated problems that the solver was not tuned on. One that guides a change belongs in the tuning set."""

from dataclasses import replace

import numpy as np
from numpy.random import Generator

from lpigd_dist.bench.calls.builders import oracle_case, simulator_case
from lpigd_dist.bench.calls.case import Case
from lpigd_dist.calls import Array


def modal_receptance(rng: Generator) -> Case:
    """Narrow peaks: a structure's response to a shaker, with three modes damped to about 0.5% of critical."""

    def model(x: Array, t: Array) -> Array:
        residue, natural, damping = t.reshape(-1, 3).T
        ratio = x / natural
        return abs((residue / (1 - ratio**2 + 2j * damping * ratio)).sum(axis=1))

    first = [(0.05, 0.03, 0, 1), (47.3, 47, 40, 55), (0.006, 0.012, 0.001, 0.1)]
    second = [(-0.02, -0.03, -1, 0), (131.6, 132.2, 120, 145), (0.004, 0.01, 0.001, 0.1)]
    third = [(0.012, 0.02, 0, 1), (256.8, 255.5, 240, 275), (0.005, 0.01, 0.001, 0.1)]
    return simulator_case(rng, rng.uniform(10, 320, (7000, 1)), model, first + second + third, 0.03)


def building_energy(rng: Generator) -> Case:
    """Kinks: heating starts below one balance temperature and cooling above another. Sunshine shifts both."""

    def model(x: Array, t: Array) -> Array:
        outdoors, sunshine, wind = x.T
        felt = outdoors + t[5] * sunshine
        return t[0] + t[1] * (1 + t[6] * wind) * np.maximum(t[2] - felt, 0) + t[3] * np.maximum(felt - t[4], 0)

    n = 6000
    summer = np.sin(rng.uniform(0, 2 * np.pi, n))
    sunshine = (0.65 + 0.3 * summer) * rng.beta(2, 2, n)
    x = np.column_stack([13 + 10 * summer + 4 * rng.normal(size=n), sunshine, 4 * rng.weibull(2, n)])
    # A row that a kink crosses near the optimum would split it into minima some 0.05 standard errors apart.
    x = x[abs(x[:, :1] + 5 * x[:, 1:2] - [14.5, 22]).min(axis=1) > 0.15]
    heating, cooling = [(3.2, 2, 0, 20), (14.5, 17, 5, 19)], [(4.5, 3, 0, 20), (22, 24, 19, 30)]
    return simulator_case(rng, x, model, [(40, 30, 0, 200), *heating, *cooling, (5, 2, 0, 15), (0.04, 0, -0.1, 0.5)], 2)


def xray_transmission(rng: Generator) -> Case:
    """Jumps: a foil of iron and nickel absorbs abruptly more above each metal's K edge."""

    def model(x: Array, t: Array) -> Array:
        energy, thickness = x.T
        edges = t[2] * (energy > 7.112) + t[3] * (energy > 8.333)
        return t[0] * np.exp(-thickness * (t[1] + edges) * (8 / energy) ** t[4])

    spans = [(0.95, 1, 0.5, 1.5), (0.035, 0.06, 0, 1), (0.14, 0.08, 0, 1), (0.07, 0.12, 0, 1), (2.75, 3, 1, 4)]
    return simulator_case(rng, rng.uniform([5, 2], [12, 15], (5000, 2)), model, spans, 0.01)


def rabi_chevron(rng: Generator) -> Case:
    """Oscillation in two inputs: a qubit's excitation against the drive's frequency and length, up to ten cycles."""

    def model(x: Array, t: Array) -> Array:
        drive, length = x.T
        rate = np.hypot(t[0], drive - t[1])
        swing = 1 - np.exp(-length / t[2]) * np.cos(2 * np.pi * rate * length)
        return t[3] + t[4] * (t[0] / rate) ** 2 * swing / 2

    spans = [(4.2, 4, 2, 8), (0.35, 0, -3, 3), (1.8, 1, 0.2, 10), (0.06, 0, -0.2, 0.5), (0.85, 1, 0.2, 1.2)]
    return simulator_case(rng, rng.uniform([-7, 0], [7, 1.2], (8000, 2)), model, spans, 0.04)


def mogi_volcano(rng: Generator) -> Case:
    """Clustered inputs and three outputs: ground motion over a swelling magma chamber, surveyed at twelve sites."""

    def model(x: Array, t: Array) -> Array:
        offset = np.column_stack([x - t[:2], np.full(len(x), t[2])])
        return 0.75 / np.pi * t[3] * offset / np.linalg.norm(offset, axis=1, keepdims=True) ** 3

    n, sites = 4000, 12
    centres, radii = 4 * rng.normal(size=(sites, 2)), rng.uniform(0.05, 0.4, (sites, 1))
    site = rng.choice(sites, n, p=rng.dirichlet(np.ones(sites)))
    x = centres[site] + radii[site] * rng.normal(size=(n, 2))
    spans = [(0.8, 0, -8, 8), (-1.1, 0, -8, 8), (3.2, 5, 0.5, 15), (4000, 2000, 0, 50_000)]
    return simulator_case(rng, x, model, spans, np.array([2.0, 2.0, 6.0]))


def ces_production(rng: Generator) -> Case:
    """Heavy tails: firms' log output at a constant elasticity of substitution. Their sizes follow Pareto's law."""

    def model(x: Array, t: Array) -> Array:
        capital, labour = x.T
        return t[0] - t[3] / t[2] * np.log(t[1] * capital ** -t[2] + (1 - t[1]) * labour ** -t[2])

    n = 7000
    labour = 1 + rng.pareto(1.2, n)
    x = np.column_stack([labour * rng.lognormal(0, 1.1, n), labour])
    spans = [(1.2, 0, -5, 5), (0.35, 0.5, 0.01, 0.99), (0.7, 0.2, 0.01, 5), (0.92, 1, 0.3, 2)]
    return simulator_case(rng, x, model, spans, 0.25)


def oral_dosing(rng: Generator) -> Case:
    """Discrete inputs: a drug's level by tablet strength, doses taken, hour of sampling and genotype, and by weight."""

    def model(x: Array, t: Array) -> Array:
        strength, doses, hour, slow_genotype, weight = x.T
        volume = t[1] * weight / 70
        elimination = t[2] * (weight / 70) ** t[3] * t[4] ** slow_genotype / volume

        def accumulated(rate: Array) -> Array:
            return np.exp(-rate * hour) * np.expm1(-12 * rate * doses) / np.expm1(-12 * rate)

        return strength / volume * t[0] / (t[0] - elimination) * (accumulated(elimination) - accumulated(t[0]))

    n = 5000
    protocol = [rng.choice([50, 100, 200], n), rng.integers(1, 9, n), rng.choice([0.5, 1, 2, 4, 8, 12], n)]
    x = np.column_stack([*protocol, rng.random(n) < 0.08, 72 * rng.lognormal(0, 0.18, n)])
    spans = [(1.3, 2, 0.6, 6), (42, 60, 25, 150), (3.6, 5, 0.5, 8), (0.75, 1, 0, 1.5), (0.45, 0.9, 0.1, 1.2)]
    return simulator_case(rng, x, model, spans, 0.3)


def gent_rubber(rng: Generator) -> Case:
    """A wrong model: Gent's two constants, fitted to the stress of an Ogden rubber that is stretched both ways."""

    def ogden(x: Array, t: Array) -> Array:
        moduli, powers = np.array([0.63, 0.0012, -0.01]), np.array([1.3, 5, -2])
        return (x[:, :1] ** powers - x.prod(axis=1, keepdims=True) ** -powers) @ moduli

    def model(x: Array, t: Array) -> Array:
        thinning = x.prod(axis=1) ** -2
        strain = (x**2).sum(axis=1) + thinning - 3
        return t[0] * (x[:, 0] ** 2 - thinning) / (1 - strain / t[1])

    x = rng.uniform([1, 1], [6, 3], (3000, 2))
    return replace(simulator_case(rng, x, ogden, [(0.27, 0.5, 0.01, 5), (90, 200, 45, 1000)], 0.05), oracle=model)


def kepler_velocity(rng: Generator) -> Case:
    """Solver noise: a star's radial velocity over one orbit. Kepler's equation is iterated in single precision."""

    def model(x: Array, t: Array) -> Array:
        eccentricity, mean = np.float32(t[1]), (2 * np.pi * (x[:, 0] - t[3])).astype(np.float32)
        eccentric = mean
        for _ in range(40):
            eccentric = mean + eccentricity * np.sin(eccentric)
        half = eccentric.astype(float) / 2
        true = 2 * np.arctan2(np.sqrt(1 + t[1]) * np.sin(half), np.sqrt(1 - t[1]) * np.cos(half))
        return t[0] * (np.cos(true + t[2]) + t[1] * np.cos(t[2])) + t[4]

    spans = [(55, 40, 1, 200), (0.4, 0.2, 0, 0.7), (1.1, 0.7, -3, 3), (0.35, 0.3, 0, 1), (12, 0, -100, 100)]
    return simulator_case(rng, rng.random((4000, 1)), model, spans, 5)


def sabr_smile(rng: Generator) -> Case:
    """A parameter at a bound: Hagan's implied volatility of options, whose quotes would have beta above 1."""

    def model(x: Array, t: Array) -> Array:
        (forward, strike, years), (alpha, beta, rho, nu) = x.T, t
        moneyness, level = np.log(forward / strike), alpha / (forward * strike) ** ((1 - beta) / 2)
        z, bend = nu / level * moneyness, ((1 - beta) * moneyness) ** 2
        distance = np.arcsinh((z - rho) / np.sqrt(1 - rho**2)) + np.arctanh(rho)
        smile = np.divide(z, distance, out=1 - rho * z / 2, where=abs(z) > 1e-5)
        drift = ((1 - beta) * level) ** 2 / 24 + rho * beta * nu * level / 4 + (2 - 3 * rho**2) * nu**2 / 24
        return level * smile * (1 + drift * years) / (1 + bend / 24 + bend**2 / 1920)

    n = 4000
    forward, years = rng.lognormal(0, 0.12, n), rng.uniform(0.1, 2, n)
    x = np.column_stack([forward, forward * rng.lognormal(0, 0.2 * np.sqrt(years)), years])
    spans = [(0.22, 0.3, 0.01, 1), (1.08, 0.5, 0, 1), (-0.45, 0, -0.95, 0.95), (0.8, 0.4, 0.05, 3)]
    return simulator_case(rng, x, model, spans, 0.005)


def johnson_cook(rng: Generator) -> Case:
    """A parameter with no effect: a steel's flow stress, tested only at the rate where the rate term vanishes."""
    rate_over_reference = 1.0

    def model(x: Array, t: Array) -> Array:
        strain, kelvin = x.T
        softening = 1 - ((kelvin - 293) / (1793 - 293)) ** t[4]
        return (t[0] + t[1] * strain ** t[2]) * (1 + t[3] * np.log(rate_over_reference)) * softening

    hardening = [(790, 600, 0, 2000), (510, 700, 0, 2000), (0.26, 0.5, 0.02, 1)]
    spans = [*hardening, (0.02, 0.02, 0, 0.1), (1.03, 0.8, 0.2, 3)]
    return simulator_case(rng, rng.uniform([0.002, 295], [0.6, 1100], (2000, 2)), model, spans, 12)


def penman_monteith(rng: Generator) -> Case:
    """Eight correlated inputs: a canopy's evaporation in W/m², with stomata that answer light, dry air and dry soil."""

    def model(x: Array, t: Array) -> Array:
        sunlight, ground_flux, celsius, humidity, wind, pressure, leaf_area, soil_water = x.T
        saturation = 0.6108 * np.exp(17.27 * celsius / (celsius + 237.3))
        slope, deficit = 4098 * saturation / (celsius + 237.3) ** 2, saturation * (1 - humidity)
        opening = sunlight / (sunlight + t[1]) * np.exp(-t[2] * deficit) * -np.expm1(-((soil_water / t[3]) ** 2))
        stomata, air = 1e-3 * t[0] * leaf_area * opening, wind / t[4]
        heat_capacity = 3530 * pressure / (celsius + 273.15)
        supply = slope * (t[5] * sunlight - ground_flux) + heat_capacity * deficit * air
        return supply / (slope + 6.65e-4 * pressure * (1 + air / stomata))

    n = 8000
    sunlight = 30 + 900 * rng.beta(1.6, 2, n)
    celsius = 12 + 0.014 * sunlight + 4 * rng.normal(size=n)
    humidity = np.clip(0.95 - 0.02 * celsius + 0.1 * rng.normal(size=n), 0.1, 1)
    weather = [celsius, humidity, 0.5 + 2.5 * rng.weibull(2, n), rng.normal(99, 1, n)]
    land = [rng.uniform(1, 5, n), 0.08 + 0.32 * rng.beta(2, 2, n)]
    x = np.column_stack([sunlight, sunlight * rng.uniform(0.03, 0.12, n), *weather, *land])
    stomata = [(7, 4, 0.5, 30), (180, 100, 10, 1000), (0.3, 0.15, 0, 2), (0.18, 0.12, 0.03, 0.5)]
    return simulator_case(rng, x, model, [*stomata, (130, 208, 20, 600), (0.68, 0.77, 0.3, 1)], 20)


def buried_dipoles(rng: Generator) -> Case:
    """Thirty parameters: the vertical magnetic field over five buried objects, each with a place and a moment."""

    def model(x: Array, t: Array) -> Array:
        field = np.zeros(len(x))
        for east, north, depth, *moment in t.reshape(-1, 6):
            offset = np.column_stack([x - [east, north], np.full(len(x), depth)])
            squared = (offset**2).sum(axis=1)
            field += 100 * (3 * depth * (offset @ moment) / squared - moment[2]) / squared**2.5
        return field

    places = [(2.3, 2.6, 1.4), (7.4, 1.7, 1.8), (5.3, 5.4, 2.3), (1.7, 7.6, 1.6), (8.3, 7.7, 1.2)]
    moments = [(0.4, 0.6, 1.1), (-0.9, 0.7, 1.8), (0.8, -1.2, 3.5), (0.2, -0.5, 1.3), (-0.3, 0.2, 0.6)]
    spans = []
    for (east, north, depth), moment in zip(places, moments, strict=True):
        spans += [(true, round(true), round(true) - 2.0, round(true) + 2.0) for true in (east, north)]
        spans += [(depth, 2, 0.5, 5), *((true, start, -10, 10) for true, start in zip(moment, (0, 0, 1), strict=True))]
    return simulator_case(rng, rng.uniform(0, 10, (5000, 2)), model, spans, 1.0)


def weibull_lifetimes(rng: Generator) -> Case:
    """A gradient oracle: a life test under heat and voltage. The last inputs are the time, and 0 for a survivor."""

    def stresses(x: Array) -> Array:
        return np.column_stack([np.ones(len(x)), 11.6045 * (1000 / x[:, 0] - 2.6), -np.log(x[:, 1])])

    def log_hazard(x: Array, t: Array) -> Array:
        """Of the cumulative hazard."""
        return t[3] * (np.log(x[:, 2]) - stresses(x) @ t[:3])

    def gradient(x: Array, t: Array) -> Array:
        w, failed = log_hazard(x, t), x[:, 3]
        excess = np.exp(w) - failed
        return np.column_stack([-t[3] * excess[:, None] * stresses(x), (excess * w - failed) / t[3]])

    def loss(x: Array, t: Array) -> Array:
        w = log_hazard(x, t)
        return np.exp(w) - x[:, 3] * (w + np.log(t[3]))

    n, test_length = 8000, 3.0
    spans = [(1.1, 0, -5, 5), (0.45, 0.2, 0, 2), (2.2, 1, 0, 6), (1.7, 1, 0.2, 6)]
    truth, x = np.array([span[0] for span in spans]), rng.uniform([358, 0.8], [423, 1.6], (n, 2))
    life = np.exp(stresses(x) @ truth[:3]) * rng.weibull(truth[3], n)
    return oracle_case(np.column_stack([x, np.minimum(life, test_length), life < test_length]), gradient, spans, loss)


PROBLEMS = (
    *(modal_receptance, building_energy, xray_transmission, rabi_chevron, mogi_volcano, ces_production, oral_dosing),
    *(gent_rubber, kepler_velocity, sabr_smile, johnson_cook, penman_monteith, buried_dipoles, weibull_lifetimes),
)
