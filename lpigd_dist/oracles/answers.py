"""Turns what an oracle returns into checked replies, for every kind of oracle."""

import math
import reprlib
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from lpigd_dist.calls import Array, Calls, Failure, Indices, Replies
from lpigd_dist.oracles.labels import by_label, jacobian_by_label
from lpigd_dist.oracles.numeric import numbers
from lpigd_dist.oracles.protocol import CallFailed, Signature

# (x, theta, along or None) -> values, or the pair (values, jacobian). It raises CallFailed and nothing else.
Call = Callable[[Array, Array, Array | None], object]

# A batch gives back what it has after this many seconds, so that finished calls reach the journal soon.
BATCH_SECONDS = 1.0
_BAD_JACOBIAN = "The oracle's Jacobian is not finite, or is missing although other calls returned one."


def answer_each(call: Call, signature: Signature, calls: Calls) -> Replies:
    """Make the calls one at a time, each on its own copies of the arrays."""
    sheet = _Sheet(signature, calls.offsets)
    offsets = calls.offsets.tolist()
    deadline = time.monotonic() + BATCH_SECONDS
    for i, (x, index) in enumerate(zip(calls.x, calls.theta_index.tolist(), strict=True)):
        theta = calls.thetas[index].copy()
        try:
            if calls.along is None:
                sheet.write(i, (), call(x.copy(), theta, None))
            else:
                along = calls.along[i]
                sheet.write(slice(offsets[i], offsets[i + 1]), (len(along),), call(x.copy(), theta, along.copy()))
        except CallFailed as error:
            sheet.failures[i] = error.failure
        if time.monotonic() > deadline:
            sheet.failures.update(dict.fromkeys(range(i + 1, len(calls)), Failure("skipped", "")))
            break
    return sheet.replies()


def answer_blocks(call: Call, signature: Signature, calls: Calls) -> Replies:
    """Make the calls that share a theta together, as one (k, d) block of x."""
    sheet = _Sheet(signature, calls.offsets)
    for index, theta in enumerate(calls.thetas):
        block = np.flatnonzero(calls.theta_index == index)
        try:
            if len(block):
                sheet.write(block, block.shape, call(calls.x[block], theta.copy(), None))
        except CallFailed as error:
            sheet.failures.update(dict.fromkeys(block.tolist(), error.failure))
    return sheet.replies()


def read_result(result: object, signature: Signature, steps: int | None) -> Replies:
    """One result as a line, or as the lines of a trajectory of so many steps. Its values need not be finite."""
    sheet = _Sheet(signature, np.array([0, steps or 1]))
    sheet.write(slice(None), () if steps is None else (steps,), result)
    return Replies(sheet.values, sheet.jacobians)


