"""The problems of one benchmark run: a folder's jobs, or generated ones."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from lpigd_dist import api
from lpigd_dist.bench.calls.case import Block, Case
from lpigd_dist.bench.calls.generated import GENERATED, SETS, generate
from lpigd_dist.calls import Array, Calls
from lpigd_dist.errors import JobError, OracleError
from lpigd_dist.job.job import Job
from lpigd_dist.oracles.protocol import Evaluate, Oracle, Signature
from lpigd_dist.oracles.python import PythonOracle, Reference

Draw = Callable[[int], Case]  # a problem's rows for a seed


def choose(wanted: Sequence[str] | None, known: Sequence[str], what: str) -> list[str]:
    """The wanted names, repeated or separated by commas; all of them if none is wanted."""
    names = [name for text in wanted or () for name in text.split(",")]
    for name in names:
        if name not in known:
            raise JobError(f"There is no {what} {name!r}. Choose from: {', '.join(known)}.")
    return names or list(known)


def problems(folder: Path | None, wanted: Sequence[str] | None) -> Iterator[Draw]:
    """Each problem in turn. A job's oracle is open until the next one is asked for; seed 0 gives its own rows."""
    if folder is None:
        yield from (partial(generate, name) for name in _generated_names(wanted))
        return
    files = job_files(folder)
    for name in choose(wanted, list(files), "job"):
        with ExitStack() as stack:
            yield partial(_draw, _open_job(name, files[name], stack))


def job_files(folder: Path) -> dict[str, Path]:
    """Each job.toml in the folder or one level below it, by its folder's name."""
    files = sorted([*folder.glob("job.toml"), *folder.glob("*/job.toml")])
    if not files:
        raise JobError(f"{folder} holds no job.toml, nor does a folder in it.")
    return {file.parent.resolve().name: file for file in files}


def _generated_names(wanted: Sequence[str] | None) -> list[str]:
    """The held-out set if none is wanted. The name of a set stands for its problems."""
    names = choose(wanted or ["held_out"], [*GENERATED, *SETS], "problem")
    return list(dict.fromkeys(each for name in names for each in SETS.get(name, [name])))


def _draw(case: Case, seed: int) -> Case:
    return case.resampled(seed) if seed else case


def _open_job(name: str, file: Path, stack: ExitStack) -> Case:
    job = api.load(file)
    _refuse_unjudged(job, file)
    signature, case_loss = job.oracle.signature, None
    evaluate = _open_beside(job.oracle, "{}_many", signature, stack) or stack.enter_context(job.oracle.open())
    if signature.kind == "gradient":
        losses = _open_beside(job.oracle, "loss_many", replace(signature, kind="simulator", outputs=("loss",)), stack)
        case_loss = losses and _first_column(losses)
    case = Case(name, job.problem, partial(_values, evaluate), case_loss, method=job.method)
    for failure in evaluate(_calls(job.problem.x[:1], case.start)).failures.values():
        raise OracleError(f"The oracle of {file} failed at the first row and the start values:\n{failure.message}")
    return replace(case, near_optimum=_reference(file.with_name("reference.json"), signature))


def _refuse_unjudged(job: Job, file: Path) -> None:
    has_prior = any(parameter.prior for parameter in job.problem.parameters)
    if job.method.loss != "squared" or job.problem.along is not None or has_prior:
        raise JobError(
            f"{file} has a prior, trajectories or a loss other than the squared one, which the benchmark cannot judge. "
            "Pick the other jobs with --problem."
        )


def _open_beside(oracle: Oracle, pattern: str, signature: Signature, stack: ExitStack) -> Evaluate | None:
    """A vectorised function in the same module as a Python oracle, if it has one of this name."""
    if not (isinstance(oracle, PythonOracle) and isinstance(oracle.target, Reference)):
        return None
    target = replace(oracle.target, name=pattern.format(oracle.target.name))
    try:
        return stack.enter_context(replace(oracle, signature=signature, target=target, vectorized=True).open())
    except JobError:
        return None


def _reference(file: Path, signature: Signature) -> Array | None:
    if not file.exists():
        return None
    try:
        parameters = json.loads(file.read_text())["parameters"]
        return np.array([parameters[name] for name in signature.parameters], dtype=float)
    except (ValueError, KeyError, TypeError) as error:
        raise JobError(f'{file} needs a number for each parameter under "parameters": {error!r}') from error


def _calls(x: Array, theta: Array) -> Calls:
    return Calls(x, theta[None], np.zeros(len(x), dtype=np.intp))


def _values(evaluate: Evaluate, x: Array, theta: Array) -> Array:
    """NaN where a call failed. An oracle skips what is left of a slow batch, so that is asked for again."""
    replies = evaluate(_calls(x, theta))
    values = np.array(replies.values)
    while skipped := [at for at, failure in replies.failures.items() if failure.kind == "skipped"]:
        replies = evaluate(_calls(x[len(x) - len(skipped) :], theta))
        values[len(x) - len(skipped) :] = replies.values
    return values


def _first_column(evaluate: Evaluate) -> Block:
    return lambda x, theta: _values(evaluate, x, theta)[:, 0]
