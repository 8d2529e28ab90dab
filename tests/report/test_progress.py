import io
import sys

from lpigd_dist.report.progress import open_progress
from lpigd_dist.workers.scheduler import Load


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_log_gets_plain_lines_when_there_is_news_or_after_a_long_silence(finished, capsys):
    standing, _ = finished()
    standing.load = Load(busy=3, workers=4, done=5, total=9)
    with open_progress(standing, True) as progress:
        progress.update()
        progress.update()
        standing.began -= 60
        progress.update()
    printed = capsys.readouterr()
    _, news, sign_of_life = printed.err.splitlines()
    assert printed.out == ""
    assert news.endswith(
        "round 3: 60 calls, 3 of 4 workers busy, 10 nodes, loss 0.0105, error estimate 0.05 (tolerance 0.1)"
    )
    assert sign_of_life.startswith("[1 min")


def test_a_terminal_gets_a_live_display_in_which_names_are_no_markup(finished, monkeypatch):
    standing, _ = finished(name="[/bold]")
    standing.load = Load(busy=3, workers=4, done=5, total=9)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with open_progress(standing, True):
        pass
    for shown in ("[/bold]", "round 4", "60 calls", "5 of 9", "3 of 4 busy", "loss 0.0105", "0.05 (tolerance 0.1)"):
        assert shown in terminal.getvalue()
