"""The residuals' scale, which is the unit of every standard error, and what stands in for it when there is no noise."""

from dataclasses import dataclass, replace

import numpy as np

from lpigd_dist.calls import Array, Mask
from lpigd_dist.solver.reducer import Reducer, Tally
from lpigd_dist.solver.setting import Setting

NOISELESS = 1e-5  # times the tolerance: interpolated residuals this small against the outputs' spread are no noise
CLEAN_ORACLE = 1e-5  # nor are residuals at the oracle's own noise, if that is below this share of the spread
DRIFT = 0.03  # a pass is repeated if the scale was wrong by more


@dataclass(frozen=True)
class Scale:
    setting: Setting
    reducer: Reducer
    spread: Array  # (q,), of the measured outputs
    root: Array  # (q,): a typical 1 / sigma
    noiseless: Mask  # (q,)
    prior_weight: float = 1.0  # shrinks the prior along with data whose scale is inflated

    @classmethod
    def of(cls, setting: Setting) -> "Scale | None":
        if setting.measured is None:
            return None
        spread, root = setting.measured.typical()
        return cls(setting, Reducer.of(setting.problem, setting.method), spread, root, np.zeros(len(root), bool))

    def estimated(self, tally: Tally, noise: Array, rounding_only: Mask, exact: bool) -> "Scale":
        """From a tally made with this scale. `noise` (q,) is the oracle's; `exact` says that every row is a node."""
        reducer, tolerance = self.reducer, self.setting.method.tolerance
        if reducer.sharing == "none":
            return self
        residuals = reducer.spread(tally, len(self.setting.space))
        clean = np.where(rounding_only | (noise <= CLEAN_ORACLE * self.spread), 3 * noise, 0.0)
        floor = self._shared(np.maximum(clean, 0.0 if exact else NOISELESS * tolerance * self.spread))
        noiseless = residuals <= floor * np.where(self.noiseless, 10.0, 1.0)
        # Without noise a standard error is zero. This scale asks for outputs settled to their floor instead.
        settled = np.maximum(floor * noiseless, self._shared(3 * noise * rounding_only))
        scale = np.maximum(
            np.maximum(residuals, settled * np.sqrt(tally.count.sum()) / tolerance),
            1e-60 * self._shared(self.spread) + 1e-120,
        )
        prior_weight = float(np.max(np.maximum(residuals, floor) / scale)) if noiseless.all() else 1.0
        return replace(self, reducer=replace(reducer, scale=scale), noiseless=noiseless, prior_weight=prior_weight)

    def outdates(self, used: "Scale", tally: Tally) -> bool:
        """Whether a pass made with the `used` scale has to be repeated."""
        change = np.abs(np.log(self.reducer.scale / used.reducer.scale)).max()
        moves_the_answer = self.reducer.sharing == "each" or tally.sizes or self.setting.space.prior_root.any()
        return bool(
            change > (0.1 * self.setting.method.tolerance / np.sqrt(tally.count.sum()) if moves_the_answer else DRIFT)
        )

    def _shared(self, size: Array) -> Array:
        """An output's size in units of sigma, pooled if the outputs share their scale."""
        size = size * self.root
        return np.full(len(size), np.sqrt(np.mean(size**2))) if self.reducer.sharing == "all" else size
