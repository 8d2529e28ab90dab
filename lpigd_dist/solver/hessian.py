"""A gradient oracle's Hessian, from differences of the interpolated gradient.

The standard errors need one, and taken a little early it also gives the last step without a call. Many workers take
one along with each step while that is cheap, which saves the steps that would learn it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from lpigd_dist.calls import Array, Indices, Mask
from lpigd_dist.interpolation.table import Table
from lpigd_dist.solver.caller import Answer, Asking, CallFailed, Wish
from lpigd_dist.solver.differences import Stencil, first_stencil
from lpigd_dist.solver.nodes import Weights, has_covariance
from lpigd_dist.solver.sampler import Sampler
from lpigd_dist.solver.setting import Setting
from lpigd_dist.solver.survey import Survey

PRECISE = 0.004  # times √n standard errors: weights with no larger error give a Hessian to about 2%
# Distances from the answer, as multiples of that:
NEARBY, WIDE_NEARBY = 2.0, 8.0  # within which weights are kept for the Hessian, by few workers and by many
LAST = 4.0  # within which many workers take it along with a step
MOVED = 3.0  # over which it holds
CALLS_A_WORKER = 8  # the most that a Hessian may add to a round, if it only steers
UNSEEN_MISS, LEAST_MISS = 2.0, 0.05  # a Newton step's relative error: times that of the last move, and at the least
FLAT = 1e-6  # of the largest eigenvalue, with a unit diagonal: as little as one-sided differences resolve


@dataclass(frozen=True)
class Hessian:
    z: Array
    weights: Weights
    matrix: Array  # of the summed loss and the prior

    def axes(self, free: Mask) -> tuple[Array, Array, Array]:
        """Scaled to a unit diagonal: the eigenvalues over the free parameters, (p, k) eigenvectors, and the scales."""
        diagonal = np.diag(self.matrix)
        lengths = np.sqrt(np.where(diagonal != 0, np.abs(diagonal), 1.0))
        values, vectors = np.linalg.eigh((self.matrix / np.outer(lengths, lengths))[np.ix_(free, free)])
        directions = np.zeros((len(free), len(values)))
        directions[free] = vectors
        return values, directions, lengths

    @property
    def curves_upwards(self) -> bool:
        return bool(self.axes(np.ones(len(self.z), bool))[0].min() > FLAT)

    def solver(self, free: Mask) -> Callable[[Array], Array]:
        """Multiplies by the inverse over the free parameters."""
        values, directions, lengths = self.axes(free)
        whiten = directions / np.sqrt(values) / lengths[:, None]
        return lambda gradient: whiten @ (gradient @ whiten)


@dataclass
class _Probe:
    nodes: Indices
    stencil: Stencil
    weights: Weights | None  # None for those that the nodes are about to give
    moved: list[Table] = field(default_factory=list)  # the answers

    @property
    def wishes(self) -> list[Wish]:
        return [(self.nodes, z) for z in self.stencil.points]


class Hessians:
    """Decides when one is measured, and through which weights."""

    def __init__(self, setting: Setting, sampler: Sampler) -> None:
        self._setting, self._sampler, rows = setting, sampler, len(setting.problem.x)
        self._applies = setting.measured is None and has_covariance(len(setting.space), rows)
        # The paper's optimisers, and its epsilon, go by the gradient alone.
        self._steers = self._applies and setting.method.optimizer in ("auto", "lbfgs") and not setting.method.epsilon
        self._precise, self._share = PRECISE * np.sqrt(rows), 1.0
        self._weights: Weights | None = None  # the first, and so the cheapest, that are good enough for standard errors
        self._tried: Weights | None = None  # by `ahead`
        self._probe: _Probe | None = None
        self.latest: Hessian | None = None

    def wishes(self, z: Array, survey: Survey | None) -> list[Wish]:
        """What to add to the round that tries z: a cheap Hessian, or a precise one if the search may end there."""
        self._probe = None
        if not (self._steers and self._setting.wide):
            return []
        affordable = CALLS_A_WORKER * self._setting.width / len(z)
        if len(wanted := self._sampler.nodes.wanted()[0]) <= affordable:
            return self._plan(z, survey, wanted, None)
        if survey and self._weights and survey.model.distance < LAST * self._precise and not self._serves(survey):
            return self._plan(z, survey, self._weights.nodes, self._weights)
        return []

    def note(self, answers: list[Answer]) -> None:
        if self._probe:
            self._probe.moved = [answer.values for answer in answers]

    def follow(self, survey: Survey) -> None:
        reach = WIDE_NEARBY if self._setting.wide else NEARBY
        error = np.hypot(survey.doubt.error, survey.model.distance / reach)
        if error > 4 * self._precise or survey.doubt.share < 1:
            self._weights = None
        elif error <= self._precise and self._weights is None:
            self._weights = survey.weights
        if survey.doubt.share != self._share:  # a sample's Hessian is that much smaller
            self.latest, self._share = None, survey.doubt.share
        probe, self._probe = self._probe, None
        if probe and probe.moved and probe.stencil.z is survey.z:
            self.latest = self._assembled(probe, probe.weights or survey.weights, survey.values)

    def for_errors(self, survey: Survey) -> Asking[Hessian | None]:
        """The latest if it is good enough, else a new one. None if there is no covariance."""
        if not self._applies or self._serves(survey):
            return self.latest
        weights, sampler = self._weights or survey.weights, self._sampler
        probe = _Probe(weights.nodes, self._stencil(survey.z, survey), weights)
        unknown = weights.nodes[~survey.values.holds(weights.nodes)]
        try:
            base, *answers = yield from sampler.caller.ask(sampler.nodes.sites, [(unknown, survey.z), *probe.wishes])
        except CallFailed:
            return None
        probe.moved = [answer.values for answer in answers]
        return self._assembled(probe, weights, survey.values.plus(base.values.lines, base.values.data))

    def ahead(self, survey: Survey) -> Asking[bool]:
        """Take the one for the standard errors as soon as it can be had, for it also saves the last steps."""
        due = self._steers and self._weights is not None and self._tried is not self._weights
        if not due or self._setting.wide or self._serves(survey):
            return False
        self._tried = self._weights
        self.latest = (yield from self.for_errors(survey)) or self.latest
        return True

    def last_step(self, survey: Survey, move: Array, change: Array) -> tuple[Array, float] | None:
        """Newton's step, to be taken without a call, and the distance that it leaves.

        The last `move`, and its `change` of the gradient, test the Hessian.
        """
        hessian, space, whiten = self.latest, self._setting.space, survey.model.whiten
        if not (hessian and self._steers and self._serves(survey) and hessian.curves_upwards) or survey.doubt.sharp:
            return None
        gradient, held = survey.sums.gradient, space.held(survey.z, survey.sums.gradient)
        z = survey.z - hessian.solver(~held)(gradient)
        still_held = space.held(z, gradient + hessian.matrix @ (z - survey.z))
        if ((z < space.low) | (z > space.high) | (still_held != held)).any():
            return None
        missed = np.linalg.norm((change - hessian.matrix @ move) @ whiten) / (np.linalg.norm(change @ whiten) + 1e-300)
        return z, max(UNSEEN_MISS * float(missed), LEAST_MISS) * survey.model.distance

    def _plan(self, z: Array, survey: Survey | None, nodes: Indices, weights: Weights | None) -> list[Wish]:
        self._probe = _Probe(nodes, self._stencil(z, survey), weights)
        return self._probe.wishes

    def _stencil(self, z: Array, survey: Survey | None) -> Stencil:
        return first_stencil(self._setting.space, z, self._sampler.relative_noise(survey.values) if survey else 0.0)

    def _assembled(self, probe: _Probe, weights: Weights, here: Table) -> Hessian:
        matrix = probe.stencil.slopes(weights.gradient(here), [weights.gradient(moved) for moved in probe.moved])
        return Hessian(probe.stencil.z, weights, (matrix + matrix.T) / 2 + np.diag(self._setting.space.prior_root**2))

    def _serves(self, survey: Survey) -> bool:
        latest = self.latest
        if latest is None or self._weights is None or len(latest.weights.nodes) < len(self._weights.nodes):
            return False
        moved = np.linalg.norm(latest.matrix @ (survey.z - latest.z) @ survey.model.whiten)
        return bool(moved <= MOVED * self._precise)
