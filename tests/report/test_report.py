import re
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lpigd_dist.errors import JobError
from lpigd_dist.report import plots
from lpigd_dist.report.folder import Folder
from lpigd_dist.report.html import write_report
from lpigd_dist.report.page import row_plots
from lpigd_dist.report.result import Result
from lpigd_dist.report.timeline import Timeline
from lpigd_dist.workers.scheduler import Span


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data.strip())


@pytest.fixture
def report(tmp_path):
    def write(standing, solution):
        Folder(tmp_path, standing.job).write(standing.result(solution, "converged", "fine"), standing, solution)
        return (tmp_path / "report.html").read_text()

    return write


def test_the_verdict_comes_first_and_then_each_part(report, finished):
    html = report(*finished())
    assert re.findall(r"<h[12]>([^<]*?) ?<", html) == [
        "Converged", "Parameters", "Correlations", "Measured against predicted", "Nodes over the data", "Residuals",
        "Convergence", "Timeline of the workers",
    ]  # fmt: skip
    assert ">0.75</td>" in html
    assert all(f'aria-label="y, residual against {name}"' in html for name in ("u", "v", "row"))


def test_names_stay_text_and_nothing_is_fetched(report, finished):
    bad = '"><script src=x>{{ 7 }}</style>'
    names = {"inputs": (bad, "v"), "outputs": (bad + "y",), "names": (bad, "b"), "name": bad, "warnings": (bad,)}
    page = Parsed(report(*finished(**names)))
    assert bad in page.texts
    assert not page.tags & {"script", "link", "img"}
    assert not page.attributes & {"src", "href"}


def test_the_size_does_not_grow_with_the_rows_or_the_inputs(report, finished):
    assert len(report(*finished(rows=200_000))) < 3 * len(report(*finished(rows=1000)))
    html = report(*finished(inputs=tuple(f"x{i}" for i in range(20)), outputs=tuple("abcd")))
    assert "24 more plots are left out" in html


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", ["one row", "no inputs", "constant", "gaps", "no answer yet"])
def test_odd_fits_have_a_report(report, finished, case):
    standing, solution = finished(rows=1 if case == "one row" else 50, inputs=() if case == "no inputs" else ("u",))
    if case == "constant":
        standing.job.problem.x[:] = standing.job.problem.y[:] = solution.fitted[:] = 0
    if case == "gaps":
        standing.job.problem.y[::2] = np.nan
    if case == "no answer yet":
        standing.history.clear()
        solution = replace(solution, fitted=None, covariance=None, nodes=solution.nodes[:0], loss=None)
    html = report(standing, solution)
    assert "1.235" in html
    assert not re.search(r"[ MLh\"]-?(nan|inf)", html)


def test_a_single_outlier_among_many_rows_is_drawn():
    values = np.append(np.zeros(100_000), 1.0)
    scale = plots.Scale.around(values)
    rows = plots.counts(scale.cells(values, plots.COLUMNS), scale.cells(values, plots.LINES))
    assert rows.sum() == len(values)
    assert plots.density("rows", rows)[0].path == "M116.5 2.5h0M3.5 77.5h0"  # top right, bottom left


@given(st.floats(-1e12, 1e12), st.floats(1e-9, 1e3))
def test_an_axis_has_ticks_that_stand_where_their_labels_say(low, share):
    scale = plots.Scale.around(np.array([low, low + share * (abs(low) + 1e-9)]))
    ticks = scale.axis("x").ticks
    assert 1 <= len(ticks) <= plots.MOST_TICKS
    for place, label in ticks:
        assert scale.place(float(label.replace("−", "-"))) == pytest.approx(place, abs=0.01)


def test_the_timeline_gives_the_share_of_each_interval_that_a_worker_was_busy():
    timeline = Timeline()
    for start, end, outcome in ((0.5, 2.0, "done"), (2.0, 2.5, "failed"), (3.25, 3.5, "done")):
        timeline.add(Span("w", start, end, 1, outcome))
    assert timeline.shares("w", "done", np.arange(6.0)).tolist() == [0.5, 1, 0, 0.25, 0]


def test_a_report_can_be_made_again_or_from_the_result_alone(report, finished, tmp_path):
    html = report(*finished())
    assert write_report(tmp_path).read_text() == html
    (tmp_path / "report.json").unlink()
    assert "1.235" in write_report(tmp_path).read_text()
    with pytest.raises(JobError, match="No fit has begun"):
        write_report(tmp_path / "elsewhere")


def test_the_folder_keeps_the_intervals_and_the_nodes(report, finished, tmp_path):
    standing, solution = finished(intervals=np.array([[1.2, 1.3], [1.1, np.inf]]))
    assert "<td>[1.100, inf]</td>" in report(standing, solution)
    loaded = Result.load(tmp_path)
    assert loaded.intervals == {"a": [1.2, 1.3], "b": [1.1, None]}
    np.testing.assert_array_equal(loaded.node_inputs, solution.nodes)


def test_a_censored_cell_is_drawn_like_one_that_was_not_measured(finished):
    standing, solution = finished()
    problem = standing.job.problem
    censored = (problem.y > 1.5).astype(float)

    def residuals(**changes):
        job = replace(standing.job, problem=replace(problem, **changes))
        return row_plots(job, solution.fitted, solution.nodes).residuals

    assert residuals(censored=censored) == residuals(y=np.where(censored, np.nan, problem.y)) != residuals()
