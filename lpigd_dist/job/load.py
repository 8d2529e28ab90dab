"""A job's tables, from its file and from options, validated but not yet joined to rows."""

import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from lpigd_dist.errors import JobError
from lpigd_dist.job.job import Hosted, Source
from lpigd_dist.job.rows import observable_labels, read_file
from lpigd_dist.job.schema import OPTIMIZER_KEYS, DataTable, MethodTable, RunTable, ServeTable, read_parameters
from lpigd_dist.job.validation import listing, nearest, suggestion, validate
from lpigd_dist.oracles.protocol import Oracle, Signature
from lpigd_dist.oracles.spec import OracleSpec, build_oracle
from lpigd_dist.oracles.table import KEYS as ORACLE_KEYS
from lpigd_dist.solver.losses import LOSSES
from lpigd_dist.solver.optimize import optimizers_taking
from lpigd_dist.solver.problem import Method, Parameter
from lpigd_dist.workers.protocol import RunSettings

Kind = Literal["simulator", "gradient"]

MODELS: dict[str, type[BaseModel]] = {
    "data": DataTable,
    "oracle": OracleSpec,
    "method": MethodTable,
    "run": RunTable,
    "serve": ServeTable,
}
TABLE_OF = {key: table for table, model in MODELS.items() for key in model.model_fields}
PATHS = ("file", "prior_covariance", "ca", "cert", "key")  # as options, these are relative to the current folder
# A key added at the end of a job lands under [parameters]. Unlike mu or step, these are seldom a parameter's name.
STRAYS = ("tolerance", "max_calls", "seed", "workers", "cpus", "gpus", "timeout")
LAUNCH_KEYS = ("out", "callback", "start", "fresh", "progress")  # options of a fit that no table has
SIMULATOR_KEYS = ("outputs", "sigma", "absolute_sigma", "transform", "along", "observable")
# Options that leave the job file true to what one call is, so that `predict` can rely on the file.
SAME_ORACLE = {
    *("file", "header", "skip_lines", "sheet", "hidden_rows", "where", "missing", "missing_values", "dates"),
    *("sigma", "absolute_sigma", "transform", "timeout", "failed_rows"),
}
LONGEST_JOB = 10_000_000  # characters; a list of 100,000 categories takes a fifth of it
DEEPEST = 100  # levels of tables and lists
# tomllib's memory grows with the square of the number of a key's parts.
LONG_KEY = re.compile(
    r"""(?:^|[{,\[])(?:[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.)""" + f"{{{DEEPEST}}}", re.M
)


@dataclass(frozen=True)
class Tables:
    """On gRPC servers, `oracle` is None and `parameters` may be empty: the servers describe their own."""

    name: str
    folder: Path
    data: DataTable
    oracle: OracleSpec | None
    parameters: tuple[Parameter, ...]
    method: Method
    run: RunSettings
    timeout: float | None
    limits: dict[str, tuple[float, float]]
    source: Source | None = None
    prior_covariance: Any = None  # as it was given
    labels: dict[float, str] = field(default_factory=dict)  # see `Signature.labels`

    def signature(self, kind: Kind) -> Signature:
        data = self.data
        names = tuple(parameter.name for parameter in self.parameters)
        return Signature(kind, data.inputs, data.outputs, names, data.steps, data.categories, self.labels)

    def check_kind(self, kind: Kind) -> None:
        """Refuse keys that mean nothing to this kind of oracle."""
        if kind == "simulator" and not self.data.outputs:
            raise JobError("[data] outputs is missing. Name the measured columns, in the simulator's order.")
        if LOSSES[self.method.loss].scale_from == "nothing" and set(self.data.transform) - {"none"}:
            raise JobError(
                f'[data] transform does not go with loss = "{self.method.loss}", which already sets the noise of the '
                'measurements as they are. Remove transform, or use loss = "squared".'
            )
        if kind == "gradient" and (own := [each.name for each in self.parameters if each.per]):
            raise JobError(
                f"[parameters.{own[0]}] per applies only to a simulator: a group's step and errors come from its "
                "residuals, which a gradient oracle does not give. Return the outputs, or remove per."
            )
        if kind == "gradient":
            given = [f"[data] {key}" for key in SIMULATOR_KEYS if getattr(self.data, key)]
            given += ["[method] loss"] if self.method.loss != "squared" else []
            if given:
                raise JobError(
                    f"{given[0]} applies only to a simulator: a gradient oracle has its own loss, "
                    "and gets all its columns as inputs. Remove the key."
                )

    def build_oracle(self) -> tuple[Oracle, tuple[Parameter, ...]]:
        """The job's own oracle, and the parameters with the formats in which it sees them."""
        assert self.oracle is not None
        self.check_kind(self.oracle.kind)
        oracle = build_oracle(self.oracle, self.signature(self.oracle.kind), self.folder)
        formats = oracle.formats
        return oracle, tuple(replace(each, format=formats.get(each.name)) for each in self.parameters)


