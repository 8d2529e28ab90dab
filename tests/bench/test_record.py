import json
import subprocess
import sys
from dataclasses import replace
from statistics import geometric_mean

import pytest

from lpigd_dist.bench.calls.case import Counter, solve
from lpigd_dist.bench.calls.generated import GENERATED, generate
from lpigd_dist.bench.record import SEEDS, WIDTH, Cost, mean_ratios, read_record, write_record

# Quick problems of both sets, with a bound, a wrong model and a gradient oracle.
HELD = "at_bound", "wrong_model", "logistic_gradient", "gent_rubber", "kepler_velocity"
COST = Cost("a", [100, 900, 200], [10, 20, 30], [0.01, 0.02, 0.03], [1.0, 1.0, 1.0], 1000, 5, [])


def test_calls_have_not_risen_by_a_quarter_over_the_record():
    record, ratios = read_record(), {}
    for name in HELD:
        for seed in range(SEEDS):
            case, recorded = generate(name, seed), record[name].calls[seed]
            counter = Counter(case)
            assert solve(counter, replace(case.method, max_calls=20 * recorded), WIDTH).status == "converged", name
            ratios[name, seed] = counter.calls / recorded
    assert geometric_mean(ratios.values()) <= 1.25, ratios


def test_the_record_has_every_generated_problem():
    assert set(GENERATED) <= set(read_record())


def test_ratios_compare_medians_over_the_same_seeds_and_skip_what_was_not_measured():
    record = {"a": COST, "b": replace(COST, problem="b")}
    one_seed = Cost("a", [400], [10], [0.01], [2.0], None, None, [])
    costs = [one_seed, replace(COST, problem="b", wide_rounds=15), replace(COST, problem="new")]
    expected = {"calls": 2, "rounds": 1, "seconds": 2**0.5, "wide_calls": 1, "wide_rounds": 3}
    assert mean_ratios(costs, record) == pytest.approx(expected)


def test_writing_some_problems_keeps_the_others(tmp_path):
    file, other, newer = tmp_path / "record.json", replace(COST, problem="b"), replace(COST, calls=[1, 2, 3])
    write_record([COST, other], file)
    write_record([newer], file)
    assert read_record(file) == {"a": newer, "b": other}


@pytest.mark.slow
def test_the_command_prints_a_reruns_ratio_to_the_record(tmp_path):
    options = ["--problem", "at_bound", "--seeds", "1", "--no-wide", "--out", tmp_path, "--cache", tmp_path / "optima"]
    done = subprocess.run(
        [sys.executable, "-m", "lpigd_dist", "bench", "record", *options], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    (cost,) = json.loads((tmp_path / "record.json").read_text())["results"]
    ratio = cost["calls"][0] / read_record()["at_bound"].calls[0]
    assert done.stdout.splitlines()[-1].split()[:6] == ["geometric", "mean,", "all", "but", "one_run", f"{ratio:.3g}"]
    assert cost["errors"][0] < 0.25
