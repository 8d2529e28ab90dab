"""How large a change in a simulator's outputs is: against their variation, the data's sigma, and the oracle's noise."""

import numpy as np

from lpigd_dist.calls import Array, Indices
from lpigd_dist.solver.evaluations import Evaluations
from lpigd_dist.solver.losses.likelihood import Measured
from lpigd_dist.solver.losses.link import OutputLink
from lpigd_dist.solver.losses.scale import OutputSizes
from lpigd_dist.solver.tuning import TUNING


class OracleOutputs:
    def __init__(self, evaluations: Evaluations, link: OutputLink, measured: Measured) -> None:
        self.evaluations, self.link, self.measured = evaluations, link, measured
        self.sizes = OutputSizes.of(measured, link)
        self.measured_noise = np.zeros(measured.y.shape[1])  # This is in units of sigma, and comes on top of rounding.
        self.noise_level = np.ones(measured.y.shape[1])
        self.correction = 1.0  # Later misses have multiplied the measured noise by this.

    def set_noise(self, noise: Array, z: Array) -> None:
        self.measured_noise, self.noise_level, self.correction = noise, self.level(z), 1.0

    def correct_noise(self, factor: float) -> None:
        """It rises only so far, since noise lengthens the probes, whose curvature would then pass for more noise."""
        factor = min(factor, TUNING.noise_margin / self.correction)
        self.measured_noise, self.correction = self.measured_noise * factor, self.correction * factor

    def at(self, lines: Indices) -> Measured:
        """One measurement of each of these lines, as a value of η. A line without a row has a root of 0."""
        sites = self.evaluations.sites
        place = np.minimum(np.searchsorted(sites.row_line, lines), len(sites.rows) - 1)
        found = self.measured.take(sites.rows[place]).linked(self.link)
        return Measured(found.y, found.root * (sites.row_line[place] == lines)[:, None])

    def root(self, lines: Indices) -> Array:
        """(lines, q): 1 / sigma, or a typical one where nothing was measured."""
        root = self.at(lines).root
        # Logarithms even out the weights, so a huge one belongs to an outlier, where the model will never go.
        most = np.where(self.link.knee > 0, TUNING.sharp_miss * self.sizes.root, np.inf)
        return np.where(root > 0, np.minimum(root, most), self.sizes.root)

    def noise(self, lines: Indices, z: Array) -> Array:
        """(lines, q): the standard deviation of the oracle's own error in each value."""
        raw = self.link.outputs(self.evaluations[z].values[lines])
        rounding = self.evaluations.rounding.noise(raw)
        rate = self.link.rate(raw)
        # At a root of zero the link has no slope to go by.
        linked = (
            np.minimum(rounding * rate, np.sqrt(rounding))
            if self.link.rooted.any() or self.link.loss.scale_from == "nothing"
            else rounding * rate
        )
        return np.hypot(linked, self.measured_at(z) / self.root(lines))

    def measured_at(self, z: Array) -> Array:
        """(q,): noise that was measured on a poor start's huge values shrinks with them."""
        return self.measured_noise * (np.minimum(self.level(z), self.noise_level) / self.noise_level)

    def level(self, z: Array) -> Array:
        """(q,): the size of the values at z."""
        return np.abs(self.evaluations[z].values.data).max(axis=0) + 1e-300

    def per_variation(self, lines: Indices, z: Array) -> Array:
        """(lines, q): what turns a change of the values into a share of the data's or the model's variation."""
        root = self.root(lines)
        modelled = np.sqrt(np.mean((self.sizes.variation(self.evaluations[z].values[lines]) * root) ** 2, axis=0))
        return root / np.maximum(modelled, self.sizes.signal)
