"""Text with `{{name}}` and `{{name:10.4e}}` in it: a command's arguments, environment and input files."""

import difflib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from lpigd_dist.errors import JobError
from lpigd_dist.oracles.protocol import CallFailed, Signature

_FIELD = re.compile(r"\{\{([^{}\n]*)\}\}")
_NUMBER_FORMAT = re.compile(r"[<>]?[+ ]?#?0?(?P<width>\d{0,3})(?P<rounding>(\.\d{1,2})?[eEfFgG]|\.\d{1,2}|d|)")
_TEXT_FORMAT = re.compile(r"[<>]?(?P<width>\d{0,3})(?P<rounding>)s?")
# `{{time.last}}`: one number from a trajectory's column.
_SUMMARIES = {"first": lambda column: column[0], "last": lambda column: column[-1], "count": len}


@dataclass(frozen=True)
class Field:
    name: str
    spec: str  # for `format`
    width: int  # 0: as wide as it needs
    rounding: str  # the part of `spec` that changes the value

    def write(self, value: float | str) -> str:
        text = format(value, self.spec)
        if self.width and len(text) > self.width and not isinstance(value, str):
            # The same number in fewer characters: -1.2345e+00 as -1.2345e+0, and 0.5 as .5.
            text = re.sub(r"(?<=[eE][+-])0(?=\d)|(?<![\d.])0(?=\.\d)", "", text, count=len(text) - self.width)
        if self.width and len(text) > self.width:
            raise CallFailed(
                "invalid",
                f"{self.name} = {value!r} does not fit the {self.width} characters of {{{{{self.name}:{self.spec}}}}}, "
                "and would shift the rest of the line. Widen the field, or write fewer digits.",
            )
        return text


@dataclass(frozen=True)
class TemplateBlock:
    """Text that is written once, or a line that is written for each row of a trajectory."""

    parts: tuple[str | Field, ...]
    columns: tuple[str, ...]  # the trajectory's columns in it

    def render(self, values: Mapping[str, Any]) -> list[str]:
        if not self.columns:
            return [self._fill(values)]
        rows = zip(*(values[name] for name in self.columns), strict=True)
        return [self._fill({**values, **dict(zip(self.columns, row, strict=True))}) for row in rows]

    def _fill(self, values: Mapping[str, Any]) -> str:
        return "".join(part if isinstance(part, str) else part.write(values[part.name]) for part in self.parts)


def parse_text(text: str, signature: Signature, where: str) -> TemplateBlock:
    """Braces round anything that could not be a name, such as `{{1, 2}}`, stay as they are."""
    known = {*signature.inputs, *signature.parameters, *signature.along}
    known |= {f"{column}.{summary}" for column in signature.along for summary in _SUMMARIES}
    parts: list[str | Field] = []
    end = 0
    for match in _FIELD.finditer(text):
        inner = match[1].strip()
        name, _, spec = (inner, "", "") if inner in known or ":" not in inner else inner.rpartition(":")
        name = name.strip()
        if name in known:
            parts += [text[end : match.start()], _field(name, spec, signature, where)]
            end = match.end()
        elif re.fullmatch(r"[^\W\d][\w .-]*", name):
            near = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {near[0]!r}?" if near else f"The names are {', '.join(sorted(known))}."
            raise JobError(f"{where}: {match[0]} is not an input or a parameter. {hint}")
    used = {part.name for part in parts if isinstance(part, Field)}
    return TemplateBlock((*parts, text[end:]), tuple(name for name in signature.along if name in used))


def parse_file(text: str, signature: Signature, where: str) -> tuple[TemplateBlock, ...]:
    blocks = []
    # Only lines with a field are looked at, since a deck may hold a whole mesh.
    pieces = re.split(r"(?m)^(.*\{\{.*\n?)", text)
    number = 1
    for piece in filter(None, pieces):
        block = parse_text(piece, signature, f"{where}, line {number}")
        blocks.append(
            TemplateBlock((*block.parts, "\n"), block.columns) if block.columns and piece[-1] != "\n" else block
        )
        number += piece.count("\n")
    return tuple(blocks)


def _field(name: str, spec: str, signature: Signature, where: str) -> Field:
    match = (_TEXT_FORMAT if name in signature.categories else _NUMBER_FORMAT).fullmatch(spec)
    if match is None:
        examples = "<12" if name in signature.categories else "10.4e, 8.3f, .6g or 5d"
        raise JobError(f"{where}: {spec!r} is not a format for {name}. Write one such as {examples}.")
    return Field(
        name, spec.replace("d", ".0f"), int(match["width"] or 0), match["rounding"].replace("d", ".0f").lower()
    )


def with_summaries(values: Mapping[str, Any], signature: Signature) -> dict[str, Any]:
    summaries = {f"{name}.{key}": of(values[name]) for name in signature.along for key, of in _SUMMARIES.items()}
    return {**summaries, **values}


def fields(blocks: Iterable[TemplateBlock]) -> list[Field]:
    return [part for block in blocks for part in block.parts if isinstance(part, Field)]


def parameter_formats(blocks: Iterable[TemplateBlock], signature: Signature) -> dict[str, str]:
    """How each parameter is rounded, so that differences can use the value that the command sees."""
    formats: dict[str, str] = {}
    for field in fields(blocks):
        rounded = field.rounding and field.name in signature.parameters
        if rounded and formats.setdefault(field.name, field.rounding) != field.rounding:
            raise JobError(
                f"[oracle]: {field.name} is written as both {formats[field.name]} and {field.rounding}, "
                "so the command would see two values. Use the same digits everywhere."
            )
    return formats
