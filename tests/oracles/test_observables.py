import sys

import numpy as np
import polars as pl
import pytest

import lpigd_dist as lpigd
from lpigd_dist.errors import JobError, OracleError

DISTANCES = {"near": 1.0, "total": 2.0, "W.3": 3.0}
EXACT = {"on": "inline", "sigma": 0.01, "absolute_sigma": True, "tolerance": 0.01}


def head(theta, distance, time, rate=1.0):
    return theta[0] * rate * np.exp(-theta[1] * distance / time)


def simulate(x, theta, along):
    return {well: head(theta, distance, along[:, 0], *x) for well, distance in DISTANCES.items()}


def table(rates=(1.0,)):
    """Each well has its own times, and the rows are in no order."""
    random = np.random.default_rng(0)
    rows = [
        (well, float(time), rate, head([2, 0.5], distance, time, rate))
        for rate in rates
        for well, distance in DISTANCES.items()
        for time in random.choice(np.arange(1, 7), 3)
    ]
    return pl.DataFrame(rows, ["well", "time", "rate", "head"], orient="row").sample(fraction=1, shuffle=True, seed=0)


def fit(function, rows=None, inputs=(), **options):
    rows, keys = table() if rows is None else rows, {"observable": "well", "along": "time"} | EXACT | options
    return lpigd.fit(function, rows, "head", [1, 1], inputs=list(inputs), **keys)


@pytest.mark.parametrize("group", [None, "well"])
def test_one_call_serves_every_row_at_the_union_of_their_times(group, tmp_path):
    seen = []

    def recording(x, theta, along):
        seen.append((theta.tobytes(), along.tolist()))
        return simulate(x, theta, along)

    result = fit(recording, group=group, out=tmp_path)
    assert result.theta == pytest.approx([2, 0.5], abs=1e-3)
    assert len({theta for theta, _ in seen}) == result.oracle_calls
    assert all(along == [[time] for time in sorted(set(table()["time"]))] for _, along in seen)
    written = pl.read_csv(tmp_path / "fitted.csv")
    assert written["well"].to_list() == table()["well"].to_list()
    assert written["head_fitted"].to_numpy() == pytest.approx(table()["head"].to_numpy(), abs=1e-3)


def test_runs_with_their_own_wells_and_times_are_interpolated_across_the_inputs():
    result = fit(simulate, table(np.linspace(1, 2, 300)), ["rate"])
    assert result.theta == pytest.approx([2, 0.5], abs=1e-3)
    assert result.nodes < 50


def test_it_needs_neither_inputs_nor_times_and_takes_numbers_as_labels():
    def line(x, theta):
        return {place: theta[0] + theta[1] * place for place in range(9)}

    result = lpigd.fit(line, None, [3, 7, 5, 3], [0, 0], observable=[1.0, 3.0, 2.0, 1.0], **EXACT)
    assert result.theta == pytest.approx([1, 2], abs=1e-3)
    later = lpigd.predict(result, {"observable": [8, 0]}, simulate=line, on="inline")
    assert later.values[:, 0] == pytest.approx([17, 1], abs=1e-2)
    assert later.oracle_calls == 1


def test_a_jacobian_by_label_saves_the_differences():
    def with_jacobian(x, theta, along):
        values = simulate(x, theta, along)
        rates = {well: -DISTANCES[well] / along[:, 0] for well in values}
        return values, {well: np.column_stack([each / theta[0], each * rates[well]]) for well, each in values.items()}

    result, plain = fit(with_jacobian), fit(simulate)
    assert result.oracle_calls < plain.oracle_calls
    assert result.stderr == pytest.approx(plain.stderr, rel=0.05)


@pytest.mark.parametrize(
    ("returned", "cause"),
    [
        (lambda k: {"near": np.ones(k)}, "values for 'near', but nothing for well = .*'total'"),
        (np.ones, "a ndarray, but nothing for well"),
        (lambda k: dict.fromkeys(DISTANCES, np.ones(k + 1)), r"For well = '.*': .* shape \(\d,\)"),
        (lambda k: dict.fromkeys(DISTANCES, np.ones(k)) | {"near": np.full(k, np.nan)}, "'near': .* not finite"),
    ],
)
def test_a_wrong_answer_is_named_by_its_label(returned, cause):
    with pytest.raises(OracleError, match=cause):
        fit(lambda x, theta, along: returned(len(along)))


SCRIPT = """
import math, sys
size, spread = map(float, sys.argv[1:])
wells, times = {"near": 1, "Wx3": 9, "total": 2, "W.3": 3}, range(1, 7)
heads = {well: [size * math.exp(-spread * far / time) for time in times] for well, far in wells.items()}
for well, column in heads.items():
    open(well + ".txt", "w").writelines(f"{time} {value}\\n" for time, value in zip(times, column))
lines = [["t", *heads], *zip(times, *heads.values())]
open("all.csv", "w").writelines(",".join(map(str, line)) + "\\n" for line in lines)
print(*(f"{well} ends at {heads[well][-1]}" for well in reversed(heads)), sep="\\n")
"""


def command_job(folder, read, rows, keys='along = "time"'):
    rows.write_csv(folder / "data.csv")
    (folder / "model.py").write_text(SCRIPT)
    (folder / "job.toml").write_text(
        f'[data]\nfile = "data.csv"\ninputs = []\noutputs = ["head"]\nobservable = "well"\n{keys}\n'
        f'[oracle]\ncommand = ["{sys.executable}", "-S", "model.py", "{{{{size}}}}", "{{{{spread}}}}"]\n'
        f"read = {{ head = {{ {read} }} }}\n[parameters]\nsize = 1.8\nspread = 0.6\n"
    )
    return folder / "job.toml"


@pytest.mark.parametrize(
    "read", ['file = "all.csv", column = "{{well}}", along = "t"', 'file = "{{well}}.txt", column = 2, along = 1']
)
def test_a_command_is_read_by_label_and_predicts_a_label_that_the_fit_never_had(tmp_path, read):
    result = lpigd.run(command_job(tmp_path, read, table()), out=tmp_path / "out", **EXACT)
    assert result.theta == pytest.approx([2, 0.5], abs=1e-3)
    later = lpigd.predict(tmp_path / "out", {"well": ["Wx3"], "time": [5]}, on="inline")
    assert later.values[0, 0] == pytest.approx(head([2, 0.5], 9, 5), abs=1e-3)


def test_a_label_in_a_pattern_is_plain_text(tmp_path):
    rows = pl.DataFrame({"well": list(DISTANCES), "head": [head([2, 0.5], far, 6) for far in DISTANCES.values()]})
    job = command_job(tmp_path, "pattern = '{{well}} ends at (.*)'", rows, keys="")
    assert lpigd.run(job, **EXACT).theta == pytest.approx([2, 0.5], abs=1e-2)


def test_a_read_that_ignores_the_label_or_leaves_the_folder_is_refused(tmp_path):
    with pytest.raises(JobError, match="the same for every label of 'well'"):
        lpigd.run(command_job(tmp_path, "column = 2", table()))
    with pytest.raises(JobError, match="no file in the call's folder"):
        lpigd.run(command_job(tmp_path, 'file = "{{well}}.txt"', table().with_columns(well=pl.lit("../up"))))
