"""Random choices that keep a description of themselves."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
from numpy.random import Generator

Option = TypeVar("Option", bound=str)


@dataclass
class Choices:
    rng: Generator
    words: list[str] = field(default_factory=list)

    def chance(self, probability: float, word: str = "") -> bool:
        happens = bool(self.rng.random() < probability)
        if happens and word:
            self.words.append(word)
        return happens

    def pick(self, weights: Mapping[Option, float], silent: str = "") -> Option:
        """One key, with odds by its weight. It is added to the words unless it is the `silent` one."""
        odds = np.array(list(weights.values()), dtype=float)
        option = list(weights)[self.rng.choice(len(odds), p=odds / odds.sum())]
        if option != silent:
            self.words.append(option)
        return option

    def decades(self, low: float, high: float) -> float:
        """A number spread evenly over the decades between these."""
        return float(low * (high / low) ** self.rng.random())
