"""What becomes of a converged result when its fit is run again."""

from dataclasses import replace

from lpigd_dist.report.result import Result

CHECKING = "checking the answer that an earlier run found, and starting from it"
# An answer is refuted by one that lies this many times farther from it than their two errors could explain.
REFUTING_DISTANCE = 3.0


def is_worse(new: Result, converged: Result, tolerance: float | None) -> bool:
    """Whether a run ended before it could either confirm the converged answer or improve on it."""
    # A stall is a verdict on the answer, unless failed calls may have caused it.
    if new.status == "converged" or (new.status == "stalled" and not new.failed_calls):
        return False
    if new.error_estimate is None or tolerance is None:
        return True
    on_way_to_tighter = tolerance < new.error_estimate < (converged.error_estimate or 0.0)
    return not on_way_to_tighter and not _is_refuted(new, converged)


def kept(new: Result, converged: Result) -> Result:
    """The converged answer, with the ending and the counts of the run that fell short of it."""
    counts = ("rounds", "oracle_calls", "replayed_calls", "failed_calls", "seconds", "history", "job")
    return replace(
        converged,
        status=new.status,
        message=f"{new.message} The answer is still the one that converged in an earlier run, as is result.json.",
        fitted=new.fitted if new.parameters == converged.parameters else None,
        **{name: getattr(new, name) for name in counts},
    )


def compared(new: Result, converged: Result, is_check: bool) -> Result:
    """The result that replaces a converged one. It says how far the answer has moved, if that is news."""
    distance = _distance(new, converged)
    if _is_refuted(new, converged):
        warning = f"The answer that an earlier run called converged is {distance:.3g} standard errors from this one."
        return replace(new, warnings=[*new.warnings, warning])
    if not is_check:
        return new
    moved = f", and moved it by {distance:.2g} standard errors" if distance else ""
    return replace(new, message=f"{new.message} This run checked the answer of an earlier one{moved}.")


def _distance(new: Result, old: Result) -> float:
    """The most that a parameter has moved, in its standard errors."""
    moves = (abs(new.parameters[name] - old.parameters[name]) / error for name, error in new.stderr.items() if error)
    return max(moves, default=0.0)


def _is_refuted(new: Result, old: Result) -> bool:
    """Moves below a standard error never count, since they change no conclusion."""
    if new.error_estimate is None:
        return False
    return _distance(new, old) > max(1.0, REFUTING_DISTANCE * (new.error_estimate + (old.error_estimate or 0.0)))
