"""pydantic's complaints, as a JobError that says what is wrong, where, and what to do."""

import difflib
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from lpigd_dist.errors import JobError

Model = TypeVar("Model", bound=BaseModel)

SHOWN = 30  # more names than this in one message bury the point
LONGEST = 80  # characters of one value in a message

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = LONGEST
_SHORT.maxlevel = 2


def shown(value: object) -> str:
    """A value as messages quote it, however long or deeply nested it is."""
    return _SHORT.repr(value)


def validate(model: type[Model], table: object, where: str, elsewhere: Mapping[str, str] | None = None) -> Model:
    """`elsewhere` maps keys that belong to other tables to those tables' names."""
    if not isinstance(table, Mapping):
        raise JobError(f"{where} must be a table of keys and values, not {shown(table)}.")
    keys = list(model.model_fields)
    for key in table:
        if key not in keys:
            if elsewhere and key in elsewhere:
                raise JobError(f"{where} has no key {key!r}. Move it to [{elsewhere[key]}].")
            raise JobError(f"{where} has no key {shown(key)}. {suggestion(key, keys, 'Its keys are')}")
    try:
        return model.model_validate(table)
    except ValidationError as error:
        raise JobError("\n".join(_explain(detail, where, model) for detail in error.errors()[:SHOWN])) from None


def nearest(name: object, known: Iterable[str]) -> str | None:
    found = difflib.get_close_matches(str(name)[:LONGEST].lower(), known, n=1)
    return f"Did you mean {found[0]!r}?" if found else None


def suggestion(name: object, known: Iterable[str], otherwise: str) -> str:
    """The nearest of the known names, or failing that all of them after the words `otherwise`."""
    known = list(known)
    return nearest(name, known) or f"{otherwise} {listing(known)}."


def listing(names: Iterable[Any]) -> str:
    names = list(names)
    rest = f" and {len(names) - SHOWN} more" if len(names) > SHOWN else ""
    return ", ".join(map(shown, names[:SHOWN])) + rest


def _inner_keys(annotation: object) -> list[str]:
    """The keys of the tables that a field of this type holds."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return list(annotation.model_fields)
    return [key for part in get_args(annotation) for key in _inner_keys(part)]


def _explain(detail: ErrorDetails, where: str, model: type[BaseModel]) -> str:
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in detail["loc"]).lstrip(".")
    place = f"{where} {key}".rstrip()
    if detail["type"] == "missing":
        return f"{place} is missing. Add it."
    if detail["type"] == "extra_forbidden":
        known = _inner_keys(model.model_fields[str(detail["loc"][0])].annotation)
        return f"{place} is not a known key. {suggestion(detail['loc'][-1], known, 'The keys there are')}"
    if detail["type"] == "value_error":
        return f"{place}: {str(detail['ctx']['error']).rstrip('.')}."
    wanted = detail["msg"].replace("Input should", "it should").replace("valid tuple", "list")
    if detail["type"] in ("model_type", "dict_type"):
        wanted = "it should be a table of keys and values"
    return f"{place} is {shown(detail['input'])}, but {wanted[0].lower()}{wanted[1:]}."
