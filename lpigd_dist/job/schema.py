"""The keys of a job's tables, but for [oracle], which the oracles define."""

import datetime
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import numpy as np
import polars as pl
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, model_validator

from lpigd_dist.errors import JobError
from lpigd_dist.job.validation import listing, shown, validate
from lpigd_dist.solver.losses import LOSSES
from lpigd_dist.solver.optimize import OPTIMIZERS, optimizers_taking
from lpigd_dist.solver.problem import Method, Parameter, Prior
from lpigd_dist.workers.protocol import RunSettings

Item = TypeVar("Item")

SECONDS_IN = {
    "milliseconds": 0.001,
    "seconds": 1,
    "minutes": 60,
    "hours": 3600,
    "days": 86_400,
    "weeks": 7 * 86_400,
    "years": 365.25 * 86_400,
}
OPTIMIZER_KEYS = ("step", "batch")  # only some optimisers take these
MOST_TERMS = 200  # names and operators in a condition; polars' time to read one grows with the cube of their number
QUOTED = r"'[^']*'|\"[^\"]*\""


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool | np.bool_):
        raise ValueError(f"give a number, not {str(value).lower()}")
    return value


def _not_nan(value: float) -> float:
    if math.isnan(value):
        raise ValueError("give a number, not nan")
    return value


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) or not isinstance(value, Iterable) else value


def _sigma(value: Any) -> float | str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool) or not isinstance(value, int | float | np.number) or not 0 < value < math.inf:
        raise ValueError(f"{shown(value)} cannot be a sigma. Give a positive number or a column's name")
    return float(value)


def _code(value: Any) -> float | str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool) or not isinstance(value, int | float | np.number):
        raise ValueError(f"{shown(value)} cannot be a code for no value. Give a number or text")
    return float(value) if math.isfinite(value) else str(value)  # a result stores it, and JSON has no infinity


def _unit(name: str) -> str:
    unit = name.lower().removesuffix("s") + "s"
    if unit not in SECONDS_IN:
        raise ValueError(f"{shown(name)} is no unit of time. Give one of {', '.join(SECONDS_IN)}")
    return unit


def _unit_alone(value: object) -> object:
    return {"unit": value} if isinstance(value, str) else value


def _moment_as_text(value: object) -> object:
    return str(value) if isinstance(value, datetime.date | datetime.time | np.datetime64) else value


def _condition(text: str) -> str:
    if len(re.findall(r"[-+*/%|&^<>=:]+|[a-zA-Z_]\w*", re.sub(QUOTED, "", text))) > MOST_TERMS:
        raise ValueError(f"it has over {MOST_TERMS} names and operators. Use IN (...), or mark the rows in a column")
    try:
        pl.sql_expr(text)
    except pl.exceptions.PolarsError as error:
        reason = str(error).partition("\n")[0][:300]
        raise ValueError(f"{reason}. Give a SQL condition, such as dose = 0 AND flag <> 'bad'") from None
    return text


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f'{name!r} is no encoding. Try "utf-8", "utf-16" or "cp1252"') from None
    return name


def _place(on: str) -> str:
    if on in ("local", "inline", "ray") or on.startswith(("ray://", "grpc://", "grpcs://")):
        return on
    raise ValueError(f"cannot run on {on!r}. Give local, inline, ray, ray://HOST:PORT, grpc://HOST:PORT or grpcs://...")


def _repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


Bound = Annotated[float, BeforeValidator(_not_a_flag), AfterValidator(_not_nan)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_a_flag)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_a_flag)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_a_flag)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_a_flag)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_not_a_flag)]
Name = Annotated[str, Field(min_length=1)]
Label = Annotated[str, BeforeValidator(lambda value: str(value).lower() if isinstance(value, bool) else str(value))]
OneOrMore = Annotated[tuple[Item, ...], BeforeValidator(_as_list)]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Dialect(Table):
    """How a data file is written."""

    separator: Annotated[str, Field(pattern=r"^[\t !#-~]$")] | None = None
    decimal: Literal[".", ","] | None = None
    encoding: Annotated[str, AfterValidator(_encoding)] | None = None
    header: OneOrMore[str] = ()
    skip_lines: OneOrMore[Count] = ()
    sheet: Name | None = None
    hidden_rows: Literal["error", "keep", "drop"] = "error"


class DateTable(Table):
    """How a column of dates or clock times becomes numbers."""

    unit: Annotated[str, AfterValidator(_unit)]
    since: Annotated[str, BeforeValidator(_moment_as_text)] | None = None
    format: Name | None = None
    day_first: bool | None = None  # it counts only where no cell tells


