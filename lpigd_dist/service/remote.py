"""Joining a job to the oracle that its servers describe."""

import hashlib
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lpigd_dist.errors import JobError
from lpigd_dist.oracles.protocol import Evaluate, Signature
from lpigd_dist.service.channels import targets
from lpigd_dist.service.description import UNLIMITED, Description
from lpigd_dist.service.survey import survey
from lpigd_dist.service.translation import check_names
from lpigd_dist.solver.problem import Parameter, Problem
from lpigd_dist.workers.protocol import RunSettings


@dataclass(frozen=True)
class RemoteOracle:
    """Stands in a job for the oracle on its servers."""

    signature: Signature  # the job's names, in the job's order
    served: Description
    timeout: float | None = None  # the job's; servers enforce it, since only they know when a call leaves the queue

    @property
    def formats(self) -> Mapping[str, str]:
        return {parameter.name: parameter.format for parameter in self.served.parameters if parameter.format}

    def fingerprint(self) -> str:
        # The journal knows columns by position, so the job's order of names is part of what a value means.
        return hashlib.sha256(repr((self.served.fingerprint, self.signature)).encode()).hexdigest()

    def files(self) -> tuple[Path | None, tuple[Path, ...]]:
        return None, ()

    def open(self, folder: Path | None = None) -> AbstractContextManager[Evaluate]:
        raise JobError("This job's oracle is on a server: run it with --on grpc://HOST:PORT.")


def describe(settings: RunSettings) -> Description:
    """The oracle on the servers in `settings.on`, with the bounds and input ranges that all of them allow."""
    common, *others = (server.description for server in survey(targets(settings)))
    for other in others:
        theirs = {parameter.name: parameter for parameter in other.parameters}
        common = replace(
            common,
            parameters=tuple(_narrowed(ours, theirs.get(ours.name, ours)) for ours in common.parameters),
            limits={
                name: _overlap(common.limits.get(name, UNLIMITED), other.limits.get(name, UNLIMITED))
                for name in {*common.limits, *other.limits}
            },
        )
    return common


def attach(
    served: Description, signature: Signature, problem: Problem, timeout: float | None = None
) -> tuple[RemoteOracle, Problem, tuple[str, ...]]:
    """The job's oracle, its problem within the server's bounds, and warnings. Raises JobError if they do not match."""
    check_names(signature, served.signature)
    _check_rows(served, signature, problem)
    hosts = {parameter.name: parameter for parameter in served.parameters}
    parameters, warnings = [], []
    for parameter in problem.parameters:
        if parameter.name in hosts:
            parameters.append(_within(parameter, hosts[parameter.name]))
        elif parameter.fixed:
            # The host's own job file, used to fit, lists the fixed parameters that the server hides.
            parameters.append(parameter)
            warnings.append(
                f"The server takes no parameter {parameter.name!r}, so the job's fixed value for it had no effect. "
                "If the oracle has one, its host sets it."
            )
        else:
            raise JobError(
                f"The server's oracle has no parameter {parameter.name!r} to fit. "
                f"It has {', '.join(map(repr, hosts))}. Correct the name in [parameters], or remove it."
            )
    return RemoteOracle(signature, served, timeout), replace(problem, parameters=tuple(parameters)), tuple(warnings)


def _overlap(one: tuple[float, float], other: tuple[float, float]) -> tuple[float, float]:
    return max(one[0], other[0]), min(one[1], other[1])


def _narrowed(parameter: Parameter, host: Parameter) -> Parameter:
    low, high = _overlap((parameter.min, parameter.max), (host.min, host.max))
    return replace(parameter, min=low, max=high, format=host.format)


def _within(parameter: Parameter, host: Parameter) -> Parameter:
    narrowed = _narrowed(parameter, host)
    allowed = f"The server allows {parameter.name!r} from {host.min:g} to {host.max:g}"
    if not host.min <= parameter.start <= host.max:
        raise JobError(f"{allowed}, but the fit starts it at {parameter.start:g}. Move its start in [parameters].")
    if narrowed.min == narrowed.max and not parameter.fixed:
        raise JobError(f"{allowed}, which leaves it no room within the job's bounds. Widen those, or fix it.")
    return narrowed


def _check_rows(served: Description, signature: Signature, problem: Problem) -> None:
    columns = dict(zip(signature.inputs, problem.x.T, strict=True))
    if problem.along is not None:
        columns.update(zip(signature.along, problem.along.T, strict=True))
    for name, (low, high) in served.limits.items():
        outside = np.flatnonzero((columns[name] < low) | (columns[name] > high))
        if len(outside):
            first = outside[0]
            row = first if problem.row_numbers is None else problem.row_numbers[first]
            raise JobError(
                f"The server limits {name!r} to the range {low:g} to {high:g}, but {len(outside):,} of the rows lie "
                f"outside it; the first is row {row}, with {columns[name][first]:g}. "
                "Remove those rows, or ask the host for a wider range."
            )
