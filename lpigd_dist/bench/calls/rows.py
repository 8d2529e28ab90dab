"""What the coordinator spends as rows or parameters grow. Each fit has a fresh process, for its peak memory."""

import inspect
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from threadpoolctl import threadpool_limits

from lpigd_dist import system
from lpigd_dist.api import run
from lpigd_dist.bench.calls.baseline import StandIn
from lpigd_dist.bench.calls.builders import simulator_case
from lpigd_dist.bench.calls.case import Case, Counter
from lpigd_dist.bench.calls.judge import central_differences, first_steps
from lpigd_dist.bench.calls.tuning_set import RESPONSE_SPANS, response
from lpigd_dist.calls import Array, Calls, drive
from lpigd_dist.failed_rows.solver import RowDroppingSolver
from lpigd_dist.report.result import Result
from lpigd_dist.solver.problem import Method, Parameter, Problem
from lpigd_dist.streaming.solver import StreamedSolver
from lpigd_dist.streaming.table import is_streamed

# Numbers in one block of the judge's pass over the rows, so that it needs less memory than the fit.
BLOCK = 1_000_000
# Rows of the problem with many parameters, and its ridge, which keeps it well conditioned.
WIDE_ROWS, RIDGE = 20_000, 0.01
JOB = """
data = { file = "rows", inputs = ["x1", "x2", "x3"], outputs = ["y"] }
oracle = { simulate = "model.py:response", vectorized = true }
[parameters]
""" + "\n".join(
    f"t{j} = {{ start = {start}, min = {low}, max = {high} }}" for j, (_, start, low, high) in enumerate(RESPONSE_SPANS)
)


@dataclass(frozen=True)
class Footprint:
    oracle: str
    rows: int
    parameters: int
    status: str
    calls: int
    rounds: int
    seconds: float  # CPU time outside the oracle
    peak_mib: int  # the data included
    error: float  # in standard errors; for the gradient oracle, the all-rows gradient over that at the start


def measure_rows(n: int, width: int) -> Footprint:
    return _in_fresh_process(partial(_tall, n), _distance_of_one, width)


def measure_parquet(n: int, width: int, folder: Path) -> Footprint:
    """A whole fit with its output folder, from files that are deleted afterwards. They take 75 bytes a row."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        (rows := Path(scratch, "rows")).mkdir()
        for index, case in enumerate(_tall_parts(n)):
            assert case.problem.y is not None
            frame = pl.DataFrame(np.hstack([case.problem.x, case.problem.y]), schema=["x1", "x2", "x3", "y"])
            frame.write_parquet(rows / f"{index:05}.parquet")
        Path(scratch, "model.py").write_text(f"import numpy as np\nArray = np.ndarray\n{inspect.getsource(response)}")
        Path(scratch, "job.toml").write_text(JOB)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            found, seconds, peak = pool.submit(_fit_folder, Path(scratch), width).result()
    error = _newton_distance(_tall_parts(n), found.theta)
    shape = "simulator, Parquet", n, len(found.theta)
    return Footprint(*shape, found.status, found.oracle_calls, found.rounds, seconds, peak, error)


def _fit_folder(folder: Path, width: int) -> tuple[Result, float, int]:
    began = time.process_time()
    found = replace(run(folder, out=folder / "out", workers=width), fitted=None)
    return found, time.process_time() - began, system.peak_memory() >> 20


def measure_parameters(p: int, width: int) -> Footprint:
    return _in_fresh_process(partial(_wide, p), _relative_gradient, width)


def _in_fresh_process(build: Callable[[], Case], judge: Callable[[Case, Array], float], width: int) -> Footprint:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, build, judge, width).result()


def _measure(build: Callable[[], Case], judge: Callable[[Case, Array], float], width: int) -> Footprint:
    case = build()
    counter, began = Counter(case), time.process_time()
    solver = (StreamedSolver if is_streamed(case.problem, Method()) else RowDroppingSolver)(
        case.problem, Method(), width
    )
    with threadpool_limits(1, user_api="blas"):  # as in a real fit
        drive(solver.steps(), lambda step: counter.answer(step) if isinstance(step, Calls) else None)
        found = solver.solution()
    seconds = time.process_time() - began - counter.oracle_seconds
    peak = system.peak_memory() >> 20
    shape = "simulator" if case.is_simulator else "gradient", len(case.problem.x), len(case.start)
    return Footprint(*shape, found.status, counter.calls, counter.rounds, seconds, peak, judge(case, found.theta))


def _tall_parts(n: int) -> Iterator[Case]:
    return (_tall(min(BLOCK, n - at), seed) for seed, at in enumerate(range(0, n, BLOCK)))


def _tall(n: int, seed: int = 0) -> Case:
    rng = np.random.default_rng(seed)
    return simulator_case(rng, rng.uniform(-1, 1, (n, 3)), response, RESPONSE_SPANS, 0.1)


def _wide(p: int) -> Case:
    """Ridge regression of the second input on p random cosines of the first."""
    rng = np.random.default_rng(0)
    frequencies, phases = 3 * rng.normal(size=p), rng.uniform(0, 2 * np.pi, p)

    def gradient(x: Array, theta: Array) -> Array:
        features = np.sqrt(2 / p) * np.cos(x[:, :1] * frequencies + phases)
        return (features @ theta - x[:, 1])[:, None] * features + RIDGE * theta

    position = rng.random(WIDE_ROWS)
    x = np.column_stack([position, np.sin(5 * position) + 0.1 * rng.normal(size=WIDE_ROWS)])
    return Case("wide", Problem(x, tuple(Parameter(f"t{j}", 0.0) for j in range(p)), ("position", "height")), gradient)


def _distance_of_one(case: Case, theta: Array) -> float:
    return _newton_distance([case], theta)


def _newton_distance(parts: Iterable[Case], theta: Array) -> float:
    """The length of one Gauss-Newton step on all rows, which is the distance to a nearby optimum of a right model."""
    products, rows = np.zeros((len(theta) + 1, len(theta) + 1)), 0
    for case in parts:
        x, y, rows = case.problem.x, case.problem.y, rows + len(case.problem.x)
        assert y is not None
        for at in range(0, len(x), BLOCK):
            residuals = partial(StandIn(x[at : at + BLOCK], np.ones(1), y[at : at + BLOCK]).residuals, Counter(case))
            both = np.column_stack([central_differences(residuals, theta, first_steps(theta), case), residuals(theta)])
            products += both.T @ both
    fall = products[-1, :-1] @ np.linalg.solve(products[:-1, :-1], products[-1, :-1])
    return float(np.sqrt(fall * (rows - len(theta)) / (products[-1, -1] - fall)))


def _relative_gradient(case: Case, theta: Array) -> float:
    blocks = np.array_split(case.problem.x, 1 + len(case.problem.x) * len(theta) // BLOCK)
    end, start = (np.linalg.norm(sum(case.oracle(x, at).sum(axis=0) for x in blocks)) for at in (theta, case.start))
    return float(end / start)
