from dataclasses import fields

import numpy as np
import pytest

from lpigd_dist import JobError
from lpigd_dist.api import load
from lpigd_dist.job.load import load_hosted
from lpigd_dist.job.schema import MethodTable, RunTable
from lpigd_dist.solver.problem import Method, Parameter, Prior
from lpigd_dist.workers.protocol import RunSettings

GRADIENT = {"oracle": 'gradient = "model.py:f"', "data": 'inputs = ["x", "y"]'}


def test_every_key_reaches_the_job(load_job, tmp_path):
    job = load_job(
        table="t,i,maker,x,test,a,b,error\n0,5,zenith,1,B,2,3,0.5\n1,6,acme,2,A,4,5,0.25\n",
        data='inputs = ["x", "maker"]\noutputs = ["b", "a"]\nsigma = [0.02, "error"]\nabsolute_sigma = true\n'
        'transform = ["none", "log"]\ncategories = { maker = ["acme", "zenith"] }\ngroup = "test"\n'
        'along = "t"\nsignals = ["i"]',
        oracle='simulate = "model.py:f"\ntimeout = 60',
        parameters="r = { start = 0.5, min = 0, max = 5 }\nl = { start = 1e-9, log = true }\n"
        "c = { start = 36, fixed = true }\narea = { start = 1.6, prior = { mean = 1.5, sd = 0.1 } }\ngain = 1",
        rest='[method]\nnodes = "grid"\npoints = 8\nseed = 3\n[run]\non = "inline"\nworkers = 3\nca = "ca.pem"',
    )
    problem = job.problem
    assert problem.x.tolist() == [[1, 1], [2, 0]]
    assert problem.y.tolist() == [[3, 2], [5, 4]]
    assert problem.sigma.tolist() == [[0.02, 0.5], [0.02, 0.25]]
    assert problem.along.tolist() == [[0, 5], [1, 6]]
    assert problem.group.tolist() == [1, 0]
    assert (problem.categorical, problem.transform, problem.absolute_sigma) == ((1,), ("none", "log"), True)
    assert problem.parameters == (
        Parameter("r", 0.5, 0, 5),
        Parameter("l", 1e-9, log=True),
        Parameter("c", 36, fixed=True),
        Parameter("area", 1.6, prior=Prior(1.5, 0.1)),
        Parameter("gain", 1),
    )
    assert job.method == Method(nodes="grid", points=8, seed=3)
    assert job.run == RunSettings(on=("inline",), workers=3, ca=tmp_path / "ca.pem")
    assert (job.name, job.timeout, job.oracle.signature.along) == (tmp_path.name, 60, ("t", "i"))


