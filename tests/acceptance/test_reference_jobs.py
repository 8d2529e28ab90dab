import functools
import importlib.util
import json
import runpy

import numpy as np
import pytest

import lpigd_dist as lpigd

# Each job's first limit on calls, and its goal with two workers.
CALLS = {
    "supernova": (300, 98),
    "pv_module": (3000, 800),
    "power_plant": (3000, 1000),
    "wind_turbine": (15_000, 4000),
    "quake_times": (15_000, 8000),
    "skin_logistic": (20_000, 4000),
}
SLOW = {"power_plant", "quake_times"}


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in CALLS])
def job(request, shared_jobs):
    folder = shared_jobs / request.param
    for package in ["pandas", *(folder / "requirements.txt").read_text().split()]:
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"{request.param} needs {package}")
    return folder


@functools.cache
def fitted(job, on, **options):
    return lpigd.run(job / "job.toml", on=on, **options)


def assert_meets_the_reference(result, job):
    judge = runpy.run_path(str(job.parent / "judge.py"))["Job"](job)
    assert result.status == "converged", result.message
    assert judge.error(result.theta) <= (0.5 if job.name == "quake_times" else 0.25)
    assert result.stderr == pytest.approx(judge.reference["stderr"], rel=0.1)
    assert result.oracle_calls <= CALLS[job.name][0]


def test_a_job_converges_to_its_reference_in_few_calls(job):
    assert_meets_the_reference(fitted(job, "inline"), job)


@pytest.mark.parametrize("job", ["wind_turbine"], indirect=True)
def test_the_wind_turbines_plain_errors_are_shown_to_be_too_small(job):
    result, plain = fitted(job, "inline"), json.loads((job / "reference.json").read_text())["stderr"]
    assert all(1.8 < result.stderr_robust[name] / plain[name] < 6 for name in plain)
    assert result.warnings


@pytest.mark.slow
def test_a_job_has_the_same_answer_on_local_and_ray(job):
    local, ray = (fitted(job, on, workers=2) for on in ("local", "ray"))
    assert_meets_the_reference(local, job)
    assert_meets_the_reference(ray, job)
    np.testing.assert_array_equal(ray.theta, local.theta)
    assert (ray.stderr, ray.rounds) == (local.stderr, local.rounds)


@pytest.mark.slow
def test_a_job_meets_its_goal_of_calls_on_two_workers(job):
    assert fitted(job, "local", workers=2).oracle_calls <= CALLS[job.name][1]
