"""Exit statuses."""

CONVERGED = 0
FAILED = 1  # the oracle or the workers
BAD_INPUT = 2
SHORT = 3  # of the tolerance
INTERRUPTED = 130

OF_RESULT = {"converged": CONVERGED, "budget": SHORT, "stalled": SHORT, "interrupted": INTERRUPTED}
