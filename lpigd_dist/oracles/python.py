"""A Python function as an oracle: one named in a job file, or a callable."""

import contextlib
import functools
import importlib
import importlib.util
import io
import pickle
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import machinery
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from lpigd_dist.calls import Array, Calls, Replies
from lpigd_dist.errors import JobError, OracleError
from lpigd_dist.oracles.answers import answer_blocks, answer_each
from lpigd_dist.oracles.bundle import Bundle, absolute, fingerprint_of
from lpigd_dist.oracles.closures import digest_of, innermost, pack
from lpigd_dist.oracles.file_watch import FileWatch
from lpigd_dist.oracles.imports import Imports
from lpigd_dist.oracles.observables import observing
from lpigd_dist.oracles.protocol import CallFailed, Evaluate, Signature
from lpigd_dist.oracles.unlisted import WatchedReplies

Function = Callable[..., Any]


@dataclass(frozen=True)
class Reference:
    """A function by name. Only workers import it."""

    module: str
    name: str
    file: Path | None  # for a file that is in no package


class Carried:
    """A callable that a worker unpickles only once the modules that it needs can be found."""

    def __init__(self, function: Function | bytes, by_value: Sequence[str] = ()) -> None:
        self._function = function
        self._by_value = by_value

    def __reduce__(self) -> tuple[type["Carried"], tuple[bytes]]:
        return Carried, (self._function if isinstance(self._function, bytes) else pack(self._function, self._by_value),)

    def load(self) -> Function:
        return pickle.loads(self._function) if isinstance(self._function, bytes) else self._function


@dataclass(frozen=True)
class PythonOracle:
    """If the function is a class, each worker makes one instance, enters it if it can, and calls that."""

    signature: Signature
    target: Reference | Carried
    vectorized: bool
    folder: Path  # the job's: a named function runs in it
    bundle: Bundle
    roots: tuple[Path, ...]  # what sys.path needs for the user's own modules
    modules: frozenset[str]  # the top-level names of those modules
    digest: str
    names: frozenset[str] = frozenset()  # the strings in the code that may name a file
    named_files: tuple[Path, ...] = ()  # those that they do name, and that are not in the bundle
    formats: Mapping[str, str] = field(default_factory=dict)

    def fingerprint(self) -> str:
        return self.digest

    def files(self) -> tuple[Path | None, tuple[Path, ...]]:
        return self.bundle.files()

    @contextlib.contextmanager
    def open(self, folder: Path | None = None) -> Iterator[Evaluate]:
        self.bundle.verify(folder)
        named = isinstance(self.target, Reference)
        home = self.bundle.locate(self.folder, folder)
        inside: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        if (named or folder) and home.is_dir():
            inside = functools.partial(contextlib.chdir, home)
        with contextlib.ExitStack() as stack:
            stack.enter_context(_on_path([self.bundle.locate(root, folder) for root in self.roots]))
            if named:
                sources = {self.bundle.locate(path.parent, folder) for path in self.bundle.digests}
                stack.enter_context(_fresh_modules(self.modules, sources))
            watch = stack.enter_context(contextlib.closing(self._watch(home, folder)))
            with inside(), watch.watching():
                function, release = self._set_up(folder)
            own = functools.partial(_call, function)
            call = watch.guarded(observing(own, self.signature) if self.signature.labels else own)
            answer = answer_blocks if self.vectorized else answer_each

            def evaluate(calls: Calls) -> Replies:
                with inside(), watch.watching():
                    replies = answer(call, self.signature, calls)
                news = watch.news()
                return WatchedReplies(replies.values, replies.jacobians, replies.failures, news) if news else replies

            try:
                yield evaluate
            finally:
                with inside():
                    release()

    def _watch(self, home: Path, shipped: Path | None) -> FileWatch:
        listed = {self.bundle.locate(path, shipped) for path in self.bundle.digests}
        # A callable's folder is merely the current one, with which no file is known to move.
        root = self.bundle.locate(self.bundle.root, shipped) if isinstance(self.target, Reference) else None
        return FileWatch(home, root, listed, self.names, list(self.named_files))

    def _set_up(self, shipped: Path | None) -> tuple[Function, Callable[[], None]]:
        """The function, and what undoes its set-up."""
        stack = contextlib.ExitStack()
        try:
            if isinstance(self.target, Carried):
                function = self.target.load()
            else:
                file = self.target.file and self.bundle.locate(self.target.file, shipped)
                function = _look_up(_import(self.target.module, file), self.target.name)
            if isinstance(innermost(function), type):
                function = function()
                if isinstance(function, contextlib.AbstractContextManager):
                    stack.enter_context(function)
        except JobError:
            raise
        except (Exception, SystemExit) as error:
            raise OracleError(f"The oracle's set-up failed:\n{_own_traceback(error)}") from None
        if not callable(function):
            raise JobError(f"The oracle is a {type(function).__name__}, which cannot be called. Name a function.")
        return function, stack.close


