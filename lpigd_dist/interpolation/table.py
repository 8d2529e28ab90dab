"""Values at nodes, by line."""

from dataclasses import dataclass, field

import numpy as np

from lpigd_dist.calls import Array, Indices, Mask


@dataclass(frozen=True)
class Table:
    lines: Indices = field(default_factory=lambda: np.zeros(0, np.intp))  # sorted
    data: Array = field(default_factory=lambda: np.zeros(0))  # (lines, ...)

    def __getitem__(self, lines: Indices) -> Array:
        at = np.searchsorted(self.lines, lines)
        assert np.array_equal(self.lines[at], lines), "a node has no value"
        return self.data[at]

    def holds(self, lines: Indices) -> Mask:
        return np.isin(lines, self.lines)

    def without(self, lines: Indices) -> "Table":
        kept = ~np.isin(self.lines, lines)
        return Table(self.lines[kept], self.data[kept])

    def plus(self, lines: Indices, data: Array) -> "Table":
        """With these lines too. A line that is already here keeps its value."""
        if not len(lines):
            return self
        if len(self.lines):
            lines, data = np.concatenate([self.lines, lines]), np.concatenate([self.data, data])
        lines, first = np.unique(lines, return_index=True)
        return Table(lines, data[first])
