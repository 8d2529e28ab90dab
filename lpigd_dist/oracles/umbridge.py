"""A model behind a UM-Bridge server as a simulator."""

import contextlib
import functools
import importlib.util
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np

from lpigd_dist.calls import Array
from lpigd_dist.errors import JobError, OracleError
from lpigd_dist.oracles.answers import answer_each
from lpigd_dist.oracles.bundle import fingerprint_of
from lpigd_dist.oracles.protocol import CallFailed, Evaluate, Signature

# The entries of each input vector: names, and numbers that are passed as they are.
Layout = Sequence[Sequence[str | float]]

# How long a server that has gone is waited for: enough for a container to restart.
RESTART_SECONDS = 60.0
# A new worker waits less, since the likelier cause is then a wrong address.
START_SECONDS = 10.0
POLL_SECONDS = 0.25


@dataclass(frozen=True)
class UmbridgeOracle:
    signature: Signature
    url: str
    model: str
    config: Mapping[str, Any]
    layout: Layout | None  # None: whichever plain layout has the model's sizes
    jacobian: bool
    version: str | None
    formats: Mapping[str, str] = field(default_factory=dict)

    def fingerprint(self) -> str:
        """A `version` vouches for the model, wherever its server now listens."""
        return self._fingerprint(self.url if self.version is None else urlsplit(self.url).path)

    @property
    def former_fingerprint(self) -> str:
        """What journals of format 1 hold, which always includes the address."""
        return self._fingerprint(self.url)

    def _fingerprint(self, place: str) -> str:
        return fingerprint_of(self.signature, self.version, place, self.model, self.config, self.layout, self.jacobian)

    def files(self) -> tuple[Path | None, tuple[Path, ...]]:
        return None, ()

    @contextlib.contextmanager
    def open(self, folder: Path | None = None) -> Iterator[Evaluate]:
        _spare_loopback_from_proxies()
        try:
            _wait_for(self.url, time.monotonic() + START_SECONDS)
            client = _Client(self)
        except JobError:
            raise
        except Exception as error:  # the library raises plain Exception
            raise OracleError(_explain(error, self)) from None
        yield functools.partial(answer_each, client.call, self.signature)


def umbridge_oracle(
    address: str,
    signature: Signature,
    config: Mapping[str, Any],
    layout: Layout | None,
    jacobian: bool,
    version: str | None,
) -> UmbridgeOracle:
    if importlib.util.find_spec("umbridge") is None:
        raise JobError("[oracle] umbridge needs the umbridge package: pip install 'lpigd-dist[umbridge]'.")
    url, _, model = address.rstrip("/").rpartition("/")
    if not url.startswith(("http://", "https://")):
        raise JobError(
            "[oracle] umbridge: write the server and then the model's name, as http://127.0.0.1:4242/forward."
        )
    known = (*signature.inputs, *signature.parameters, *signature.along)
    for entry in (entry for vector in layout or () for entry in vector):
        if isinstance(entry, str) and entry not in known:
            raise JobError(f"[oracle] layout: {entry!r} is not an input or a parameter. They are {', '.join(known)}.")
    if layout and (left := [name for name in signature.parameters if not any(name in vector for vector in layout)]):
        raise JobError(f"[oracle] layout leaves out {', '.join(left)}, which the model would never see.")
    return UmbridgeOracle(signature, url, unquote(model), config, layout, jacobian, version)


