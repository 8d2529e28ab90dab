"""What makes a benchmark problem of rows, a model and its true parameters."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from lpigd_dist.bench.calls.case import Block, Case
from lpigd_dist.calls import Array
from lpigd_dist.solver.problem import Parameter, Problem

Span = tuple[float, float, float, float]  # a parameter's true value, start, minimum and maximum


def simulator_case(rng: Generator, x: Array, model: Block, spans: Sequence[Span], noise: float | Array) -> Case:
    """Rows that the model gives at the true parameters, plus Gaussian noise. Several outputs come with their sigmas."""
    case = oracle_case(x, model, spans)
    y = model(x, np.array([span[0] for span in spans])).reshape(len(x), -1)
    y += noise * rng.normal(size=y.shape)
    outputs = tuple(f"y{j + 1}" for j in range(y.shape[1]))
    sigma = np.atleast_2d(noise) if np.ndim(noise) else None
    return replace(case, problem=replace(case.problem, y=y, outputs=outputs, sigma=sigma))


def oracle_case(x: Array, oracle: Block, spans: Sequence[Span], loss: Block | None = None) -> Case:
    """Rows without measurements, which makes `oracle` a gradient oracle."""
    parameters = tuple(Parameter(f"t{j + 1}", *span[1:]) for j, span in enumerate(spans))
    inputs = tuple(f"x{j + 1}" for j in range(x.shape[1]))
    truth = np.array([np.clip(true, low, high) for true, _, low, high in spans], dtype=float)
    return Case("", Problem(x, parameters, inputs), oracle, loss, truth)
