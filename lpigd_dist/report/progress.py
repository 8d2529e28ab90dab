"""Progress on standard error: a live display in a terminal, plain lines in a batch log."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from lpigd_dist.report.result import Step
from lpigd_dist.report.standing import Standing
from lpigd_dist.text import counted, duration, printable

if TYPE_CHECKING:
    from rich.console import RenderableType

# A log gets a line for an iteration or a new reason at most this often, and shows signs of life at least that often.
SHORTEST_GAP_SECONDS, LONGEST_GAP_SECONDS = 1.0, 30.0
BAR_COLUMNS = 20
# A shorter wait is over before its estimate has been read.
SHORTEST_WAIT_SECONDS = 1.0


class Progress:
    """Shows nothing."""

    def update(self) -> None:
        """The standing has changed."""

    def say(self, line: str) -> None:
        """Show a line that stays."""


@contextmanager
def open_progress(standing: Standing, shown: bool) -> Iterator[Progress]:
    if not shown:
        yield Progress()
    # `inline` is for debuggers, whose prompt a live display would paint over.
    elif sys.stderr.isatty() and os.environ.get("TERM") != "dumb" and standing.job.run.on != ("inline",):
        from rich.console import Console
        from rich.live import Live

        with Live(console=Console(stderr=True), get_renderable=_Panel(standing).draw, transient=True):
            yield _Live()
    else:
        yield _Lines(standing)


def _calls(standing: Standing) -> str:
    extra = {"replayed": standing.replayed_calls, "failed": standing.failed_calls}
    return ", ".join(
        [counted(standing.oracle_calls, "call"), *(f"{count:,} {word}" for word, count in extra.items() if count)]
    )


def _error(step: Step | None, tolerance: float | None) -> str:
    estimate = "not known yet" if step is None or step.error_estimate is None else f"{step.error_estimate:.3g}"
    return estimate if tolerance is None else f"{estimate} (tolerance {tolerance:g})"


def _state(step: Step) -> str:
    return counted(step.nodes, "node") + ("" if step.loss is None else f", loss {step.loss:.6g}")


def _busy(standing: Standing) -> list[str]:
    usage, share = standing.usage, standing.usage.busy_share
    return [] if share is None or not usage.workers else [f"{counted(usage.workers, 'worker')} {share:.0%} busy"]


def _time_left(standing: Standing) -> list[str]:
    waits = {
        "about {} left in this round": standing.usage.round_seconds_left,
        "about {} until the budget ends": standing.most_seconds_left,
    }
    return [text.format(duration(wait)) for text, wait in waits.items() if wait and wait >= SHORTEST_WAIT_SECONDS]


class _Live(Progress):
    """The live display redraws itself, and keeps what is printed above it."""

    def say(self, line: str) -> None:
        print(printable(line), file=sys.stderr, flush=True)


class _Lines(Progress):
    def __init__(self, standing: Standing) -> None:
        self._standing = standing
        self._step: Step | None = None
        self._reason = ""
        self._printed = 0.0
        problem = standing.job.problem
        sizes = f"{counted(problem.rows, 'row')}, {counted(len(problem.parameters), 'parameter')}"
        self.say(f"{standing.verb} {standing.job.name}: {sizes}")

    def update(self) -> None:
        standing, usage = self._standing, self._standing.usage
        step = standing.history[-1] if standing.history else None
        gap = standing.seconds - self._printed
        in_round = usage.done < usage.total
        reason = usage.reason if in_round else self._reason
        is_first = step is not None and self._step is None
        is_news = is_first or (gap >= SHORTEST_GAP_SECONDS and (step is not self._step or reason != self._reason))
        if not is_news and gap < LONGEST_GAP_SECONDS:
            return
        self._step, self._reason = step, reason
        doing = f" ({reason})" if in_round and reason else ""
        parts = [f"round {standing.rounds + in_round:,}{doing}: {_calls(standing)}", *_busy(standing)]
        if step:
            parts += [_state(step), f"error estimate {_error(step, standing.tolerance)}"]
        self.say(", ".join([*parts, *_time_left(standing)]))

    def say(self, line: str) -> None:
        self._printed = self._standing.seconds
        print(printable(f"[{duration(self._printed)}] {line}"), file=sys.stderr, flush=True)


class _Panel:
    """Drawn by Rich's own thread, so the clock runs while the solver computes."""

    def __init__(self, standing: Standing) -> None:
        from rich.spinner import Spinner

        self._standing = standing
        self._spinner = Spinner("dots", style="cyan")
        self._worst = 0.0

    def draw(self) -> "RenderableType":
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        standing, usage = self._standing, self._standing.usage
        step = next(iter(standing.history[-1:]), None)
        facts = [duration(standing.seconds), _calls(standing), *([_state(step)] if step else [])]
        self._spinner.update(text=Text.assemble((printable(standing.job.name), "bold"), "  ", ", ".join(facts)))
        bars = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)

        def add(label: str, done: float, total: float, text: str) -> None:
            bar = ProgressBar(total or 1, done, BAR_COLUMNS, complete_style="cyan", finished_style="cyan")
            bars.add_row(Text(label, "dim"), bar, Text(text))

        if usage.workers:
            done = ", ".join([f"{usage.done:,} of {usage.total:,} calls", *filter(None, [printable(usage.reason)])])
            add(f"round {standing.rounds + (usage.done < usage.total):,}", usage.done, usage.total, done)
            add("workers", usage.busy_share or 0, 1, "".join(_busy(standing)))
        else:
            add("workers", 0, 1, "waiting for the first")
        if standing.is_fit:
            add("error estimate", self._closeness(step), 1, _error(step, standing.tolerance))
        return Group(self._spinner, bars, *(Text(f"  {wait}", "dim") for wait in _time_left(standing)))

    def _closeness(self, step: Step | None) -> float:
        """From 0 at the worst estimate so far to 1 at the tolerance, on a logarithmic scale."""
        tolerance = self._standing.tolerance
        if step is None or step.error_estimate is None or not tolerance:
            return 0.0
        if step.error_estimate <= tolerance:
            return 1.0
        self._worst = max(self._worst, step.error_estimate)
        return 1 - math.log(step.error_estimate / tolerance) / math.log(self._worst / tolerance)
