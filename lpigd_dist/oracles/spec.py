"""From the job's [oracle] table to the oracle that it describes."""

from collections.abc import Callable
from pathlib import Path

from lpigd_dist.errors import JobError
from lpigd_dist.oracles.bundle import absolute, listed_files
from lpigd_dist.oracles.command_plan import command_oracle
from lpigd_dist.oracles.fmu import fmu_oracle
from lpigd_dist.oracles.fmu_instance import Experiment
from lpigd_dist.oracles.protocol import Oracle, Signature
from lpigd_dist.oracles.python import python_oracle
from lpigd_dist.oracles.table import OracleSpec
from lpigd_dist.oracles.umbridge import umbridge_oracle

__all__ = ["OracleSpec", "build_oracle"]


def build_oracle(spec: OracleSpec, signature: Signature, folder: Path) -> Oracle:
    """The oracle of a job in `folder`. It raises JobError, and makes no call."""
    if signature.labels and (spec.key not in ("simulate", "command") or spec.vectorized):
        key = "vectorized" if spec.vectorized else spec.key
        raise JobError(f"[data] observable does not go with [oracle] {key}. Give each label its own output column.")
    if spec.key not in ("simulate", "gradient"):
        names = [*signature.inputs, *signature.parameters, *signature.along]
        if twice := [name for name in names if names.count(name) > 1]:
            raise JobError(f"{twice[0]!r} is both a column and a parameter, but {spec.key} goes by name. Rename one.")
    return _BUILDERS[spec.key](spec, signature, absolute(folder, "."))


def _python(spec: OracleSpec, signature: Signature, folder: Path) -> Oracle:
    if spec.vectorized and signature.along:
        raise JobError("[oracle] vectorized cannot be used with [data] along: a trajectory is already one call.")
    function, files = getattr(spec, spec.key), listed_files(folder, spec.files)
    return python_oracle(function, signature, folder, vectorized=spec.vectorized, files=files, version=spec.version)


def _umbridge(spec: OracleSpec, signature: Signature, folder: Path) -> Oracle:
    return umbridge_oracle(str(spec.umbridge), signature, spec.config, spec.layout, spec.jacobian, spec.version)


def _fmu(spec: OracleSpec, signature: Signature, folder: Path) -> Oracle:
    experiment = Experiment(spec.start_time, spec.stop_time, spec.step_size, spec.solver_tolerance)
    return fmu_oracle(
        absolute(folder, str(spec.fmu)), signature, spec.variables, experiment, spec.interface, spec.version
    )


_BUILDERS: dict[str, Callable[[OracleSpec, Signature, Path], Oracle]] = {
    "simulate": _python,
    "gradient": _python,
    "command": command_oracle,
    "umbridge": _umbridge,
    "fmu": _fmu,
}
