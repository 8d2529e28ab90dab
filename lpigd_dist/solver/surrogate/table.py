"""Values at nodes, by line. A line is one row of a reply: a call has one, or one for each step of a trajectory."""

from dataclasses import dataclass, field

import numpy as np

from lpigd_dist.calls import Array, Indices, Mask


@dataclass(frozen=True)
class NodeTable:
    lines: Indices = field(default_factory=lambda: np.zeros(0, np.intp))  # sorted
    data: Array = field(default_factory=lambda: np.zeros(0))  # (lines, ...)

    def __getitem__(self, lines: Indices) -> Array:
        at = np.searchsorted(self.lines, lines)
        assert np.array_equal(self.lines[at], lines), "a node has no value"
        return self.data[at]

    def holds(self, lines: Indices) -> Mask:
        return np.searchsorted(self.lines, lines, "right") > np.searchsorted(self.lines, lines)

    def plus(self, lines: Indices, data: Array) -> "NodeTable":
        """With these lines too. A line that is already here keeps its value."""
        if not len(lines):
            return self
        if len(self.lines):
            lines, data = np.concatenate([self.lines, lines]), np.concatenate([self.data, data])
        lines, first = np.unique(lines, return_index=True)
        return NodeTable(lines, data[first])
