"""Works out, before any call, what a command needs: its program, files and templates."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from lpigd_dist import system
from lpigd_dist.errors import JobError
from lpigd_dist.oracles.bundle import Bundle, absolute, file_digest, fingerprint_of, listed_files, normal_name
from lpigd_dist.oracles.command import CommandOracle
from lpigd_dist.oracles.imports import Imports
from lpigd_dist.oracles.printouts import Reader
from lpigd_dist.oracles.protocol import Signature
from lpigd_dist.oracles.table import OracleSpec
from lpigd_dist.oracles.templates import TemplateBlock, parameter_formats, parse_file, parse_text

# An absolute path among the arguments is part of the model if it is code; anything else may be a log that grows.
_SCRIPTS = {".py", ".sh", ".r", ".jl", ".m", ".pl", ".js", ".jar", ".lua", ".tcl"}
# The keys that can change a value.
_DEFINING = {"command", "env", "read", "fail_pattern"}


def command_oracle(spec: OracleSpec, signature: Signature, folder: Path) -> CommandOracle:
    assert spec.command
    readers = _readers(spec, signature)
    whole, signature = signature, signature.of_one_label
    made = {*spec.templates, *_read_files(readers, whole)}
    program = _program(spec.command[0], folder, spec)
    named = {word: path for word in spec.command[1:] if (path := _named_file(word, folder, made))}
    own = [*([program] if isinstance(program, Path) else []), *named.values()]
    modules = _python_modules(own)
    links = _placed(listed_files(folder, spec.links), folder, made)
    beside = [path for path in (*named.values(), *modules) if path.is_relative_to(folder)]
    copies = _placed([*listed_files(folder, spec.files), *beside], folder, {*made, *links})
    bundle = Bundle.of(folder, [*own, *modules, *copies.values(), *links.values()])

    texts = {name: _template(folder, source) for name, source in spec.templates.items()}
    templates = {name: parse_file(text, signature, spec.templates[name]) for name, text in texts.items()}
    env = {key: parse_text(text, signature, f"[oracle] env {key}") for key, text in spec.env.items()}
    arguments = tuple(
        named[word] if word in named and named[word] not in beside else parse_text(word, signature, "[oracle] command")
        for word in spec.command[1:]
    )
    blocks = [*(each for each in arguments if isinstance(each, TemplateBlock)), *env.values()]
    blocks += [block for template in templates.values() for block in template]
    parts = spec.model_dump(include=_DEFINING), texts, bundle.contents(folder), _installed_digest(program, spec)
    return CommandOracle(
        signature=whole,
        program=program,
        arguments=arguments,
        env=env,
        templates=templates,
        copies=copies,
        links=links,
        executables=frozenset(path for path in bundle.digests if system.is_executable(path)),
        readers=readers,
        fail_pattern=spec.fail_pattern,
        retry_exit_codes=spec.retry_exit_codes,
        scratch=spec.scratch,
        timeout=spec.timeout,
        folder=folder,
        bundle=bundle,
        formats=parameter_formats(blocks, signature),
        digest=fingerprint_of(whole, spec.version, *parts),
    )


def _readers(spec: OracleSpec, signature: Signature) -> dict[str, Reader]:
    for name, entry in spec.read.items():
        if name not in signature.outputs:
            raise JobError(f"[oracle] read: {name!r} is not an output. The outputs are {', '.join(signature.outputs)}.")
        if entry.along is not None and not signature.of_one_label.along:
            raise JobError(f"[oracle] read: {name} has `along`, which is for trajectories. Set [data] along too.")
    readers = {name: Reader(**entry.model_dump()) for name, entry in spec.read.items()}
    for name in signature.outputs if signature.labels else ():
        reader, observable = readers.get(name, Reader()), signature.along[-1]
        if reader.for_label(observable, "") == reader:
            raise JobError(
                f"[oracle] read: {name} would be the same for every label of {observable!r}. "
                f"Write {{{{{observable}}}}} in its column, pattern or file."
            )
    return readers


def _read_files(readers: dict[str, Reader], signature: Signature) -> set[str]:
    """The files that hold the outputs. Labels come from the data, and must not lead out of the call's folder."""
    files = {reader.file for reader in readers.values()}
    for label in signature.labels.values():
        for file in (reader.for_label(signature.along[-1], label).file for reader in readers.values()):
            if file and (Path(file).anchor or ".." in Path(file).parts or "\0" in file):
                raise JobError(f"[oracle] read: the label {label!r} gives {file!r}, no file in the call's folder.")
            files.add(file)
    return set(filter(None, files))


def _program(word: str, folder: Path, spec: OracleSpec) -> Path | str:
    """The job's own program, which is shipped with it, or the name of one that is installed on the workers."""
    path = system.program_file(absolute(folder, word))
    if normal_name(word) in spec.templates:
        return f"./{normal_name(word)}"
    if Path(word).is_absolute() or (Path(word).name == word and (shutil.which(word) or not path.is_file())):
        return word
    if not path.is_file():
        raise JobError(f"[oracle] command: there is no file {path}. Paths are relative to the job file.")
    if not system.is_executable(path):
        raise JobError(
            f"[oracle] command: {path} is not executable. {system.MAKE_EXECUTABLE}, or name its interpreter first."
        )
    # A virtual environment's interpreter works only where it is.
    return str(path) if (path.parent.parent / "pyvenv.cfg").exists() else path


def _installed_digest(program: Path | str, spec: OracleSpec) -> str | None:
    found = (
        isinstance(program, str) and not program.startswith("./") and shutil.which(program, path=spec.env.get("PATH"))
    )
    return file_digest(Path(found)) if found and os.access(found, os.R_OK) else None


def _named_file(word: str, folder: Path, made: set[str]) -> Path | None:
    """The file that an argument names, as in ["python3", "model.py"]."""
    path = absolute(folder, word)
    if normal_name(word) in made or not os.path.isfile(path):  # noqa: PTH113, since a long word is no error here
        return None
    is_code = path.suffix.lower() in _SCRIPTS or system.is_executable(path)
    return path if is_code or not Path(word).is_absolute() else None


def _python_modules(files: list[Path]) -> list[Path]:
    """The user's own modules that the command's Python scripts import."""
    scripts = [path for path in files if path.suffix == ".py"]
    imports = Imports([script.parent for script in scripts])
    for script in scripts:
        imports.add_file(script, script.stem)
    return list(imports.files)


def _placed(files: Iterable[Path], folder: Path, taken: set[str]) -> dict[str, Path]:
    """By name in the call's folder. An old output is left out, so that a run that writes none cannot seem to."""
    placed: dict[str, Path] = {}
    for path in files:
        name = path.relative_to(folder).as_posix() if path.is_relative_to(folder) else path.name
        if name not in taken and placed.setdefault(name, path) != path:
            raise JobError(f"[oracle]: {placed[name]} and {path} would both be {name} in the call's folder.")
    return placed


def _template(folder: Path, source: str) -> str:
    try:
        return (folder / source).read_bytes().decode(errors="surrogateescape")
    except OSError as error:
        raise JobError(
            f"[oracle] templates: cannot read {folder / source}: {error.strerror}. "
            'Each entry is "file to write" = "template".'
        ) from None
