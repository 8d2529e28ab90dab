"""The keys of the job's [oracle] table. Workers never import this module, which loads pydantic."""

import re
from collections.abc import Callable
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    JsonValue,
    field_validator,
    model_validator,
)

# The key that names each kind of oracle, and the keys that go with it.
KEYS = {
    "simulate": {"files", "vectorized"},
    "gradient": {"files", "vectorized"},
    "command": {"files", "links", "templates", "read", "env", "scratch", "fail_pattern", "retry_exit_codes"},
    "umbridge": {"config", "layout", "jacobian"},
    "fmu": {"variables", "interface", "start_time", "stop_time", "step_size", "solver_tolerance"},
}


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"this is not a regular expression: {error}") from None
    return text


def _inside(name: str) -> str:
    path = PurePath(name)
    if path.anchor or ".." in path.parts or not path.parts:
        raise ValueError(f"{name!r} must be a file in the call's own folder, since calls run at the same time")
    return path.as_posix()


def _column(column: object) -> object:
    if not (isinstance(column, str) or (type(column) is int and column >= 1)):
        raise ValueError("give a name in the table's header, or a number that counts from 1")
    return column


Text = Annotated[str, Field(coerce_numbers_to_str=True, pattern=r"^[^\x00]*$")]
Name = Annotated[str, Field(pattern=r"^[^\x00]+$")]
Pattern = Annotated[str, Field(min_length=1), AfterValidator(_pattern)]
Inside = Annotated[Name, AfterValidator(_inside)]
Positive = Annotated[FiniteFloat, Field(gt=0)]
Column = Annotated[int | str, BeforeValidator(_column)]


class ReadSpec(BaseModel):
    """One entry of `read`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    file: Inside | None = None
    pattern: Pattern | None = None
    column: Column | None = None
    along: Column | None = None

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.pattern is not None and self.column is not None:
            raise ValueError("give a pattern or a column, not both")
        if self.pattern is not None and re.compile(self.pattern).groups > 1:
            raise ValueError("the pattern needs just one group, round the number; write the others as (?:...)")
        if self.along is not None and self.column is None:
            raise ValueError("along needs the column of the output too")
        return self


class OracleSpec(BaseModel):
    """The [oracle] table."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    simulate: str | Callable[..., Any] | None = None
    gradient: str | Callable[..., Any] | None = None
    command: tuple[Text, ...] | None = None
    umbridge: str | None = None
    fmu: Name | None = None
    timeout: Positive | None = None
    version: Text | None = None

    files: tuple[Name, ...] = ()
    vectorized: bool = False

    links: tuple[Name, ...] = ()
    templates: dict[Inside, Name] = {}
    read: dict[str, ReadSpec] = {}
    env: dict[Annotated[str, Field(pattern=r"^[^=\x00]+$")], Text] = {}
    scratch: Name | None = None
    fail_pattern: Pattern | None = None
    retry_exit_codes: tuple[Annotated[int, Field(ge=1, le=255)], ...] = ()

    config: dict[str, JsonValue] = {}
    layout: tuple[tuple[str | FiniteFloat, ...], ...] | None = None
    jacobian: bool = True

    variables: dict[str, str] = {}
    interface: Literal["model-exchange", "co-simulation"] | None = None
    start_time: FiniteFloat | None = None
    stop_time: FiniteFloat | None = None
    step_size: Positive | None = None
    solver_tolerance: Positive | None = None

    @property
    def key(self) -> str:
        """The key that names the oracle."""
        return next(key for key in KEYS if getattr(self, key) is not None)

    @property
    def kind(self) -> Literal["simulator", "gradient"]:
        return "simulator" if self.gradient is None else "gradient"

    @field_validator("command", mode="before")
    @classmethod
    def _words(cls, command: object) -> object:
        if isinstance(command, str) or (isinstance(command, list | tuple) and not (command and command[0])):
            raise ValueError('write the program and each argument in a list, such as ["./solver", "case.in"]')
        return command

    @model_validator(mode="after")
    def _one_oracle(self) -> Self:
        given = [key for key in KEYS if getattr(self, key) is not None]
        if len(given) != 1:
            raise ValueError(
                f"give exactly one of {', '.join(KEYS)}" + (f", not {' and '.join(given)}" if given else "")
            )
        for key in sorted(set().union(*KEYS.values()) - KEYS[self.key]):
            if getattr(self, key) != type(self).model_fields[key].default:
                owners = " or ".join(kind for kind, keys in KEYS.items() if key in keys)
                raise ValueError(f"{key} goes with {owners}, not with {self.key}")
        return self