class DataTable(Dialect):
    file: Path | None = None
    inputs: OneOrMore[Name]
    outputs: OneOrMore[Name] = ()
    sigma: OneOrMore[Annotated[float | str, PlainValidator(_sigma)]] = ()
    absolute_sigma: bool = False
    transform: OneOrMore[Literal["none", "log", "sqrt"]] = ()
    missing: Literal["error", "drop"] = "error"
    failed_rows: Literal["error", "drop"] = "error"
    missing_values: OneOrMore[Annotated[Any, AfterValidator(_code)]] | None = None
    where: Annotated[str, AfterValidator(_condition)] | None = None
    dates: dict[Name, Annotated[DateTable, BeforeValidator(_unit_alone)]] = {}
    categories: dict[Name, Annotated[tuple[Label, ...], Field(min_length=1)]] = {}
    group: Name | None = None
    along: Name | None = None
    signals: OneOrMore[Name] = ()
    observable: Name | None = None
    _per: tuple[str, ...] = ()

    @property
    def per(self) -> tuple[str, ...]:
        """The columns that the parameters' `per` names."""
        return self._per

    def grouped_by(self, columns: Iterable[str | None]) -> Self:
        grouped = self.model_copy()
        grouped._per = tuple(dict.fromkeys(filter(None, columns)))
        if measured := set(grouped.per) & {*self.outputs, *self.trajectory}:
            raise JobError(f"per names {min(measured)!r}, which is an output or a step. Name a column of labels.")
        return grouped

    @property
    def trajectory(self) -> tuple[str, ...]:
        """A trajectory's columns of numbers."""
        return (self.along, *self.signals) if self.along else ()

    @property
    def steps(self) -> tuple[str, ...]:
        """The columns of a call's `along` array."""
        return (*self.trajectory, self.observable) if self.observable else self.trajectory

    @property
    def sigma_columns(self) -> tuple[str, ...]:
        return tuple(sigma for sigma in self.sigma if isinstance(sigma, str))

    @property
    def numeric_columns(self) -> tuple[str, ...]:
        """The columns that hold numbers, or dates that become numbers."""
        names = (*self.inputs, *self.trajectory, *self.outputs, *self.sigma_columns)
        return tuple(name for name in dict.fromkeys(names) if name not in self.categories)

    @property
    def where_columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(pl.sql_expr(self.where).meta.root_names())) if self.where else ()

    @property
    def columns(self) -> tuple[str, ...]:
        """Every column that the job fits with, once each."""
        group = (self.group, *self.per) if self.group else self.per
        return tuple(dict.fromkeys((*self.inputs, *self.steps, *self.outputs, *self.sigma_columns, *group)))

    @property
    def oracle_columns(self) -> dict[str, Any]:
        """The keys that say how rows become calls. A result keeps them, so that `predict` reads new rows alike."""
        keys = {"inputs", "outputs", "categories", "dates", "missing_values", "along", "observable"}
        keys |= {"signals", "group"} if self.along and not self.observable else set()
        return self.model_dump(mode="json", include=keys, exclude_defaults=True)

    @model_validator(mode="after")
    def _columns_fit_together(self) -> Self:
        if self.signals and not self.along:
            raise ValueError("signals belong to trajectories. Set along to the column of time or position")
        if self.observable and self.signals:
            raise ValueError("signals do not go with observable. Give each label its own output column")
        if self.observable in (*self.numeric_columns, *self.inputs):
            raise ValueError(f"observable names {self.observable!r}, which has another role too. Name it only there")
        if not self.inputs and not self.steps:
            raise ValueError("inputs is empty. Name at least one column")
        if twice := _repeated((*self.inputs, *self.trajectory, *self.outputs)):
            raise ValueError(f"{twice!r} is named twice among inputs, outputs, along and signals. Name it once")
        for key, values in (("sigma", self.sigma), ("transform", self.transform)):
            if self.outputs and len(values) not in (0, 1, len(self.outputs)):
                raise ValueError(
                    f"{key} has {len(values)} entries for {len(self.outputs)} outputs. Give one each, or one for all"
                )
        for name, labels in self.categories.items():
            if name not in self.inputs:
                raise ValueError(f"categories names {name!r}, which is not an input. Add it to inputs")
            if twice := _repeated(labels):
                raise ValueError(f"categories lists {twice!r} twice for {name!r}. List it once")
        for name in self.dates:
            if name in self.categories or name not in (*self.numeric_columns, *self.where_columns):
                raise ValueError(f"dates names {name!r}, which is no column of numbers in this job. Add it to inputs")
        return self


class PriorTable(Table):
    mean: Number
    sd: Positive | None = None  # `prior_covariance` may give it


