"""Whole fits through a compiled Fortran program and ngspice, against SciPy on the same equations."""

import itertools
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import curve_fit

import lpigd_dist as lpigd
from tests.oracles.asking import write

PUMP = r"""
[data]
file = "data.csv"
inputs = ["flow", "speed"]
outputs = ["head"]
[oracle]
command = ["./pump"]
templates = { "PUMP.DAT" = "deck" }
read = { head = { file = "PUMP.OUT", pattern = 'HEAD =\s*(\S+)' } }
[parameters]
shutoff = { start = 30, min = 1, max = 100 }
droop = { start = -1, min = -20, max = 0 }
power = { start = 1.5, min = 1, max = 3 }
"""
PUMP_DECK = "{{flow:10.4f}}{{speed:10.4f}}\n{{shutoff:10.4e}}{{droop:10.4e}}{{power:10.4e}}\n"

CELL = """
[data]
file = "data.csv"
inputs = []
along = "time"
signals = ["current"]
outputs = ["voltage"]
[oracle]
command = ["ngspice", "-b", "cell.cir"]
templates = { "cell.cir" = "netlist" }
read = { voltage = { file = "out.txt", column = 2, along = 1 } }
[parameters]
series = { start = 0.1, min = 0.001, max = 1, log = true }
parallel = { start = 0.05, min = 0.001, max = 1, log = true }
capacitance = { start = 300, min = 10, max = 10000, log = true }
"""
NETLIST = """cell
V1 a 0 3.7
R0 a b {{series}}
R1 b c {{parallel}}
C1 b c {{capacitance}}
I1 c 0 PWL(
+ {{time}} {{current}}
+ )
.control
tran 0.05 {{time.last}}
wrdata out.txt v(c)
quit
.endc
.end
"""


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


def save(folder, **columns):
    table = np.column_stack(list(columns.values()))
    np.savetxt(folder / "data.csv", table, delimiter=",", header=",".join(columns), comments="")


def assert_matches_scipy(result, model, x, y, truth):
    best, covariance = curve_fit(model, x, y, truth)
    miss = result.theta - best
    assert result.status == "converged", result.message
    assert np.sqrt(miss @ np.linalg.solve(covariance, miss)) < 0.25
    np.testing.assert_allclose(list(result.stderr.values()), np.sqrt(np.diag(covariance)), rtol=0.1)


@needs("gfortran")
def test_a_fit_through_a_fixed_width_deck_and_a_six_digit_printout(tmp_path):
    def head(x, shutoff, droop, power):
        return x[1] ** 2 * (shutoff + droop * (x[0] / x[1]) ** power)

    subprocess.run(["gfortran", Path(__file__).with_name("pump.f90"), "-o", tmp_path / "pump"], check=True)
    random, truth = np.random.default_rng(0), [42.0, -3.5, 1.9]
    x = np.array([random.uniform(0.2, 2, 2000), random.uniform(0.7, 1.2, 2000)]).round(4)
    y = head(x, *truth) + random.normal(0, 0.5, 2000)
    save(write(tmp_path, {"job.toml": PUMP, "deck": PUMP_DECK}), flow=x[0], speed=x[1], head=y)
    result = lpigd.run(tmp_path / "job.toml", workers=2)
    assert_matches_scipy(result, head, x, y, truth)
    assert result.oracle_calls < len(y)


@needs("ngspice")
def test_a_battery_in_ngspice_driven_by_a_measured_current(tmp_path):
    random, truth = np.random.default_rng(0), [0.05, 0.02, 500.0]
    time, current = np.arange(121.0), np.r_[0, random.uniform(0, 4, 6).repeat(20)]

    def voltage(time, series, parallel, capacitance):
        tau, lag = parallel * capacitance, [0.0]
        for before, after in itertools.pairwise(current):  # exact for a ramp of one second
            trail = parallel * tau * (after - before)
            lag.append(parallel * after - trail + (lag[-1] - parallel * before + trail) * np.exp(-1 / tau))
        return 3.7 - series * current - np.array(lag)

    y = voltage(time, *truth) + random.normal(0, 0.002, len(time))
    save(write(tmp_path, {"job.toml": CELL, "netlist": NETLIST}), time=time, current=current, voltage=y)
    assert_matches_scipy(lpigd.run(tmp_path / "job.toml", workers=2), voltage, time, y, truth)