class _Client:
    """One worker's connection."""

    def __init__(self, oracle: UmbridgeOracle) -> None:
        import umbridge

        self.oracle = oracle
        self.signature = oracle.signature
        served = umbridge.supported_models(oracle.url)
        if oracle.model not in served:
            raise JobError(f"[oracle] umbridge: the server has no model {oracle.model!r}. It has {', '.join(served)}.")
        self.model = umbridge.HTTPModel(oracle.url, oracle.model)
        self.gone_since: float | None = None
        names = (*self.signature.inputs, *self.signature.parameters, *self.signature.along)
        self.fields = {key: name for name in names for key, text in oracle.config.items() if text == f"{{{{{name}}}}}"}
        # The sizes may depend on the config, so one with fields is known only at a call.
        self.layout = None if self.fields else self._layout(dict(oracle.config))
        self.backward = oracle.jacobian and self.model.supports_gradient()
        self.forward = oracle.jacobian and self.model.supports_apply_jacobian()

    def _layout(self, config: dict[str, Any]) -> Layout:
        signature, given = self.signature, self.oracle.layout
        if signature.along:  # the sizes may depend on each trajectory, so the server checks them
            return given or [vector for vector in (signature.inputs, signature.parameters) if vector]
        sizes, returned = self.model.get_input_sizes(config), sum(self.model.get_output_sizes(config))
        if returned != signature.width:
            raise JobError(
                f"The UM-Bridge model returns {returned} numbers, but the job has {signature.width} outputs."
            )
        plain = [signature.inputs + signature.parameters], [signature.inputs, signature.parameters]
        for layout in [given] if given else plain:
            if [len(vector) for vector in layout] == sizes:
                return layout
        raise JobError(
            f"The UM-Bridge model takes vectors of sizes {sizes}. Name their entries in [oracle] layout, "
            f"a list for each vector, from {', '.join(signature.inputs + signature.parameters)}."
        )

    def call(self, x: Array, theta: Array, along: Array | None) -> object:
        try:
            result = self._request(x, theta, along)
        except CallFailed:
            raise
        except JobError as error:
            raise CallFailed("invalid", str(error)) from None
        except Exception as error:
            # The call fails even if the server comes back, since it may be the cause. It is then counted and retried.
            if isinstance(error, OSError):
                since = self.gone_since or time.monotonic()
                self.gone_since = None if _wait_for(self.oracle.url, since + RESTART_SECONDS) else since
            raise CallFailed("error", _explain(error, self.oracle)) from None
        self.gone_since = None
        return result

    def _request(self, x: Array, theta: Array, along: Array | None) -> object:
        values = self.signature.by_name(x, theta, along)
        config = {**self.oracle.config, **{key: values[name] for key, name in self.fields.items()}}
        values.update(zip(self.signature.inputs, x.tolist(), strict=True))  # a vector holds a category's index
        entries = [self._entries(vector, values) for vector in self.layout or self._layout(config)]
        vectors = [[number for _, number in vector] for vector in entries]
        outputs = self.model(vectors, config)
        flat = self._arranged(np.concatenate(outputs), outputs, along)
        if not (self.forward or self.backward):
            return flat
        return flat, self._arranged(self._jacobian(entries, vectors, outputs, config), outputs, along)

    def _entries(self, vector: Sequence[str | float], values: Mapping[str, Any]) -> list[tuple[str | float, float]]:
        """Each number with the entry that it came from. A trajectory's column gives a number for each row."""
        numbers = [values[entry] if isinstance(entry, str) else entry for entry in vector]
        return [(entry, n) for entry, some in zip(vector, numbers, strict=True) for n in np.ravel(some).tolist()]

    def _arranged(self, flat: Array, outputs: list[list[float]], along: Array | None) -> Array:
        """A trajectory's outputs come as one vector each, and leave as (k, q, ...)."""
        if along is None:
            return flat
        sizes, needed = [len(vector) for vector in outputs], [len(along)] * self.signature.width
        if sizes != needed:
            raise CallFailed("invalid", f"The model returned vectors of sizes {sizes}; this trajectory needs {needed}.")
        return flat.reshape(len(sizes), len(along), *flat.shape[1:]).swapaxes(0, 1)

    def _jacobian(self, entries: list[Any], vectors: list[Any], outputs: list[Any], config: dict[str, Any]) -> Array:
        """(all outputs, p), block by block, by whichever of the model's two products takes fewer requests."""
        rows = []
        for out, output in enumerate(outputs):
            block = np.zeros((len(output), len(self.signature.parameters)))
            for into, vector in enumerate(entries):
                picks = np.array([[entry == name for name in self.signature.parameters] for entry, _ in vector], float)
                used = np.flatnonzero(picks.any(axis=0))
                if self.forward and (not self.backward or len(used) <= len(output)):
                    for j in used:
                        block[:, j] += self.model.apply_jacobian(out, into, vectors, picks[:, j].tolist(), config)
                elif len(used):
                    for i, unit in enumerate(np.eye(len(output)).tolist()):
                        block[i] += np.array(self.model.gradient(out, into, vectors, unit, config)) @ picks
            rows.append(block)
        return np.concatenate(rows)


def _wait_for(url: str, deadline: float) -> bool:
    """Whether the server answers by then. The library's errors of connection and of JSON are all OSError."""
    import umbridge

    while True:
        with contextlib.suppress(OSError):
            umbridge.supported_models(url)
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(POLL_SECONDS)


def _explain(error: Exception, oracle: UmbridgeOracle) -> str:
    server = f"The UM-Bridge server at {urlsplit(oracle.url).netloc.rpartition('@')[2]}"
    if hasattr(error, "doc"):  # not JSON: the server's own page for a model that raised, or NaN among the outputs
        return f"{server} answered {error.doc[:200]!r}. Its own log says why."
    if isinstance(error, OSError):
        return f"{server} cannot be reached ({type(error).__name__}). Is it running?"
    return f"{server} failed: {error}"


def _spare_loopback_from_proxies() -> None:
    """A cluster's http_proxy would capture a server on this machine, and the library takes no settings."""
    spared = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if spared != "*":
        os.environ["no_proxy"] = ",".join(dict.fromkeys(filter(None, [*spared.split(","), "localhost", "127.0.0.1"])))
