"""An FMI 2 or 3 model as a simulator, through FMPy. `fmu_run.py` runs it."""

import contextlib
import functools
import importlib.util
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

from lpigd_dist.errors import JobError
from lpigd_dist.oracles.answers import answer_each
from lpigd_dist.oracles.bundle import Bundle, fingerprint_of
from lpigd_dist.oracles.fmu_instance import Experiment
from lpigd_dist.oracles.fmu_variables import find_variables
from lpigd_dist.oracles.protocol import Evaluate, Signature
from lpigd_dist.oracles.scratch import call_folder, sweep


@dataclass(frozen=True)
class FmuOracle:
    signature: Signature
    path: Path
    variables: Mapping[str, str]  # the FMU's name for each of the job's
    experiment: Experiment
    is_exchange: bool  # model exchange, or else co-simulation
    bundle: Bundle
    version: str | None
    formats: Mapping[str, str] = field(default_factory=dict)

    def fingerprint(self) -> str:
        parts = self.bundle.digests[self.path], self.variables, astuple(self.experiment)
        return fingerprint_of(self.signature, self.version, *parts, *(["model-exchange"] if self.is_exchange else []))

    def files(self) -> tuple[Path | None, tuple[Path, ...]]:
        return self.bundle.files()

    @contextlib.contextmanager
    def open(self, folder: Path | None = None) -> Iterator[Evaluate]:
        import fmpy

        from lpigd_dist.oracles.fmu_run import Runner

        self.bundle.verify(folder)
        path = self.bundle.locate(self.path, folder)
        if fmpy.platform not in (platforms := fmpy.supported_platforms(str(path))):
            raise JobError(f"{self.path} has no binary for {fmpy.platform}, only {platforms}. Export it for this one.")
        sweep(scratch := Path(tempfile.gettempdir()))
        with call_folder(scratch, timeout=None) as unpacked:
            fmpy.extract(str(path), str(unpacked))
            runner = Runner(
                unpacked, _describe(path), self.signature, self.variables, self.experiment, self.is_exchange
            )
            yield functools.partial(answer_each, runner.call, self.signature)


def fmu_oracle(
    path: Path,
    signature: Signature,
    renamed: Mapping[str, str],
    experiment: Experiment,
    interface: str | None,
    version: str | None,
) -> FmuOracle:
    if importlib.util.find_spec("fmpy") is None:
        raise JobError("[oracle] fmu needs FMPy: pip install 'lpigd-dist[fmu]'.")
    bundle = Bundle.of(path.parent, [path])
    names = (*signature.inputs, *signature.parameters, *signature.along[1:], *signature.outputs)
    if unknown := [name for name in renamed if name not in names]:
        raise JobError(f"[oracle] variables: {unknown[0]!r} is not one of the job's names: {', '.join(names)}.")
    if signature.along and experiment.stop_time is not None:
        raise JobError("[oracle] stop_time cannot be used with [data] along: a trajectory stops at its last row.")
    variables = {name: renamed.get(name, name) for name in names}
    description = _describe(path)
    offered = {"model-exchange": description.modelExchange, "co-simulation": description.coSimulation}
    if interface and not offered[interface]:
        raise JobError(f"[oracle] interface: {path.name} does not offer {interface}. Remove the key.")
    try:
        find_variables(description, signature, variables)
    except JobError as error:
        raise JobError(f"{path.name}: {error}") from None
    # With model exchange the integrator's error is controlled. A co-simulation FMU may take coarse steps of its own.
    is_exchange = bool(description.modelExchange) and interface != "co-simulation"
    return FmuOracle(signature, path, variables, experiment, is_exchange, bundle, version)


def _describe(path: Path) -> Any:
    import fmpy

    try:
        description = fmpy.read_model_description(str(path), validate=False)  # many tools' exports fail the schema
    except Exception as error:
        raise JobError(f"[oracle] fmu: {path} is not an FMU: {error}") from None
    if description.fmiVersion == "1.0" or not (description.coSimulation or description.modelExchange):
        raise JobError(f"[oracle] fmu: export {path.name} as FMI 2 or 3, for co-simulation or model exchange.")
    return description
