"""The answer of a fit, and its stored form."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lpigd_dist.calls import Array
from lpigd_dist.errors import JobError
from lpigd_dist.report.answer import Answer
from lpigd_dist.report.summary import figures, parameter_table, summary
from lpigd_dist.report.templating import render

if TYPE_CHECKING:
    from lpigd_dist.job.job import Job

FORMAT = 1
FILE = "result.json"
NODES_FILE = "nodes.npy"


@dataclass(frozen=True, eq=False)
class Step:
    """How the fit stood after one iteration. `callback` gets each, and `Result.history` keeps them."""

    names: tuple[str, ...] = field(repr=False)
    theta: Array
    loss: float | None
    error_estimate: float | None
    nodes: int
    rounds: int
    calls: int  # so far, replayed ones included
    seconds: float

    @property
    def parameters(self) -> dict[str, float]:
        return dict(zip(self.names, self.theta.tolist(), strict=True))


Callback = Callable[[Step], object]


@dataclass(frozen=True, eq=False, repr=False)
class Result(Answer):
    """The fields of result.json, and what else a fit knows."""

    history: tuple[Step, ...] = field(default=(), kw_only=True)
    fitted: Array | None = field(default=None, kw_only=True)  # (rows, outputs)
    node_inputs: Array | None = field(default=None, kw_only=True)  # (nodes, inputs); a category is its index
    job: "Job | None" = field(default=None, kw_only=True)  # in the process that made the fit
    folder: Path | None = field(default=None, kw_only=True)  # where its journal is

    def __getstate__(self) -> dict[str, Any]:
        """A pickle leaves the job out, since its function may be one that cannot be pickled."""
        return vars(self) | {"job": None}

    @property
    def format(self) -> int:
        return FORMAT

    @property
    def theta(self) -> Array:
        return np.array(list(self.parameters.values()), dtype=float)

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT} | {name: getattr(self, name) for name in _STORED}

    def to_json(self) -> str:
        """One field a line, which stays readable however large the covariance is."""
        lines = (f'  "{name}": {json.dumps(value, allow_nan=False)}' for name, value in self.to_dict().items())
        return "{\n" + ",\n".join(lines) + "\n}"

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Result":
        given = {name: stored[name] for name in _STORED if name in stored}
        given.setdefault("intervals", dict.fromkeys(stored.get("parameters", ())))  # 0.2.0 and earlier stored none
        return cls(**given)

    @classmethod
    def load(cls, path: str | Path) -> "Result":
        """Read an output folder or its result.json. `history` and `fitted` are not read."""
        file = Path(path, FILE) if Path(path).is_dir() else Path(path)
        if Path(path).is_dir() and not file.exists():
            raise JobError(f"No fit has ended in {path}. Give a fit's output folder; if it was killed, run it again.")
        stored = read_stored(file, FORMAT)
        try:
            result = cls.from_dict(stored)
            usable = all(map(math.isfinite, result.parameters.values()))
        except (TypeError, AttributeError):
            usable = False
        if not usable:
            raise JobError(f"{file} is not the result of a fit. Give a fit's output folder, or its {FILE}.")
        return replace(result, node_inputs=_stored_nodes(file, result.nodes), folder=file.parent.absolute())

    def __repr__(self) -> str:
        return summary(self)

    def _repr_html_(self) -> str:
        shown = {"verdict": self.status, "message": self.message, "warnings": self.warnings}
        return render("notebook.html", shown | {"table": parameter_table(self), "figures": figures(self)})


_STORED = tuple(each.name for each in fields(Answer))


def _stored_nodes(result_file: Path, count: int) -> Array | None:
    """From nodes.npy beside result.json, or nodes.N.npy beside result.N.json. A result is whole without them."""
    name = re.fullmatch(r"result((?:\.\d+)?)\.json", result_file.name)
    if name is None:
        return None
    try:
        nodes = np.load(result_file.with_name(NODES_FILE).with_suffix(f"{name[1]}.npy"))
    except (OSError, ValueError, EOFError):
        return None
    return nodes if len(nodes) == count else None  # an earlier release may have replaced the result alone


def number(value: float | None) -> float | None:
    """A plain float, or None for a value that does not exist."""
    return float(value) if value is not None and math.isfinite(value) else None


def read_stored(file: Path, newest: int) -> dict[str, Any]:
    """A JSON file that a fit wrote, in any format up to `newest`."""
    try:
        stored = json.loads(file.read_bytes())
        newer = stored["format"] > newest
    except OSError as error:
        raise JobError(f"Cannot read {file}: {error.strerror}. Give the output folder of a fit.") from None
    except (ValueError, KeyError, TypeError):
        raise JobError(f"{file} was not written by a fit. Give the output folder of a fit.") from None
    if newer:
        raise JobError(f"{file} has format {stored['format']}, from a later release. Upgrade lpigd-dist to read it.")
    return stored