@pytest.mark.parametrize(("table", "settings"), [(MethodTable, Method), (RunTable, RunSettings)])
def test_every_setting_has_a_key(table, settings):
    assert set(table.model_fields) - {"prior_covariance"} == {field.name for field in fields(settings)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"keys": "sigam = 1"}, r"job.toml: \[data\] has no key 'sigam'. Did you mean 'sigma'"),
        ({"keys": "tolerance = 1"}, r"Move it to \[method\]"),
        ({"rest": "[methods]"}, "Did you mean 'method'"),
        ({"rest": "[[method]]"}, "method must be a table"),
        ({"rest": "[method]\ntolerence = 1"}, "Did you mean 'tolerance'"),
        ({"oracle": 'simulator = "model.py:f"'}, "Did you mean 'simulate'"),
        ({"oracle": 'command = ["true"]\nread = { y = { patern = "a" } }'}, "read.y.patern.*Did you mean 'pattern'"),
        ({"oracle": ""}, r"\[oracle\] is missing"),
        ({"parameters": ""}, r"\[parameters\] is missing"),
        ({"parameters": "a = 1\na = 2"}, "not valid TOML.*line 13"),
        ({"parameters": "a = { strat = 1 }"}, r"\[parameters.a\].*Did you mean 'start'"),
        ({"parameters": "a = { min = 1 }"}, r"\[parameters.a\] start is missing"),
        ({"parameters": "a = [1, 0, 2]"}, "is a list"),
        ({"parameters": "a = true"}, "give a number, not true"),
        ({"parameters": "a = nan"}, "finite"),
        ({"parameters": "a = { start = 3, max = 2 }"}, "start 3.0 is outside"),
        ({"parameters": "a = { start = 1, min = 2, max = 0 }"}, "Swap"),
        ({"parameters": "a = { start = 1, min = 1, max = 1 }"}, "fixed = true"),
        ({"parameters": "a = { start = 0, log = true }"}, "positive start"),
        ({"parameters": "a = { start = 1, min = -1, log = true }"}, "positive start, min"),
        ({"parameters": "a = { start = 1, prior = { mean = 1, sd = 0 } }"}, "prior.sd is 0.*greater than 0"),
        ({"parameters": "a = { start = 1, prior = { mean = 1, std = 1 } }"}, "Did you mean 'sd'"),
        ({"keys": "sigma = 0"}, "cannot be a sigma"),
        ({"keys": "sigma = [1, 2]"}, "2 entries for 1 outputs"),
        ({"keys": 'transform = "exp"'}, "'log' or 'sqrt'"),
        ({"transform": "log", "loss": "poisson"}, 'transform does not go with loss = "poisson"'),
        ({"transform": "sqrt", "loss": "bernoulli"}, 'transform does not go with loss = "bernoulli"'),
        ({"keys": 'dates = { z = "days" }'}, "dates names 'z'"),
        ({"keys": 'dates = { x = "months" }'}, "'months' is no unit of time"),
        ({"keys": 'dates = { x = { unit = "days", sinse = 1 } }'}, "Did you mean 'since'"),
        ({"keys": "missing_values = [true]"}, "cannot be a code"),
        ({"keys": 'where = "x >"'}, "where: .*Give a SQL condition"),
        ({"keys": "sigma = " + "[" * 5000 + "]" * 5000}, "over 100 deep"),
        ({"keys": "sigma" + ".a" * 50_000 + " = 1"}, "over 100 deep"),
        ({"keys": "sigma = " + ("{ a" + ".a" * 50 + " = ") * 50 + "1" + "}" * 50}, "over 100 deep"),
        ({"parameters": "a = " + "9" * 5000}, "not valid TOML"),
        ({"keys": 'signals = ["z"]'}, "Set along"),
        ({"keys": 'categories = { y = ["a"] }'}, "not an input"),
        ({"keys": 'encoding = "klingon"'}, "no encoding"),
        ({"keys": 'sheet = "one"'}, "only to a workbook"),
        ({"data": 'inputs = ["x"]\noutputs = ["x"]'}, "'x' is named twice"),
        ({"data": 'inputs = []\noutputs = ["y"]'}, "inputs is empty"),
        ({"data": 'inputs = ["x"]'}, "outputs is missing"),
        ({"file": "other.csv", "table": None}, "no data file .*other.csv"),
        ({"rest": "[method]\ntolerance = -1"}, "tolerance is -1, but it should be greater than 0"),
        ({"rest": "[method]\npoints = 8"}, 'Set nodes = "grid"'),
        ({"rest": "[method]\nstep = 0.1"}, "step applies only to optimizer = .*.gd."),
        ({"rest": "[method]\ntolerance = 1\nepsilon = 1"}, "only one"),
        ({"rest": '[run]\non = "dask"'}, "cannot run on 'dask'"),
        ({"rest": '[run]\non = ["local", "ray"]'}, "only gRPC servers"),
        ({"rest": '[run]\ncert = "a.pem"'}, "both cert and key"),
        ({"workers": 0}, "workers is 0"),
        ({"worker": 2}, "Did you mean 'workers'"),
        (GRADIENT | {"keys": "sigma = 1"}, "sigma applies only to a simulator"),
        (GRADIENT | {"loss": "huber"}, "loss applies only to a simulator"),
    ],
)
def test_a_mistake_is_named(load_job, change, message):
    with pytest.raises(JobError, match=message):
        load_job(**change)


def test_options_displace_the_keys_that_they_leave_without_meaning(load_job):
    written = '[method]\nnodes = "grid"\npoints = 8\noptimizer = "gd"\nstep = 1\nepsilon = 1e-3\nseed = 4'
    job = load_job(rest=written, nodes="all", optimizer="lbfgs", tolerance=0.5, seed=None)
    assert job.method == Method(nodes="all", optimizer="lbfgs", tolerance=0.5, seed=4)


def test_a_job_is_named_after_its_file_or_else_its_folder(load_job, tmp_path, monkeypatch):
    load_job()
    monkeypatch.chdir(tmp_path)
    assert load("job.toml").name == load(".").name == tmp_path.name
    assert load((tmp_path / "job.toml").rename("cell.toml")).name == "cell"


def test_the_file_is_no_source_once_options_change_the_oracle(load_job):
    assert load_job(workers=2).source is not None
    assert load_job(simulate=lambda x, theta: 0.0).source is None


def test_a_hosted_job_needs_no_data_file(load_job, tmp_path):
    load_job(rest="[serve]\nlimits = { x = [0, inf] }")
    (tmp_path / "data.csv").unlink()
    hosted = load_hosted(tmp_path / "job.toml", workers=3)
    assert (hosted.limits, hosted.run.workers, hosted.oracle.signature.outputs) == ({"x": (0, np.inf)}, 3, ("y",))


def test_limits_name_inputs(load_job, tmp_path):
    load_job(rest="[serve]\nlimits = { y = [0, 1] }")
    with pytest.raises(JobError, match="no numeric input"):
        load_hosted(tmp_path / "job.toml")


def test_a_key_added_below_the_parameters_is_not_fitted(load_job):
    with pytest.raises(JobError, match=r"max_calls stands under \[parameters\]. Move it to \[method\]"):
        load_job(rest="max_calls = 100")
    assert load_job(rest="tolerance = { start = 2 }").problem.parameters[1].start == 2


def test_a_bad_option_is_not_blamed_on_the_file_alone(load_job):
    with pytest.raises(JobError, match="with 'workers' given"):
        load_job(workers=0)
