"""The benchmark's tables and plots."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from lpigd_dist.bench.paper.checks import Descent, WeightSpeed
from lpigd_dist.bench.paper.contest import BASELINES, METHODS
from lpigd_dist.bench.paper.problem import L1, MU, Cusped
from lpigd_dist.bench.paper.sweeps import Curve, Sweep
from lpigd_dist.bench.table import text_table

KEY = f"""Calls to reach F - F* <= epsilon, each method at its best setting in hindsight; "-" is not within the limits.
mu = {MU:g}, L1 = {L1:g}; d = {Cusped.d}, eta = {Cusped.eta:g} and p = {Cusped.p} unless swept. lpi-gd is Algorithm 1.
fitted: the slope of log calls. no log: the same without the bound's factor log(gap / epsilon).
predicted: the exponent of the upper bound, which a method may beat."""


def report(sweeps: Sequence[Sweep], descents: Sequence[Descent], speeds: Sequence[WeightSpeed]) -> str:
    lemma = ((d.points, len(d.gaps) - 1, f"{d.gaps[-1]:.2e}", f"{d.bounds[-1]:.2e}", d.largest_ratio) for d in descents)
    rates = ((s.d, s.rows_a_second, s.literal_rows_a_second, s.largest_difference) for s in speeds)
    weights = ((d, round(fast), round(slow), round(fast / slow), f"{error:.0e}") for d, fast, slow, error in rates)
    losses = list(_losses(sweeps))
    sections = [
        KEY,
        *map(_sweep_table, sweeps),
        f"Where Algorithm 1 loses to a baseline: {len(losses)} of {sum(len(s.points) for s in sweeps)} points",
        *([text_table("sweep|at|lpi-gd|beaten by|its calls", losses)] if losses else []),
        "Lemma 4 along Algorithm 1: it holds if the ratio is at most 1",
        text_table("m|steps|last gap|last bound|largest gap / bound", lemma),
        "grid_weights beside the formula as printed",
        text_table("d|rows/s|formula's rows/s|times faster|largest difference", weights),
    ]
    return "\n\n".join(sections)


def _sweep_table(sweep: Sweep) -> str:
    def line(name: str, curve: Curve) -> list[object]:
        exponents = curve.exponent, curve.exponent_without_log, curve.predicted
        calls = (reach and reach.calls for reach in curve.reaches)
        return [name, *calls, *(None if exponent is None else f"{exponent:5.2f}" for exponent in exponents)]

    header = [sweep.variable, *(f"{point.value:,.0f}" for point in sweep.points), "fitted", "no log", "predicted"]
    return f"Sweep of {sweep.title}\n" + text_table("|".join(header), (line(*item) for item in sweep.curves.items()))


def _losses(sweeps: Sequence[Sweep]) -> Iterator[list[object]]:
    for sweep in sweeps:
        for index, (point, reach) in enumerate(zip(sweep.points, sweep.curves["lpi-gd"].reaches, strict=True)):
            calls, name = sweep.winner(index, BASELINES)
            if calls < sweep.winner(index, ["lpi-gd"])[0]:
                yield [sweep.title, f"{sweep.variable} = {point.value:,.0f}", reach and reach.calls, name, calls]


def plot_sweeps(sweeps: Sequence[Sweep], file: Path) -> None:
    lines = -(-len(sweeps) // 3)
    figure = Figure(figsize=(13, 3.4 * lines + 0.6), layout="constrained")
    for at, sweep in enumerate(sweeps, 1):
        panel = figure.add_subplot(lines, 3, at, title=sweep.title, xlabel=sweep.variable, ylabel="calls")
        for name, curve in sweep.curves.items():
            calls = [reach.calls if reach else float("nan") for reach in curve.reaches]
            panel.loglog([point.value for point in sweep.points], calls, ".--" if name in BASELINES else "o-", ms=4)
        panel.set_xticks([point.value for point in sweep.points], [f"{point.value:,.0f}" for point in sweep.points])
        panel.set_xticks([], minor=True)
    figure.legend(figure.axes[0].lines, METHODS, loc="outside upper center", ncols=len(METHODS), frameon=False)
    figure.savefig(file, dpi=110)


def plot_lemma_4(descents: Sequence[Descent], file: Path) -> None:
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    panel = figure.add_subplot(title="Algorithm 1 (solid) and Lemma 4's bound (dashed)", xlabel="step", ylabel="F - F*")
    for descent in descents:
        (line,) = panel.semilogy(descent.gaps, label=f"m = {descent.points}")
        panel.semilogy(descent.bounds, "--", color=line.get_color())
    panel.legend(frameon=False)
    figure.savefig(file, dpi=110)
