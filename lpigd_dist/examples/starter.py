"""Writes the small jobs of `lpigd init`: the files under starters/, and generated measurements for each."""

import importlib.util
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

from lpigd_dist import system
from lpigd_dist.calls import Array
from lpigd_dist.errors import JobError
from lpigd_dist.examples.starters.groups import model as tablet
from lpigd_dist.examples.starters.simulate import model as enzyme
from lpigd_dist.examples.starters.trajectory import model as battery

Columns = dict[str, Array]

# The parameters behind the generated measurements.
ENZYME = np.array([12.0, 2.5, 48.0])
BATTERY = np.array([2.4, 0.045, 0.02, 60.0])
TABLET = np.array([1.4, 32.0, 2.8])
FAILURES = np.array([-3.0, 2.0, 0.2])


def _assays(random: np.random.Generator, n: int = 2000) -> Columns:
    x = np.column_stack([random.uniform(0.5, 20, n), random.uniform(15, 40, n)]).round(2)
    rate = enzyme.simulate(x.T, ENZYME) + random.normal(0, 0.5, n)
    return {"substrate": x[:, 0], "temperature": x[:, 1], "rate": rate}


def _inspections(random: np.random.Generator, n: int = 5000) -> Columns:
    load, age = random.uniform(0, 2, n).round(3), random.uniform(0, 10, n).round(2)
    log_odds = np.column_stack([np.ones(n), load, age]) @ FAILURES
    return {"load": load, "age": age, "failed": 1.0 * (random.logistic(size=n) < log_odds)}


def _pulse_tests(random: np.random.Generator, steps: int = 180) -> Columns:
    tests = []
    for test, temperature in enumerate([10.0, 25.0, 40.0], start=1):
        along = np.column_stack([10.0 * np.arange(steps), random.uniform(-1, 5, steps // 12).round(2).repeat(12)])
        voltage = battery.simulate(np.array([temperature]), BATTERY, along) + random.normal(0, 0.003, steps)
        tests.append(np.column_stack([np.tile([test, temperature], (steps, 1)), along, voltage]))
    return dict(zip(["test", "temperature", "time", "current", "voltage"], np.vstack(tests).T, strict=True))


def _blood_samples(random: np.random.Generator, subjects: int = 200) -> Columns:
    planned = np.array([0.25, 0.5, 1, 2, 4, 8, 12, 24])
    subject = np.repeat(np.arange(subjects), len(planned))
    time = (np.tile(planned, subjects) * random.uniform(0.9, 1.1, len(subject))).round(2)
    own = TABLET * np.exp(random.normal(0, [0, 0.2, 0.3], (subjects, 3)))
    concentration = tablet.simulate(time[None], own[subject].T) + random.normal(0, 0.3, len(time))
    return {"subject": subject + 1.0, "time": time, "concentration": concentration}


MEASUREMENTS: dict[str, Callable[[np.random.Generator], Columns]] = {
    "simulate": _assays,
    "gradient": _inspections,
    "trajectory": _pulse_tests,
    "groups": _blood_samples,
    "command": _assays,
    "umbridge": _assays,
    "fmu": _pulse_tests,
}
NEEDS = {"umbridge": ["umbridge"], "fmu": ["fmpy", "pythonfmu"]}
_BUILT = {"fmu": ["Battery.fmu"]}


def write_starter(folder: Path, kind: str) -> list[str]:
    """Write a job, and return its files' names. It never replaces a file."""
    if kind not in MEASUREMENTS:
        raise JobError(f"--oracle {kind} is no kind of oracle. Choose from {', '.join(MEASUREMENTS)}.")
    if not all(map(importlib.util.find_spec, NEEDS.get(kind, ()))):
        raise JobError(f"--oracle {kind} needs {' and '.join(NEEDS[kind])}: pip install 'lpigd-dist[{kind}]'.")
    sources = sorted(path for path in (Path(__file__).parent / "starters" / kind).iterdir() if path.is_file())
    names = [*(source.name for source in sources), "data.csv", *_BUILT.get(kind, ())]
    if there := [name for name in names if (folder / name).exists()]:
        raise JobError(f"{folder} already has {', '.join(there)}. Name a new folder; nothing was written.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for source in sources:
            (folder / source.name).write_bytes(source.read_bytes().replace(b'"python3"', f'"{system.PYTHON}"'.encode()))
        columns = MEASUREMENTS[kind](np.random.default_rng(0))
        table = np.column_stack(list(columns.values()))
        np.savetxt(folder / "data.csv", table, fmt="%.6g", delimiter=",", header=",".join(columns), comments="")
    except OSError as error:
        raise JobError(f"Cannot write to {folder}: {error.strerror}.") from None
    if kind == "fmu":
        subprocess.run([sys.executable, "-B", "-m", "pythonfmu", "build", "-f", "battery.py"], cwd=folder, check=True)
    return names