def python_oracle(
    function: str | Function,
    signature: Signature,
    folder: Path = Path(),
    *,
    vectorized: bool = False,
    files: Sequence[Path] = (),
    version: str | None = None,
) -> PythonOracle:
    """The oracle for "model.py:name", "package.module:name" or a callable. None of the user's code runs here."""
    folder = absolute(folder, ".")
    importlib.invalidate_caches()
    target: Reference | Carried
    if isinstance(function, str):
        imports = Imports([folder])
        target = _reference(function, folder, imports)
        content = f"{target.module}:{target.name}"
    else:
        imports = Imports()
        content = digest_of(function, imports)
        # A package's modules stay by name: copies of some would break isinstance among them.
        loose = [name for path, name in imports.files.items() if "." not in name and path.stem != "__init__"]
        home = getattr(innermost(function), "__module__", None)
        target = Carried(function, [name for name in imports.files.values() if name in loose or name == home])
    bundle = Bundle.of(folder, [*imports.files, *files])
    roots = [_root(path, name) for path, name in imports.files.items()]
    modules = frozenset(name.partition(".")[0] for name in imports.files.values())
    code = sorted((name, bundle.digests[path]) for path, name in imports.files.items())
    data = Bundle(bundle.root, {path: bundle.digests[path] for path in files}).contents(folder)
    digest = fingerprint_of(signature, version, content, vectorized, code, data, imports.packages)
    if isinstance(target, Reference):
        roots.insert(1, folder)
    named = tuple(path for path in imports.named_files(folder) if path not in bundle.digests)
    paths, names = tuple(dict.fromkeys(roots)), frozenset(imports.names)
    return PythonOracle(signature, target, vectorized, folder, bundle, paths, modules, digest, names, named)


def _reference(text: str, folder: Path, imports: Imports) -> Reference:
    where, _, name = text.rpartition(":")
    if not where or not all(part.isidentifier() for part in name.split(".")):
        raise JobError(f'[oracle]: {text!r} names no function. Write "model.py:name" or "package.module:name".')
    if not where.endswith(".py"):
        if not all(where.split(".")) or not imports.add_module(where):
            raise JobError(f"[oracle]: there is no module {where!r} beside the job or installed. A file needs its .py.")
        return Reference(where, name, None)
    file = absolute(folder, where)
    if not file.is_file():
        raise JobError(f"[oracle]: there is no file {file}. Paths are relative to the job file.")
    parts, root = [file.stem.replace(".", "_")], file.parent
    while root != folder and (root / "__init__.py").is_file():
        parts, root = [root.name, *parts], root.parent
    module = ".".join(parts) + ("_" if parts[0] in sys.stdlib_module_names and len(parts) == 1 else "")
    imports.folders.insert(0, root)
    imports.add_file(file, module)
    if len(parts) > 1:
        imports.add_module(module)
    return Reference(module, name, file if len(parts) == 1 else None)


def _root(path: Path, module: str) -> Path:
    """The folder from which `module` is imported."""
    return path.parents[min(module.count(".") + (path.stem == "__init__"), len(path.parents) - 1)]


class _Uncached(machinery.SourceFileLoader):
    """Ignores .pyc files, which miss an edit that keeps a file's size and falls in the same second."""

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


@contextlib.contextmanager
def _on_path(roots: list[Path]) -> Iterator[None]:
    sys.path[:0] = entries = [str(root) for root in roots]
    try:
        yield
    finally:
        for entry in entries:
            with contextlib.suppress(ValueError):
                sys.path.remove(entry)


@contextlib.contextmanager
def _fresh_modules(names: frozenset[str], folders: set[Path]) -> Iterator[None]:
    """Import the user's modules from their source, although this process may hold another job's `model`."""

    def take_out() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in names}

    loaders = (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES), (_Uncached, [".py"])
    sys.path_importer_cache.update({str(folder): machinery.FileFinder(str(folder), *loaders) for folder in folders})
    before = take_out()
    try:
        yield
    finally:
        _flush_files(take_out().values())
        sys.modules.update(before)
        for folder in folders:
            sys.path_importer_cache.pop(str(folder), None)


def _flush_files(modules: Iterable[ModuleType]) -> None:
    """A dropped module dies as cyclic garbage, which may close a file that it left open before its buffer."""
    for item in [item for module in modules for item in getattr(module, "__dict__", {}).values()]:
        if isinstance(item, io.IOBase):
            with contextlib.suppress(OSError, ValueError):  # closed already, or the disk is full
                item.flush()


def _import(name: str, file: Path | None) -> ModuleType:
    if file is None:
        return importlib.import_module(name)
    loader = _Uncached(name, str(file))
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _look_up(module: ModuleType, name: str) -> Any:
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [key for key, item in vars(module).items() if getattr(item, "__module__", None) == module.__name__]
        defined = ", ".join(key for key in own if not key.startswith("_")) or "no function"
        raise JobError(f"[oracle]: {module.__file__} has no {name!r}. It defines {defined}.") from None


def _call(function: Function, x: Array, theta: Array, along: Array | None, labels: Sequence[str] = ()) -> object:
    """The function returns every label that it has, so it is not told which are wanted."""
    try:
        return function(x, theta) if along is None else function(x, theta, along)
    except (Exception, SystemExit) as error:
        raise CallFailed("error", _own_traceback(error)) from None


def _own_traceback(error: BaseException) -> str:
    """The traceback without our frames or those of Python's import machinery."""
    report = traceback.TracebackException.from_exception(error)
    hidden = (str(Path(__file__).parent), "<frozen importlib", importlib.__file__, contextlib.__file__)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(hidden)]
    text = "".join(report.format()).rstrip()
    return f"{text}\nThe oracle called sys.exit; it must return its values." if isinstance(error, SystemExit) else text