class _Sheet:
    """The replies to one batch, as they are filled in."""

    def __init__(self, signature: Signature, offsets: Indices) -> None:
        self.signature = signature
        self.width = signature.width
        self.offsets = offsets
        self.values = np.zeros((self.offsets[-1], self.width))
        self.jacobians: Array | None = None
        self.failures: dict[int, Failure] = {}

    def write(self, lines: int | slice | Indices, block: tuple[int, ...], result: object) -> None:
        """Store one result. `block` is () for a single line and (k,) for a trajectory or a block of x."""
        if not block and _is_plain(result, self.width):
            self.values[lines] = result
            return
        result = by_label(result, _columns(self.signature))
        if isinstance(result, tuple):
            if pair := self._pair(result, block):
                result, jacobian = pair
                self._write_jacobian(lines, block, jacobian)
            elif block and self._are_columns(result, block):
                result = np.column_stack([numbers(column) for column in result])
        self.values[lines] = self._shaped(numbers(result), (*block, self.width), len(block), "values")

    def _pair(self, result: tuple[object, ...], block: tuple[int, ...]) -> tuple[Array, Array] | None:
        """The values and the Jacobian, unless these are two outputs or two steps of a trajectory."""
        signature = self.signature
        if len(result) != 2 or signature.kind != "simulator":
            return None
        first = numbers(by_label(result[0], signature.outputs))
        if _count(first) != math.prod((*block, self.width)):
            return None
        second = numbers(jacobian_by_label(result[1], signature.outputs, signature.parameters))
        return (first, second) if first.shape != second.shape or len(signature.parameters) == 1 else None

    def _are_columns(self, result: tuple[object, ...], block: tuple[int, ...]) -> bool:
        columns = [numbers(column) for column in result]
        return all(each.shape == block for each in columns) and _count(np.array(columns)) == block[0] * self.width

    def _write_jacobian(self, lines: int | slice | Indices, block: tuple[int, ...], jacobian: Array) -> None:
        p = len(self.signature.parameters)
        checked = self._shaped(jacobian, (*block, self.width, p), len(block), "a Jacobian")
        if self.jacobians is None:
            self.jacobians = np.full((*self.values.shape, p), np.nan)
        self.jacobians[lines] = checked

    def _shaped(self, array: Array, shape: tuple[int, ...], axis: int, what: str) -> Array:
        """Real numbers of this shape. Along `axis`, a complex value fills two outputs: real, then imaginary."""
        if array.dtype.kind == "c":
            halved = (*shape[:axis], self.width // 2, *shape[axis + 1 :])
            if self.signature.kind == "simulator" and self.width % 2 == 0 and _fits(array, halved):
                array = array.reshape(halved)
                return np.stack([array.real, array.imag], axis + 1).reshape(shape)
            raise CallFailed(
                "invalid",
                f"The oracle returned complex numbers, as {what} of shape {array.shape}, but the job needs real "
                f"ones of {self._need(shape, what)}. A complex value fills two outputs: real, then imaginary.",
            )
        if _fits(array, shape):
            return array.reshape(shape)
        raise CallFailed(
            "invalid",
            f"The oracle returned {what} of shape {array.shape}, but the job needs {self._need(shape, what)}.",
        )

    def _need(self, shape: tuple[int, ...], what: str) -> str:
        signature = self.signature
        if what != "values":
            return f"shape {shape}: a row for each output and a column for each parameter, fixed ones included"
        noun = "output" if signature.kind == "simulator" else "parameter"
        each = f"one number for each {noun} ({reprlib.repr(list(_columns(signature)))[1:-1]})"
        return f"shape {shape}: {each}" + (f", in each of {shape[0]} rows" if len(shape) > 1 else "")

    def replies(self) -> Replies:
        """Fail the calls that are not finite, and blank every failed call's lines."""
        finite = np.isfinite(self.values).all(axis=1)
        if self.jacobians is not None:
            finite &= np.isfinite(self.jacobians).all(axis=(1, 2))
        spoilt = np.searchsorted(self.offsets, np.flatnonzero(~finite), side="right") - 1
        for call in {*spoilt.tolist(), *self.failures}:
            lines = self.values[self.offsets[call] : self.offsets[call + 1]]
            self.failures.setdefault(call, Failure("invalid", not_finite(lines, self.signature) or _BAD_JACOBIAN))
            lines[:] = np.nan
        return Replies(self.values, self.jacobians, self.failures)


def not_finite(values: Array, signature: Signature) -> str | None:
    """A message about the first of one call's values that is not finite, if there is one."""
    lines = np.atleast_2d(values)
    if np.isfinite(lines).all():
        return None
    line, column = np.argwhere(~np.isfinite(lines))[0]
    shown = "NaN" if np.isnan(lines[line, column]) else lines[line, column]
    step = f" at step {line + 1} of the trajectory" if signature.along else ""
    return f"The oracle returned {shown} for {_columns(signature)[column]!r}{step}; every value must be finite."


def _columns(signature: Signature) -> tuple[str, ...]:
    return signature.outputs if signature.kind == "simulator" else signature.parameters


def _is_plain(result: Any, width: int) -> bool:
    """The usual results, which need no further check."""
    if isinstance(result, float):
        return width == 1
    if type(result) is np.ndarray:
        return result.shape == (width,) and result.dtype.kind == "f"
    return type(result) in (tuple, list) and len(result) == width and all(isinstance(each, float) for each in result)


def _fits(array: Array, shape: tuple[int, ...]) -> bool:
    """Axes of length one may be left out or added, since no order of the numbers is in doubt."""
    return array.shape == shape or array.squeeze().shape == tuple(length for length in shape if length != 1)


def _count(array: Array) -> int:
    """The real numbers in it."""
    return array.size * (2 if array.dtype.kind == "c" else 1)
