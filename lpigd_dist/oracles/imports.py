"""Finds the code that a Python oracle imports by reading it, so that its set-up never runs in the coordinator."""

import ast
import contextlib
import functools
import importlib.metadata
import importlib.util
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from lpigd_dist.oracles.bundle import absolute, file_digest, normal_name

# Calls that import the module or run the file named by a string.
_DYNAMIC_IMPORTS = {"import_module", "__import__", "run_module"}
_FILE_NAME = re.compile(r"[\w./][^\x00-\x1f]{0,200}")


class Imports:
    """The user's own files and the installed packages that some code reaches."""

    def __init__(self, folders: Sequence[Path] = ()) -> None:
        self.folders = list(folders)  # searched before sys.path
        self.files: dict[Path, str] = {}  # the user's own, with the name of each one's module
        self.packages: dict[str, str] = {}  # installed, with what identifies each one's version
        self.names: set[str] = set()  # the strings in that code that may name a file

    def add_text(self, text: str) -> None:
        if _FILE_NAME.fullmatch(text):
            self.names.add(normal_name(text))

    def named_files(self, folder: Path) -> list[Path]:
        """The files that the strings name: beside the job or the code, or in a folder there that they also name."""
        paths = [name for name in self.names if "/" in name or name == ".."]

        def named_in(place: Path) -> list[Path]:
            with contextlib.suppress(OSError):
                near = self.names.intersection(entry.name for entry in place.iterdir())
                return [absolute(place, name) for name in (*near, *paths)]
            return []

        found = {path for place in {folder, *(file.parent for file in self.files)} for path in named_in(place)}
        found |= {path for place in filter(os.path.isdir, found) for path in named_in(place)}
        return sorted(filter(os.path.isfile, found))

    def add_module(self, name: str) -> bool:
        """Follow `import name`. False if there is no such package."""
        top, *rest = name.split(".")
        if top == __name__.partition(".")[0] or top in self.packages:
            return True
        spec = self._find(top)
        if spec is None:
            return False
        if not is_own(_place(spec)):
            if top not in sys.stdlib_module_names:
                self.packages[top] = _release(top, spec.origin)
            return True
        self._add_spec(spec, top, rest)
        return True

    def _add_spec(self, spec: ModuleSpec, name: str, rest: list[str]) -> None:
        if spec.origin:
            self.add_file(absolute(Path(), spec.origin), name)
        if rest and spec.submodule_search_locations:
            inner = PathFinder.find_spec(rest[0], list(spec.submodule_search_locations))
            if inner:
                self._add_spec(inner, f"{name}.{rest[0]}", rest[1:])

    def add_file(self, path: Path, name: str) -> None:
        """Follow everything that the module `name`, at `path`, imports."""
        if path in self.files:
            return
        self.files[path] = name
        try:
            nodes = list(ast.walk(ast.parse(path.read_bytes()))) if path.suffix == ".py" else []
        except (SyntaxError, ValueError):
            return  # the worker that imports it shows the user's own traceback
        texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
        for text in texts:
            self.add_text(text)
        if any(isinstance(node, ast.Attribute) and ast.unparse(node) == "sys.path" for node in nodes if _is_path(node)):
            self.folders += [folder for folder in _named(path, [".", *texts]) if folder.is_dir()]
        for script in _named(path, [text for text in texts if text.endswith((".py", ".so"))]):
            if script.is_file():
                self.add_file(script, script.stem)
        package = name if path.stem == "__init__" else name.rpartition(".")[0]
        for imported in _imported(nodes, package):
            self.add_module(imported)

    def _find(self, top: str) -> ModuleSpec | None:
        near = PathFinder.find_spec(top, [str(folder) for folder in self.folders])
        if near and near.origin:
            return near
        try:
            return importlib.util.find_spec(top) or near  # a mere folder of that name comes last, as in Python
        except (ImportError, ValueError):
            return near


def is_own(file: str | None) -> bool:
    """Whether a file is the user's own code, not Python's, an installed package's or ours."""
    return file is not None and Path(file).exists() and not any(map(Path(file).is_relative_to, library_folders()))


@functools.cache
def library_folders() -> set[Path]:
    # On Windows, Python's compiled modules are in DLLs, and `site` also lists the environment's own folder,
    # in which the user may work.
    sites = [folder for folder in site.getsitepackages() if folder not in site.PREFIXES]
    named = [sysconfig.get_path("stdlib"), f"{sys.base_prefix}/DLLs", site.getusersitepackages(), *sites]
    layered = [entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]
    return {*map(Path, named + layered), Path(__file__).parents[1]}


def _place(spec: ModuleSpec) -> str | None:
    return spec.origin if spec.has_location else next(iter(spec.submodule_search_locations or ()), None)


def _is_path(node: ast.AST) -> bool:
    return getattr(node, "attr", None) == "path"


def _named(source: Path, texts: list[str]) -> Iterator[Path]:
    """Where strings in a source file would point, if they were paths."""
    for text in texts:
        if text.isprintable() and len(text.encode()) < 256:  # longer names are an error to the file system
            yield from (absolute(base, text.lstrip("/")) for base in source.parents[:2])
            if Path(text).is_absolute():
                yield Path(text)


def _imported(nodes: list[ast.AST], package: str) -> Iterator[str]:
    for node in nodes:
        match node:
            case ast.Import(names=names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                parents = package.rsplit(".", level - 1)[:1] if level else []
                yield from (".".join(filter(None, [*parents, module, alias.name])) for alias in names)
            case ast.Call(func=ast.Name(id=called) | ast.Attribute(attr=called), args=[ast.Constant(str(name)), *_]):
                if called in _DYNAMIC_IMPORTS and name:
                    yield package + name if name.startswith(".") else name


def _release(top: str, origin: str | None) -> str:
    """An installed package's version, and its files' hashes if it came from a folder or URL, where versions repeat."""
    distributions = list(importlib.metadata.distributions(name=top)) or [
        importlib.metadata.distribution(name) for name in sorted(_distribution_names().get(top, ()))
    ]
    if not distributions:
        return file_digest(Path(origin)) if origin and Path(origin).is_file() else ""
    parts = []
    for distribution in distributions:
        parts.append(distribution.version)
        if distribution.read_text("direct_url.json"):
            parts += [
                file.hash.value
                for file in distribution.files or ()
                if file.hash and file.parts[0].startswith(top) and not file.parts[0].endswith(".dist-info")
            ]
    return " ".join(parts)


_distribution_names = functools.cache(importlib.metadata.packages_distributions)
