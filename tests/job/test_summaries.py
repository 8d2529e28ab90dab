import itertools

import numpy as np
import pytest

from lpigd_dist import JobError

DATA = np.column_stack([np.arange(1.0, 11), [4.4, 5.7, 7.1, 8.6, 9.8, 11.3, 12.5, 14.1, 15.2, 16.9]])


def rows(data=DATA, labels=("run",)):
    return "".join(f"{label},{x},{y}\n" for label, (x, y) in zip(itertools.cycle(labels), data))


def summary(label, statistic, data=DATA, decimals=9):
    return rows([np.round(statistic(data, axis=0), decimals)], [label])


HALVES = DATA[:5], DATA[5:]


@pytest.mark.parametrize(
    ("body", "lines"),
    [
        (rows() + summary("Total", np.sum) + "Count,10,10\n", [12, 13]),
        (rows() + summary("Mean", np.mean) + summary("SD", np.std, decimals=2), [12, 13]),
        (summary("Total:", np.sum) + rows(), [2]),
        (rows() + "n,10,10\n", [12]),
        (rows() + summary("Min", np.min) + summary("Max", np.max), [12, 13]),
        (rows(HALVES[0]) + summary("Subtotal", np.sum, HALVES[0]) + rows(HALVES[1]), [7]),
        ("".join(rows(half) + summary("Average", np.mean, half, 1) for half in HALVES), [7, 13]),
        ("".join(rows(half) + summary(f"{half[0, 0]} Total", np.sum, half) for half in HALVES), [7, 13]),
        (rows() + summary("", np.sum) + rows(), [12]),
        (summary("all", np.sum) + rows(), [2]),
        (rows() + summary("", np.mean), [12]),
    ],
)
def test_a_summary_is_refused_wherever_it_stands_and_the_advice_works(load_job, body, lines):
    with pytest.raises(JobError) as caught:
        load_job("id,x,y\n" + body)
    assert f"skip_lines = {lines}" in str(caught.value)
    kept = load_job("id,x,y\n" + body, skip_lines=lines).problem
    assert np.array_equal(np.unique(np.hstack([kept.x, kept.y]), axis=0), DATA)


def test_a_label_in_the_last_column_counts_and_where_can_leave_it_out(load_job):
    table = "x,y,id\n1,2,a\n4,6,Total\n3,4,b\n"
    with pytest.raises(JobError, match="line 3: 'Total'"):
        load_job(table)
    assert load_job(table, where="id <> 'Total'").problem.x.tolist() == [[1], [3]]


@pytest.mark.parametrize(
    "body",
    [
        rows(labels=["total"]),
        rows(labels=["good", "average", "poor"]),
        rows(labels=["ND", "SD"]),
        rows(labels=["Total nitrogen", "Nitrate"]),
        rows(labels=["s", "min", "h"]),
        rows([(2.0**power, 3 * 2.0**power) for power in range(30)]),
        rows([(x, 2 * x + 1) for x in (1, 2, 3, 4, 6, 7, 8, 9, 5)]),
        rows([(10, 1), (10, 2), (10, 2), (10, 3), (30, 7), (30, 8), (30, 8), (30, 17), (20, 6)]),
    ],
)
def test_measurements_that_look_like_summaries_are_kept(load_job, body):
    assert len(load_job("id,x,y\n" + body).problem.x) == body.count("\n")


def test_a_design_may_end_with_its_centre_point(load_job):
    design = [*itertools.product((20, 40), (1, 3), (0.5, 1.5)), (30, 2, 1)]
    table = "a,b,c\n" + "".join(f"{a},{b},{c}\n" for a, b, c in design)
    assert len(load_job(table, 'inputs = ["a", "b", "c"]', oracle='gradient = "model.py:f"').problem.x) == 9
