"""Every tuned constant of the solver, each with its reason. Errors and distances are in standard errors.

Constants that a textbook fixes, and limits that only bound memory or loops, stand beside their code.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    # When to stop, and what to do next: fit/policy.py and fit/search.py.
    safety: float = 0.8  # The estimate has to reach this share of the tolerance, as it is no bound.
    interpolation_share: float = 0.85  # Interpolation may take this share of that, since nodes cost the most.
    aim: float = 0.7  # A refinement aims this far below what is needed, so as to need no further round.
    worth_a_step: float = 0.5  # An error matters once it is this share of the step, or of a larger error.
    stale_margin: float = 0.8  # This times the root of a Jacobian's cost is the error that a step may ignore.
    far_jacobian_error: float = 0.4  # A step can bear this relative error of the Jacobian.
    near_jacobian_error: float = 0.12  # The standard errors can bear this one.
    near: float = 10.0  # Within this distance the quadratic model holds, and so does a validation.
    patience: int = 8  # After this many idle steps, more of them will not help.
    least_gain: float = 0.01  # A smaller fall of the log-likelihood is no progress.
    slowest_rate: float = 0.9  # A last stretch that seems slower is more likely an error in the Jacobian.
    race_steps: int = 40  # One of several starts gets no more, as it is then far behind.

    # How calls are traded for rounds.
    eager_workers: int = 64  # With this many workers only rounds count.
    calls_per_worker: int = 8  # A round with no more calls for each worker counts as short.
    look_ahead: float = 35.0  # The most eager fit prepares for a step this much shorter than the present one.
    idle_growth: float = 4.0  # Nodes may grow by this factor in a short round.

    # Steps: optimize/.
    radius_change: float = 3.0  # The trust region grows and shrinks by this factor.
    zero_guard: float = (
        0.2  # A long step first leaves a parameter this share of its value, as models often fail beyond 0.
    )
    largest_response: float = 3.0  # A change that alters the outputs by this many times their variation is large.
    least_curvature: float = (
        0.3  # Huber's curvature is no less a share of its weights, or outliers would end in wild steps.
    )
    descent_memory: int = 10  # Gradient descent may return to the highest of this many losses, as its long steps need.
    aligned_secant: float = (
        0.8  # Above this squared cosine of move and change, their ratio is the curvature along the move.
    )
    nesterov_relaxation: float = 1.05  # A measured step grows by this, in case the loss has become flatter.
    first_burst: int = 200  # SGD takes this many steps between looks, so that looking costs little.
    worst_condition: float = 1e4  # A measured mu stays above L1 over this, so that SGD's steps do shrink.

    # Derivatives in theta: derivatives/.
    first_step: float = (
        math.pi / 3000
    )  # This share of a size is clear of most noise and curvature. A round one would look printed.
    longest_probe: float = 0.3  # A difference over a larger share of a size is no derivative.
    legible_change: float = 30.0  # A change of this many times the noise gives a slope to a few percent.
    nonlinear_miss: float = 0.1  # A first difference that is off by this share has to be looked into.
    kernel_power: float = 3.95  # The remainder is nearly quadratic (4), with some room for kinks (3).
    metric_power: float = 0.5  # Curvature follows the root of a direction's effect.
    least_metric: float = 0.03  # Even a direction without effect may curve.
    roughness_memory: float = 0.5  # Each older miss counts this much less, since roughness changes with theta.
    hidden_curvature: float = 0.3  # Up to this share of a miss that noise explains may still be curvature.
    probe_bias: float = 0.15  # A fresh probe's bias may take this share of the goal.
    useful_probe: float = 0.3  # A probe that removes less of its direction's variance is limited by noise.
    dear_point: float = 20.0  # A point must be this much better than a fresh probe to be called at new nodes.
    stencil_points: int = 3  # More points for each parameter cost time and tell nothing new.
    jacobian_accuracy: float = 0.05  # Standard errors need the Jacobian to this share.
    noise_surprise: float = 500.0  # Roughness that grows by this factor at once is more likely noise.
    noise_gain: float = 4.0  # Interpolation multiplies the noise of the nodes' differences by about this.
    wild_rise: float = 30.0  # A point where the loss is this many times as high tells nothing about derivatives here.
    noise_margin: float = 2.0  # The true noise may exceed the measured one by this factor.
    hessian_accuracy: float = 0.002  # Times √n, this interpolation error gives a Hessian to about 2%.
    stepped_response: float = 6.0  # A gradient that steps is differenced over this distance, for enough rows to cross.

    # Flat directions: fit/exploration.py and fit/long_steps.py.
    least_effect: float = 0.003  # A parameter whose whole size is worth less has no effect.
    unsettled_step: float = 0.03  # A last step beyond this share of a size may be on its way to infinity.

    # The scale of the residuals, and errors: losses/scale.py and inference/.
    scale_drift: float = 0.03  # A unit of distance that is off by less is not worth another pass.
    stabilised_ratio: float = 10.0  # Logarithms are interpolated if that evens out the rows' weights by this factor.
    own_scale_freedom: float = 20.0  # An output with this many degrees of freedom needs no help from the others.
    clean_oracle: float = (
        1e-5  # Data is taken as exact only if the oracle's noise is below this share of its variation.
    )
    involved_share: float = 0.02  # A parameter with this share in a null direction is not identified.
    run_margin: float = 2.0  # Intervals need longer runs of rows than Andrews's rule, which aims at the variance.
    least_interval: float = 0.7  # An interval is no less a share of the plain one, which adds about 1% to its cover.
    understated_errors: float = 1.5  # Robust errors this much above the plain ones need saying.

    # A cell's regression: surrogate/regression.py.
    terms_per_node: float = 2.5  # The terms beyond the nodes' reach describe the error.
    spare_terms: int = 12  # A cell with very few nodes needs this many more for that.
    usual_decay: float = 0.7  # Before any value is seen, each degree halves a term, give or take as much.
    axis_spread: float = 1.5  # Inputs differ by about this much in the logarithm of how much they matter.
    slowest_decay: float = 0.02  # Without any decay, no number of terms would be enough.
    largest_decay_move: float = 1.5  # Fisher scoring overshoots beyond this.
    scoring_steps: int = 6  # The decay starts from its last value, so a few are enough.
    settled_gain: float = 0.2  # A smaller gain in log-likelihood is not worth another step.
    lost_freedom: float = 2.0  # Fitting the decay makes a few nodes look smoother than the function is.

    # A cell's shape: surrogate/region.py and surrogate/cell.py.
    nodes_per_input: int = 50  # A cell with more is cut anyway, as a regression costs the cube of its nodes.
    most_cell_nodes: int = 400  # The same for any number of inputs.
    sample_sites: int = 600  # This many sites stand for a cell, as candidate nodes and for its mean error.
    rim_sites: int = 100  # This many more come from the rim, which a random sample misses.
    skewed_ratio: float = 4.0  # A positive input that spans this ratio may be smoother in its logarithm.
    thin_ratio: float = 0.2  # Inputs whose least spread is this share of their largest lie near a surface.
    shape_price: float = 1.5  # A cut, another frame, or each turned axis has to earn this much log-likelihood.
    hopeless_cut: float = 2.5  # A first cut that loses this times √nodes shows a smooth cell.
    uneven_cut: float = 0.3  # Cuts are tried in the middle and at this share from each end.
    reshape_growth: float = 1.35  # Shapes are tried again when the nodes have grown by this factor.
    refit_change: float = 2.0  # The values' roughness may change by this factor before the decay is learnt again.
    upset_change: float = 10.0  # The same at a trial step, where only a blow-up matters.

    # Refinement and validation: surrogate/adaptive.py and surrogate/interpolant.py.
    few_sites: int = 40  # So few sites are all nodes, since finding out which to skip would cost as much.
    first_nodes: int = 5  # These give a parabola, and two more to see how good it is.
    growth: float = 0.6  # A cell grows by no larger share before it learns again.
    nearly_all: float = 0.6  # A cell that needs this share of its sites takes them all, and is then exact.
    deferred_gain: float = 8.0  # No node is taken that gains this much less than one that has to wait a round.
    margin: float = 1.6  # An error model that was fitted to a few points understates the error.
    uncancelled: float = 0.1  # Errors in the values are never trusted to cancel in the sum to below this share.
    uncancelled_jacobian: float = 0.5  # The same for errors in the Jacobian.
    aligned_errors: float = 0.3  # Errors that share their cause are taken to have this correlation.
    validation_nodes: int = 3  # Validation takes at least this many new nodes.
    validated_share: float = 0.12  # In a large cell it takes this share of its nodes.
    corners: int = 24  # It tests this many corners of a cell that has been cut.
    sharp_corners: int = 120  # Once a kink has been seen, any corner may hide one.
    sparse_effect: float = 0.01  # A parameter whose typical effect is below this share of its largest acts on few rows.
    surprising: float = 3.0  # A miss of this many standard deviations is no chance.
    stray_miss: float = 4.0  # A site that misses by this many becomes a node.
    sharp_miss: float = 100.0  # Only a kink or a jump explains a miss of this many.
    material_miss: float = 0.3  # A miss below this times the tolerance, against a typical residual, is harmless.
    loosest_validation: float = 0.2  # A looser tolerance is validated as this one.

    # The paper's grid: grid/.
    grid_validation_rows: int = 24  # So many random rows give the size of the misses to about 15%.
    grid_most_trust: float = 2.0  # Misses beyond this many times their prediction are taken as unexplained.
    grid_caution: float = 4.5  # A few rows may shrink the estimate by this factor, and further only with this margin.
    grid_degree_gain: float = 2.0  # Two more degrees are added if the last two cut the misses by this factor.
    grid_most_degree: int = 7  # Higher degrees swing at the faces of the cube.

    @property
    def noise_nodes(self) -> int:
        """Noise differs between nodes, so it is measured at as many as a fit begins with."""
        return self.first_nodes

    @property
    def beyond_noise(self) -> float:
        """A change within this many times the measured noise may be none."""
        return self.surprising * self.noise_margin

    @property
    def sharp_margin(self) -> float:
        """Beside a kink the margin counts twice."""
        return self.margin**2

    @property
    def longest_step(self) -> float:
        """The trust region grows only twice beyond a parameter's size, as a longer step may land on flat ground."""
        return self.radius_change**2


TUNING = Tuning()


@contextmanager
def tuned(**changes: float) -> Iterator[None]:
    """Within this block the solver has these constants changed, so that an ablation is a loop."""
    before = {name: getattr(TUNING, name) for name in changes}
    vars(TUNING).update(changes)
    try:
        yield
    finally:
        vars(TUNING).update(before)
