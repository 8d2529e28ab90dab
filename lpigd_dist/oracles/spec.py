"""The job's [oracle] table, and the oracle that it describes. Workers never import this module."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from lpigd_dist.errors import JobError
from lpigd_dist.oracles.bundle import absolute, listed_files
from lpigd_dist.oracles.protocol import Oracle, Signature
from lpigd_dist.oracles.python import python_oracle


class OracleSpec(BaseModel):
    """The [oracle] table."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    simulate: str | Callable[..., Any] | None = None
    gradient: str | Callable[..., Any] | None = None
    timeout: float | None = Field(None, gt=0, allow_inf_nan=False)
    version: str | None = Field(None, coerce_numbers_to_str=True)
    files: tuple[str, ...] = ()
    vectorized: bool = False

    @property
    def kind(self) -> Literal["simulator", "gradient"]:
        return "simulator" if self.gradient is None else "gradient"

    @model_validator(mode="after")
    def _one_oracle(self) -> Self:
        if (self.simulate is None) == (self.gradient is None):
            raise ValueError("give exactly one of simulate and gradient")
        return self


def build_oracle(spec: OracleSpec, signature: Signature, folder: Path) -> Oracle:
    """The oracle of a job in `folder`. It raises JobError, and makes no call."""
    folder = absolute(folder, ".")
    function = spec.simulate if spec.gradient is None else spec.gradient
    assert function is not None
    if spec.vectorized and signature.along:
        raise JobError("[oracle] vectorized cannot be used with [data] along: a trajectory is already one call.")
    files = listed_files(folder, spec.files)
    return python_oracle(function, signature, folder, vectorized=spec.vectorized, files=files, version=spec.version)
