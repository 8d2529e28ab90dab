"""The benchmarks' tables and the plot of error against calls."""

from collections.abc import Sequence
from pathlib import Path

from lpigd_dist.bench.calls.compare import METHODS, Outcome
from lpigd_dist.bench.calls.honesty import Honesty
from lpigd_dist.bench.calls.nist import PARAMETER_DIGITS, STDERR_DIGITS, Attempt
from lpigd_dist.bench.calls.rows import Footprint
from lpigd_dist.bench.table import text_table

# Errors this far below the tolerance are all drawn alike, so that the axis shows the range that matters.
PLOT_FLOOR = 0.01


def calls_table(outcomes: Sequence[Outcome]) -> str:
    scipy = {outcome.problem: outcome.calls for outcome in outcomes if outcome.method == "scipy"}

    def cells(o: Outcome) -> tuple[object, ...]:
        share = o.calls / scipy[o.problem] if o.problem in scipy else None
        return o.problem, o.method, o.calls, share, o.rounds, o.error, o.estimate, o.status, o.note.partition("\n")[0]

    return text_table("problem|method|calls|of SciPy's|rounds|true error|estimate|status|note", map(cells, outcomes))


def honesty_table(summaries: Sequence[Honesty]) -> str:
    lines = (
        (s.problem, s.tolerance, s.converged, s.within, s.worst_ratio, s.worst_seed, s.median_calls, s.honest)
        for s in summaries
    )
    return text_table("problem|tolerance|converged|within|worst ratio|its seed|median calls|honest", lines)


def nist_table(attempts: Sequence[Attempt]) -> str:
    lines = (
        (a.problem, a.start, a.status, a.calls, a.digits, a.stderr_digits, a.local_minimum, a.scipy_digits)
        for a in attempts
    )
    return (
        text_table("problem|start|status|calls|digits|stderr digits|local minimum|SciPy's digits", lines)
        + f"\n\n{sum(a.reached for a in attempts)} of {len(attempts)} have {PARAMETER_DIGITS} digits of the parameters "
        f"and {STDERR_DIGITS} of the standard errors. "
        f"SciPy has the parameters in {sum(a.scipy_digits >= PARAMETER_DIGITS for a in attempts)}.\n"
        f"{sum(a.local_minimum is False for a in attempts)} converged at a point that is not a local minimum."
    )


def rows_table(scales: Sequence[Footprint]) -> str:
    lines = (
        (s.oracle, s.rows, s.parameters, s.status, s.calls, s.rounds, s.seconds, s.peak_mib, s.error) for s in scales
    )
    return (
        text_table("oracle|rows|parameters|status|calls|rounds|coordinator s|peak MiB|true error", lines)
        + "\n\nA simulator's error is in standard errors; a gradient oracle's is its gradient over that at the start."
    )


def plot_calls(outcomes: Sequence[Outcome], tolerance: float, file: Path) -> None:
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(outcome.problem for outcome in outcomes))
    columns = min(len(names), 3 if len(names) < 10 else 4)
    lines = -(-len(names) // columns)
    figure = Figure(figsize=(max(4 * columns, 7), 3 * lines + 1), layout="constrained")
    panels = {name: figure.add_subplot(lines, columns, at) for at, name in enumerate(names, 1)}
    drawn = {}
    for outcome in outcomes:
        points = [(calls, max(error, PLOT_FLOOR * tolerance)) for calls, error in outcome.curve if calls]
        if points:
            # DFO-LS is dashed, in the colour that SciPy has on the same rows.
            ours, dashed = outcome.method == "default", outcome.method.startswith("dfols")
            like = "scipy" if outcome.method == "dfols" else outcome.method.removeprefix("dfols+")
            style = f"C{METHODS.index(like)}.{'--' if dashed else '-'}"
            (drawn[outcome.method],) = panels[outcome.problem].loglog(
                *zip(*points, strict=True), style, linewidth=2.5 if ours else 1, zorder=2 + ours
            )
    for name, panel in panels.items():
        panel.set_title(name, parse_math=False)
        panel.axhline(tolerance, color="grey", linestyle="--", linewidth=1)
    figure.supxlabel("calls: along the fit for default, grid, scipy and dfols; a whole fit of each size for the others")
    figure.supylabel("true error, in standard errors (dashed: the tolerance)", fontsize="medium")
    figure.legend(drawn.values(), drawn.keys(), loc="outside upper center", ncols=2 * columns + 2, frameon=False)
    figure.savefig(file, dpi=110)
