"""The tuned constants of this folder. Errors are in standard errors, widened where the robust ones lead."""

TOLERANCE = 0.1  # This is 5% of a 95% interval's half-width.
INPUT_GOAL = 0.06  # Interpolation across the inputs may take this much of it, since every point pays for each node.
PARAMETER_GOAL = 0.04  # Regression across the parameters may take this much.
WORST_SHIFT = 1.3  # An error moves the worst parameter this many times as far as a typical one.
RELATIVE_SHIFT = 0.7  # A relative error of the changes is mostly orthogonal to them, and moves an end by this share.
LEGIBLE = 100.0  # A step in the parameters grows until its change is this many times the oracle's noise.
WILD = 10.0  # A point that changes the outputs by this many times what matters would spoil the regression.
TRUSTED = 2.5  # The regression is followed to this many times the points' own extent.
WIDE_RATIO = 3.0  # A parameter that spans this ratio may be smoother in its logarithm.
NEGLIGIBLE = 0.01  # A direction in which no point changes the residuals by more adds nothing to the loss.
FAR_RATIO = 100.0  # Without a bound, a parameter is followed to this many times its value or its standard error.
FAR_LOGARITHM = 9.2  # A `log` parameter is followed over four decades.
