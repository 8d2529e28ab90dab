import io
import sys
from dataclasses import replace

import pytest

from lpigd_dist.report.progress import open_progress
from lpigd_dist.report.usage import Usage
from lpigd_dist.workers.scheduler import Span


class Terminal(io.StringIO):
    def isatty(self):
        return True


def uneven_round(reason="validating"):
    """Three of 4 workers took 10 s for a call each, and the fourth is still at one after 20 s. Eight calls are left."""
    usage = Usage()
    usage.begin_round(11, reason)
    for _ in range(4):
        usage.start_batch(0)
    usage.count_workers(4, 0.1)
    for worker in "abc":
        usage.end_batch(Span(worker, 0, 10, 1, "done"))
    usage.done = 3
    usage.count_workers(4, 20)
    return usage


def test_the_busy_share_is_over_time_and_leaves_out_work_that_was_not_needed():
    usage = uneven_round()
    assert usage.busy_share == pytest.approx(50 / 80)
    assert usage.round_seconds_left == pytest.approx((8 * 10 - 20) / 4)
    usage.end_batch(Span("d", 0, 20, 1, "unused"))
    assert usage.busy_share == pytest.approx(30 / 80)


def test_no_time_is_promised_without_grounds(finished):
    standing, _ = finished()
    standing.usage = uneven_round()
    standing.usage.done = 10  # the last call has outlasted the mean
    assert standing.usage.round_seconds_left is standing.most_seconds_left is Usage().round_seconds_left is None
    standing.calls_left = 300
    assert standing.most_seconds_left == pytest.approx(300 * 20 / 3)
    standing.job = replace(standing.job, method=replace(standing.job.method, iterations=5))
    assert standing.most_seconds_left == pytest.approx(3 * 20 * 20 / 3)


def test_a_new_reason_gets_a_line_although_theta_stays(finished, capsys):
    standing, _ = finished()
    with open_progress(standing, True) as progress:
        for reason in ("validating", "validating", "refining"):
            standing.usage = uneven_round(reason)
            standing.began -= 2
            progress.update()
    assert [line.split()[4] for line in capsys.readouterr().err.splitlines()[1:]] == ["(validating):", "(refining):"]


def test_a_log_gets_plain_lines_when_there_is_news_or_after_a_long_silence(finished, capsys):
    standing, _ = finished()
    standing.usage = uneven_round()
    with open_progress(standing, True) as progress:
        progress.update()
        progress.update()
        standing.began -= 60
        progress.update()
    printed = capsys.readouterr()
    _, news, sign_of_life = printed.err.splitlines()
    assert printed.out == ""
    assert news.endswith(
        "round 4 (validating): 60 calls, 4 workers 62% busy, 10 nodes, loss 0.0105, "
        "error estimate 0.05 (tolerance 0.1), about 15.0 s left in this round"
    )
    assert sign_of_life.startswith("[1 min")


def test_a_terminal_gets_a_live_display_in_which_names_are_no_markup(finished, monkeypatch):
    standing, _ = finished(name="[/bold]")
    standing.usage = uneven_round()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with open_progress(standing, True):
        pass
    for shown in (
        "[/bold]",
        "round 4",
        "60 calls",
        "3 of 11 calls, validating",
        "62% busy",
        "15.0 s left",
        "loss 0.0105",
        "0.05 (tolerance 0.1)",
    ):
        assert shown in terminal.getvalue()