def read_source(path: str | os.PathLike[str]) -> Source:
    file = Path(path, "job.toml") if Path(path).is_dir() else Path(path)
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(LONGEST_JOB + 1)
    except OSError as error:
        raise JobError(f"Cannot read the job file {file}: {error.strerror}. `lpigd init DIR` writes one.") from None
    except UnicodeError:
        raise JobError(f"{file} is not UTF-8 text, so it is no job file. Give a .toml file, saved as UTF-8.") from None
    if len(text) > LONGEST_JOB:
        raise JobError(f"{file} has over {LONGEST_JOB:,} characters, the limit for a job file. Is it the data file?")
    return Source(Path(os.path.normpath(file.absolute())), text)


def job_name(path: Path) -> str:
    return path.parent.name if path.name == "job.toml" else path.stem


def parse(source: Source, options: Mapping[str, Any]) -> Tables:
    """A job file, with `options` in place of its keys."""
    written = _read_toml(source)
    given = [key for key, value in options.items() if value is not None]
    try:
        _refuse_strays(written.get("parameters"))
        tables = make_tables(job_name(source.path), source.path.parent, written, options)
    except JobError as error:
        raise JobError(f"{source.path}{f' (with {listing(given)} given)' if given else ''}: {error}") from None
    changed = {key for key in given if TABLE_OF[key] in ("data", "oracle")}
    return replace(tables, source=source if changed <= SAME_ORACLE else None)