class ParameterTable(Table):
    start: Number
    min: Bound = -math.inf
    max: Bound = math.inf
    log: bool = False
    fixed: bool = False
    prior: PriorTable | None = None
    per: Name | None = None
    random: bool = False

    @model_validator(mode="after")
    def _values_fit_together(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min {self.min} is above max {self.max}. Swap them")
        if self.min == self.max and not self.fixed:
            raise ValueError(f"min and max are both {self.min}. To hold the parameter there, set fixed = true")
        if not self.min <= self.start <= self.max:
            raise ValueError(f"start {self.start} is outside [{self.min}, {self.max}]. Move it, or widen the bounds")
        if self.log and (self.start <= 0 or -math.inf < self.min < 0 or (self.prior and self.prior.mean <= 0)):
            raise ValueError("log = true needs a positive start, min and prior mean. Change them, or remove log")
        if self.random and not self.per:
            raise ValueError("random = true draws a value for each group. Name the groups' column with per")
        return self


class MethodTable(Table):
    """A key that is left out takes its default from `Method`."""

    tolerance: Positive | None = None
    loss: Literal[tuple(LOSSES)] | None = None  # type: ignore[valid-type]
    nodes: Literal["adaptive", "grid", "all"] | None = None
    optimizer: Literal[tuple(OPTIMIZERS)] | None = None  # type: ignore[valid-type]
    max_calls: Count | None = None
    seed: Whole | None = None
    starts: Count | None = None
    points: Count | None = None
    degree: Whole | None = None
    bandwidth: Positive | None = None
    kernel: Name | None = None
    step: Positive | None = None
    iterations: Count | None = None
    epsilon: Positive | None = None
    mu: Positive | None = None
    batch: Count | None = None
    prior_covariance: Any = None  # a path, an array or a frame, which `priors.py` reads

    @model_validator(mode="after")
    def _keys_apply(self) -> Self:
        for key in ("points", "degree", "bandwidth", "kernel"):
            if getattr(self, key) is not None and self.nodes != "grid":
                raise ValueError(f'{key} applies only to the grid. Set nodes = "grid", or remove it')
        for key in OPTIMIZER_KEYS:
            if getattr(self, key) is not None and self.optimizer not in (names := optimizers_taking(key)):
                raise ValueError(f"{key} applies only to optimizer = {listing(names)}. Set that, or remove it")
        if self.epsilon is not None and self.tolerance is not None:
            raise ValueError("epsilon takes the place of tolerance. Give only one of them")
        return self

    def method(self) -> Method:
        return Method(**self.model_dump(exclude_none=True, exclude={"prior_covariance"}))


class RunTable(Table):
    """A key that is left out takes its default from `RunSettings`."""

    on: Annotated[OneOrMore[Annotated[str, AfterValidator(_place)]], Field(min_length=1)] | None = None
    workers: Count | None = None
    cpus: Positive | None = None
    gpus: Amount | None = None
    resources: dict[Name, Positive] | None = None
    duplicates: bool | None = None
    ca: Path | None = None
    cert: Path | None = None
    key: Path | None = None

    @model_validator(mode="after")
    def _keys_fit_together(self) -> Self:
        if self.on and len(self.on) > 1 and not all(on.startswith("grpc") for on in self.on):
            raise ValueError("on names several places, which only gRPC servers can be. Choose one")
        if twice := _repeated(self.on or ()):
            raise ValueError(f"on names {twice} twice. Name it once")
        if (self.cert is None) != (self.key is None):
            raise ValueError("a client certificate needs both cert and key. Give the other too")
        return self

    def settings(self, folder: Path) -> RunSettings:
        given = self.model_dump(exclude_none=True)
        given.update({key: folder / path for key, path in given.items() if isinstance(path, Path)})
        return RunSettings(**given)


class ServeTable(Table):
    limits: dict[Name, tuple[Bound, Bound]] = {}

    @model_validator(mode="after")
    def _ranges_are_ordered(self) -> Self:
        for name, (low, high) in self.limits.items():
            if low > high:
                raise ValueError(f"the limits of {name!r} are [{low}, {high}]. Put the lower one first")
        return self


def read_parameters(table: object) -> tuple[Parameter, ...]:
    """The [parameters] table, in its order."""
    if not isinstance(table, Mapping) or not table:
        raise JobError("[parameters] is missing or empty. Give each a start, such as gain = 1.0.")
    return tuple(_parameter(name, entry) for name, entry in table.items())


def _parameter(name: object, entry: object) -> Parameter:
    if not isinstance(name, str) or not name:
        raise JobError(f"[parameters] has the name {name!r}. Name each parameter with text.")
    where = f"[parameters.{name}]"
    if isinstance(entry, list | tuple):
        raise JobError(f"{where} is a list. Give a start, or a table such as {{ start = 1, min = 0, max = 2 }}.")
    keys = entry if isinstance(entry, Mapping) else {"start": entry}
    given = validate(ParameterTable, {key: value for key, value in keys.items() if value is not None}, where)
    prior = Prior(given.prior.mean, given.prior.sd or math.inf) if given.prior else None
    # A fixed parameter has its one value in every group.
    per, random = (None, False) if given.fixed else (given.per, given.random)
    return Parameter(name, given.start, given.min, given.max, given.log, given.fixed, prior, None, per, random)
