"""The tuned constants of a fit with groups. It shares the others with every fit, through `TUNING`."""

# When to stop: search.py.
SAFETY = 0.7  # The estimate has to reach this share of the tolerance, as it is no bound.
WORST_GROUP = 5.0  # One group may be this many tolerances away. The docs promise it.
MINOR = 0.25  # An error below this share of the tolerance is not worth a call.
LAGGING = 10.0  # A group this many times as far from its optimum as most is stepped alone.
WAITS = 3  # With random parameters, a few groups get this many steps of their own between those of all.
FEW = 0.25  # Up to this share of the groups cost little beside a step of all.
VARIANCE_GROWTH = 2.0  # A wide spread that grew faster would let early steps carry groups off to other modes.
FAR_RUN = 1e3  # A value that has changed by this factor may have run off along a valley.
FIRST_RADIUS = 1.0  # A first step may change the parameters by their own size.

# Differences: differences.py. Steps are shares of the length over which the outputs bend.
SHORTEST_STEPS = 1e-4, 1e-3  # Shorter first and second differences would magnify jumps that nobody has seen yet.
LONGEST_STEPS = 0.1, 0.2  # Longer ones are no derivatives.
NOISE_RUNS = 40  # Jumps are sparse, and so many runs meet about ten.
NOISE_STEP = 0.01  # An adaptive solver changes its steps within this, and a smooth model's sixth difference is tiny.
LOUDEST_JUMPS = 1e-3  # Above this share of the outputs' variation, a kink in most rows is the likelier cause.
ONE_SIDED_STEP = 0.03  # Over a longer step, the bias of a one-sided mixed difference shifts the spreads.
KINK_MISS = 0.02  # A short move that misses by this share of its effect shows a kink within the differences.
SHORTENING = 8.0  # That move is this much shorter than they are, and so are the next ones.
MOST_SHORTENINGS = 3  # A kink that is nearer still lies at the answer itself.

# The start: start.py.
FIRST_SPREAD = 0.3  # This share of a parameter's size lets the groups part, and still holds one with few rows.
NOISE_LINE = 0.03  # An adaptive solver's jumps show along this share of the parameters' sizes.
POOLED_SHARE = 0.05  # The pooled fit ends when its next step would change a typical residual by this share.
POOLED_JACOBIANS = 40  # The pooled fit is only a start, so it gets the calls of no more Jacobians on all rows.

# The surrogate: surrogate.py and refinement.py.
WORTHWHILE_CALLS = 1000  # If a Jacobian on all rows takes fewer calls, a whole exact fit costs what the nodes would.
PATIENT_CALLS = 30_000  # If it takes more, even a small chance of sparing it is worth all the nodes.
MOST_AXES = 7  # With more inputs and groups' parameters, no affordable polynomial is close enough.
MOST_NODES = 1300  # A regression costs the cube of its nodes, and this one some seconds.
NODES_PER_AXIS = 12  # A first polynomial needs this many for each input and parameter.
VALIDATION_CALLS = 90  # A third is drawn at random, which gives the size of the misses to about 15%.
FIRST_REACH = 0.4  # The first box reaches no further than this share of a size around the start.
LEAST_REACH = 0.01  # Over a narrower margin the outputs would change by too little to give their derivatives.
FENCE = 5.0  # A group this many quartile ranges outside the quartiles would stretch the box for all the others.
ODD_SHARE = 0.02  # Up to this share of the groups get their own calls, which is cheaper than more nodes.
FAILED_SHARE = 0.1  # If more of the nodes fail, the box reaches into where the model does not hold.
CLOSE = 0.3  # A surrogate that misses by this share of a residual leads the steps well.
PASS_STEPS = 25  # More steps on one surrogate mostly chase its errors.
DRAWS = 4  # Each draw of the surrogate's error samples every parameter, so few are enough.