def _read_toml(source: Source) -> dict[str, Any]:
    too_deep = JobError(f"{source.path} nests its tables or lists over {DEEPEST} deep, which no key needs. Correct it.")
    if LONG_KEY.search(source.text):
        raise too_deep
    try:
        written = tomllib.loads(source.text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        pasted = " The file has no-break spaces; make them plain ones." if "\u00a0" in source.text else ""
        raise JobError(f"{source.path} is not valid TOML: {str(error)[:300]}. Correct that line.{pasted}") from None
    level: list[Any] = [written]
    for _ in range(DEEPEST):
        nested = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [value for values in nested for value in values]
    if level:
        raise too_deep
    return written


def _refuse_strays(parameters: object) -> None:
    for name in STRAYS:
        if isinstance(parameters, Mapping) and isinstance(parameters.get(name), int | float):
            raise JobError(
                f"{name} stands under [parameters]. Move it to [{TABLE_OF[name]}], "
                f"or if it is to be fitted, write {name} = {{ start = {parameters[name]} }}."
            )


def make_tables(name: str, folder: Path, written: Mapping[str, Any], options: Mapping[str, Any]) -> Tables:
    tables = _override(_known_tables(written), options)
    run = validate(RunTable, tables["run"], "[run]", TABLE_OF).settings(folder)
    served = run.on[0].startswith("grpc")
    oracle, timeout = _oracle(tables["oracle"], served)
    method = validate(MethodTable, tables["method"], "[method]", TABLE_OF)
    return Tables(
        name=name,
        folder=folder,
        data=validate(DataTable, tables["data"], "[data]", TABLE_OF),
        oracle=oracle,
        parameters=() if served and not written.get("parameters") else read_parameters(written.get("parameters")),
        method=method.method(),
        prior_covariance=method.prior_covariance,
        run=run,
        timeout=timeout,
        limits=validate(ServeTable, tables["serve"], "[serve]", TABLE_OF).limits,
    )


def _known_tables(written: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    known = [*MODELS, "parameters"]
    for name, table in written.items():
        if name in TABLE_OF:
            raise JobError(f"{name} stands outside any table. Move it under [{TABLE_OF[name]}].")
        if name not in known:
            raise JobError(f"A job has no table [{name}]. {suggestion(name, known, 'Its tables are')}")
        if not isinstance(table, Mapping):
            raise JobError(f"{name} must be a table. Write [{name}] once, with its keys on the lines below.")
    return {name: dict(written.get(name, {})) for name in MODELS}


def _override(tables: dict[str, dict[str, Any]], options: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    for key in options:
        if key not in TABLE_OF:
            advice = nearest(key, [*TABLE_OF, *LAUNCH_KEYS]) or (
                f"The options are {listing(LAUNCH_KEYS)}, and the keys of a job's [method], [run], [data] and "
                "[oracle]. Starts and bounds go in the parameters: {'rate': {'start': 1, 'min': 0, 'max': 5}}."
            )
            raise JobError(f"There is no option {key!r}. {advice}")
    given = {key: value for key, value in options.items() if value is not None}
    for key in _displaced(given):
        tables[TABLE_OF[key]].pop(key, None)
    for key, value in given.items():
        is_path = key in PATHS and isinstance(value, str | os.PathLike)
        tables[TABLE_OF[key]][key] = Path(value).absolute() if is_path else value
    return tables


def _displaced(options: Mapping[str, Any]) -> list[str]:
    """The file's keys that these options leave without a meaning."""
    keys = []
    if "tolerance" in options or "epsilon" in options:
        keys += ["tolerance", "epsilon"]
    if options.get("nodes", "grid") != "grid":
        keys += ["points", "degree", "bandwidth", "kernel"]
    if "optimizer" in options:
        keys += [key for key in OPTIMIZER_KEYS if options["optimizer"] not in optimizers_taking(key)]
    if any(key in options for key in ORACLE_KEYS):
        keys += ORACLE_KEYS
    return keys


def _oracle(table: dict[str, Any], served: bool) -> tuple[OracleSpec | None, float | None]:
    """The spec and its timeout. On gRPC servers only the timeout counts, and the table need name no oracle."""
    if not table and not served:
        raise JobError('[oracle] is missing. Name one, such as simulate = "model.py:simulate", or run on grpc://.')
    if served and not any(key in table for key in ORACLE_KEYS):
        table = table | {"simulate": "server:oracle"}
    spec = validate(OracleSpec, table, "[oracle]", TABLE_OF)
    return None if served else spec, spec.timeout


def load_hosted(path: str | os.PathLike[str], **options: Any) -> Hosted:
    """What `lpigd serve` hosts: the job's oracle on local workers. Only a long table's file is read, for its labels."""
    tables = parse(read_source(path), options | {"on": "local"})
    numeric = [name for name in (*tables.data.inputs, *tables.data.trajectory) if name not in tables.data.categories]
    for name in tables.limits:
        if name not in numeric:
            others = suggestion(name, numeric, "Those are")
            raise JobError(f"{path}: [serve] limits names {name!r}, which is no numeric input. {others}")
    if tables.data.observable:
        if tables.data.file is None:
            raise JobError(f"{path}: [data] file is missing. With observable, a server takes its labels from there.")
        rows = read_file(tables.folder / tables.data.file, tables.data, fitting=False)
        tables = replace(tables, labels=observable_labels(rows, tables.data))
    oracle, parameters = tables.build_oracle()
    return Hosted(tables.name, oracle, parameters, tables.run, tables.timeout, tables.limits)
