"""Arrays as the journal stores them."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np

from lpigd_dist.calls import Array, Indices

# An array is stored as its changes to the one before if at most this share of its numbers differ.
MOST_CHANGED = 0.25


def pack(array: np.ndarray | None) -> bytes | None:
    return None if array is None else np.asarray(array, "<f8").tobytes()


def unpack(packed: bytes) -> Array:
    return np.frombuffer(packed, "<f8").astype(float)


def pack_indices(indices: Indices | list[int]) -> bytes:
    return np.asarray(indices, "<u4").tobytes()


def unpack_indices(packed: bytes) -> Indices:
    return np.frombuffer(packed, "<u4").astype(np.intp)


class SharedArrays:
    """The table `arrays`. A run stores each array once, however many batches use it.

    The p thetas of a Jacobian differ in one number each, so storing their changes takes O(p) bytes and not O(p²).
    """

    def __init__(self, run: Callable[..., list[Any]]) -> None:
        self._run = run
        self._ids: dict[bytes, int] = {}
        self._bases: dict[int, tuple[int, np.ndarray]] = {}  # by size: the id and bits of the last one stored whole

    def add(self, array: Array) -> int:
        bits = np.ascontiguousarray(array, "<f8").ravel().view("<u8")  # as numbers, 0.0 would equal -0.0
        digest = hashlib.sha256(bits.data).digest()
        if digest not in self._ids:
            self._ids[digest] = self._store(bits)
        return self._ids[digest]

    def _store(self, bits: np.ndarray) -> int:
        if len(bits) in self._bases:
            base, base_bits = self._bases[len(bits)]
            changed = np.flatnonzero(bits != base_bits)
            if len(changed) <= MOST_CHANGED * len(bits):
                return self._insert(base, pack_indices(changed), bits[changed])
        whole = self._insert(None, None, bits)
        self._bases[len(bits)] = whole, bits.copy()
        return whole

    def _insert(self, base: int | None, positions: bytes | None, bits: np.ndarray) -> int:
        self._run("INSERT INTO arrays (base, positions, vals) VALUES (?,?,?)", base, positions, bits.tobytes())
        return self._run("SELECT last_insert_rowid()")[0][0]

    def get(self, array: int) -> Array:
        """Flat, whatever shape it had."""
        ((base, positions, values),) = self._run("SELECT base, positions, vals FROM arrays WHERE id = ?", array)
        if base is None:
            return unpack(values)
        whole = self.get(base)
        whole[unpack_indices(positions)] = unpack(values)
        return whole
