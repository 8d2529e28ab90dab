"""What a Python callable is made of: a digest of its code and values, and a pickle that carries it to a worker."""

import contextlib
import dis
import functools
import hashlib
import io
import sys
import types
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from lpigd_dist.errors import JobError
from lpigd_dist.oracles.bundle import absolute
from lpigd_dist.oracles.imports import Imports, is_own

_CACHED = type(functools.cache(len))
# What Python keeps in a class for its own use; some of it differs between processes.
_CLASS_MACHINERY = {"__dict__", "__weakref__", "__module__", "__doc__", "__slotnames__", "__firstlineno__", "_abc_impl"}
# From Python 3.14 annotations are a function, which closes over all of the above, and a cache that a look fills.
_CLASS_MACHINERY |= {"__annotate_func__", "__annotations_cache__"}


def digest_of(function: Callable[..., Any], imports: Imports) -> str:
    """It also adds what the callable uses to `imports`."""
    try:
        return _Digest(imports).of(function).hex()
    except RecursionError:
        return uuid.uuid4().hex  # what cannot be read to its end is never taken to be unchanged


class _Digest:
    """A hash of an object by its content alone.

    A pickle will not do: it holds file names and line numbers, and depends on identities and on the order of sets.
    """

    def __init__(self, imports: Imports) -> None:
        self.imports = imports
        self._seen: dict[int, tuple[object, bytes]] = {}  # holds each object, so that its id is not used again

    def of(self, value: Any) -> bytes:
        if isinstance(value, str | Path):
            self.imports.add_text(str(value))
        if value is None or type(value) in (bool, int, float, complex, str):
            return hashlib.sha256(ascii(value).encode()).digest()
        if type(value) is bytes:
            return hashlib.sha256(b"bytes" + value).digest()
        if id(value) not in self._seen:
            self._seen[id(value)] = value, b"cycle"
            parts = map(self.of, self._parts(value))
            content = b"".join(sorted(parts) if isinstance(value, set | frozenset) else parts)
            self._seen[id(value)] = value, hashlib.sha256(type(value).__name__.encode() + content).digest()
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> list[Any]:
        if type(value) in (list, tuple, set, frozenset):
            return list(value)
        if type(value) in (dict, types.MappingProxyType):
            return list(value.items())
        match value:
            case np.ndarray() if type(value) is np.ndarray and not value.dtype.hasobject:
                content = np.ascontiguousarray(value).view(np.uint8).data
                return [str(value.dtype), value.shape, hashlib.sha256(content).digest()]
            case types.CodeType():
                return [value.co_code, value.co_consts, value.co_names, value.co_exceptiontable]
            case types.FunctionType():
                return self._function(value)
            case types.ModuleType():
                self._module(value.__name__, vars(value).get("__file__"))
                return [value.__name__]
            case type():
                return self._class(value)
            case property():
                return [value.fget]
            case functools.cached_property():
                return [value.func]
            case staticmethod() | classmethod() | _CACHED():
                return [value.__wrapped__]
            case types.MethodType():
                return [value.__func__, value.__self__]
        return self._reduced(value)

    def _function(self, function: types.FunctionType) -> list[Any]:
        parts = [function.__code__, function.__defaults__, function.__kwdefaults__]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # a cell not yet filled
                parts.append(cell.cell_contents)
        scope = function.__globals__
        if not self._module(scope.get("__name__", "__main__"), scope.get("__file__")):
            return parts
        attributes, imported = [], ""
        for step in _instructions(function.__code__):
            match step.opname:
                case "IMPORT_NAME" if imported := step.argval:
                    self.imports.add_module(imported)
                case "IMPORT_FROM" if imported:
                    self.imports.add_module(f"{imported}.{step.argval}")
                case "LOAD_GLOBAL" | "LOAD_NAME" if step.argval != "__file__":
                    parts.append(scope.get(step.argval))
                case "LOAD_ATTR" | "LOAD_METHOD" if not step.argval.startswith("__"):
                    attributes.append(step.argval)
        # A notebook may have set `model.GAIN` since it imported the file.
        own = [part for part in parts if isinstance(part, types.ModuleType) and is_own(vars(part).get("__file__"))]
        return [*parts, vars(function), [vars(module).get(name) for module in own for name in attributes]]

    def _class(self, kind: type) -> list[Any]:
        module = sys.modules.get(kind.__module__)
        if not self._module(kind.__module__, getattr(module, "__file__", None)):
            return [kind.__qualname__]
        return [kind.__bases__, {name: item for name, item in vars(kind).items() if name not in _CLASS_MACHINERY}]

    def _module(self, name: str, file: str | None) -> bool:
        """Note the module that something comes from, and say whether it is the user's own."""
        if name in ("__main__", "__mp_main__"):
            return True  # not its file: the script also holds the tolerance, which may change between runs
        if file and is_own(file):
            self.imports.add_file(absolute(Path(), file), name)
            self.imports.add_module(name)  # its parent packages
            return True
        return not self.imports.add_module(name)

    def _reduced(self, value: Any) -> list[Any]:
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:  # a lock, an open file or a library's handle has no content that can be read
            return [type(value), getattr(value, "__name__", None)]
        if isinstance(reduced, str):
            self.imports.add_module(getattr(value, "__module__", None) or type(value).__module__)
            return [reduced]
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def innermost(function: Callable[..., Any]) -> Callable[..., Any]:
    while isinstance(function, functools.partial):
        function = function.func
    return function


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A cached function pickles as its name, which a worker cannot look up in a script or a notebook.
        if isinstance(value, _CACHED) and _travels_by_value(value.__module__):
            return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def _travels_by_value(module: str) -> bool:
    return module in ("__main__", *cloudpickle.list_registry_pickle_by_value()) or module not in sys.modules


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    return functools.lru_cache(**parameters)(function)


def pack(function: Callable[..., Any], modules: Iterable[str]) -> bytes:
    """Pickle a callable with the values that these modules hold now, or else with names that the worker imports."""
    names = set(modules) - cloudpickle.list_registry_pickle_by_value()
    with contextlib.ExitStack() as registered, contextlib.suppress(JobError):
        for module in (sys.modules[name] for name in names & set(sys.modules)):
            cloudpickle.register_pickle_by_value(module)
            registered.callback(cloudpickle.unregister_pickle_by_value, module)
        return _dumps(function)
    return _dumps(function)  # a module holds a handle, which each worker makes anew by importing it


def _dumps(function: Callable[..., Any]) -> bytes:
    stream = io.BytesIO()
    try:
        _Pickler(stream).dump(function)
    except Exception as error:  # an object's own __reduce__ may raise anything
        raise JobError(
            f"The oracle cannot be sent to a worker: {error}. Pass a class that makes this object in __init__, "
            'so that each worker makes its own, or run with on="inline".'
        ) from None
    return stream.getvalue()
