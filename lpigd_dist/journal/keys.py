"""Digests that say whether two calls, or two fits, are the same. They are part of the journal's format."""

import hashlib
import json
from collections import Counter
from dataclasses import fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lpigd_dist.calls import Calls
from lpigd_dist.oracles.protocol import Oracle, Signature, former_fingerprint
from lpigd_dist.solver.problem import Method, Problem

# 128 bits: no two calls of any journal collide.
KEY_BYTES = 16
KEY = np.dtype(f"S{KEY_BYTES}")
# Changing one of these goes on with the same fit. They say when to stop, not what to fit or how.
STOPPING_RULES = ("tolerance", "epsilon", "iterations", "max_calls")

Keys = NDArray[np.bytes_]


def call_keys(calls: Calls) -> Keys:
    """(k,) distinct digests of each call's theta, x, trajectory and repeat."""
    repeat = calls.repeat.to_bytes(8, "little")
    thetas = [hashlib.sha256(repeat + _doubles(theta)).digest() for theta in calls.thetas]
    x, size = _doubles(calls.x), 8 * calls.x.shape[1]
    texts = [thetas[index] + x[i * size : (i + 1) * size] for i, index in enumerate(calls.theta_index.tolist())]
    if calls.along is not None:
        texts = [text + _key(_doubles(along)) for text, along in zip(texts, calls.along, strict=True)]
    if len(set(texts)) < len(texts):
        texts = _numbered(texts)
    return np.frombuffer(b"".join(map(_key, texts)), KEY)


def _key(text: bytes) -> bytes:
    return hashlib.sha256(text).digest()[:KEY_BYTES]


def _doubles(array: np.ndarray) -> bytes:
    return np.asarray(array, "<f8").tobytes()


def _numbered(texts: list[bytes]) -> list[bytes]:
    """Tell apart the copies of a call in one round, which a noisy oracle answers differently."""
    seen: Counter[bytes] = Counter()
    numbered = []
    for text in texts:
        numbered.append(text + b"#%d" % seen[text] if seen[text] else text)
        seen[text] += 1
    return numbered


def model_key(oracle: Oracle) -> str:
    """Changes with the oracle's fingerprint, and with the meaning or order of what goes in and comes out."""
    return _model_key(oracle.fingerprint(), oracle.signature)


def former_model_key(oracle: Oracle) -> str:
    return _model_key(former_fingerprint(oracle), oracle.signature)


def _model_key(fingerprint: str, names: Signature) -> str:
    categories = sorted(names.categories.items())
    return _digest([fingerprint, names.kind, names.inputs, names.outputs, names.parameters, names.along, categories])


def fit_key(problem: Problem, method: Method) -> str:
    """Changes with the data, the parameters' table and the method, but not with the rules for stopping."""
    parameters = [_given(parameter) for parameter in problem.parameters]
    return _digest([_given(problem, "parameters", "row_numbers"), parameters, _given(method, *STOPPING_RULES)])


def _given(settings: Any, *ignored: str) -> dict[str, Any]:
    """The fields that differ from their defaults, so that a field added by a later release changes no key."""
    values = ((each, getattr(settings, each.name)) for each in fields(settings) if each.name not in ignored)
    return {each.name: value for each, value in values if isinstance(value, np.ndarray) or value != each.default}


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=_plain).encode()).hexdigest()


def _plain(value: Any) -> object:
    if isinstance(value, np.ndarray):
        return [value.shape, hashlib.sha256(np.ascontiguousarray(value, "<f8").data).hexdigest()]
    return value.item() if isinstance(value, np.generic) else _given(value)
