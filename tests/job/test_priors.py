import numpy as np
import polars as pl
import pytest

import lpigd_dist as lpigd
from lpigd_dist.api import make_job
from lpigd_dist.errors import JobError
from lpigd_dist.solver.problem import Prior

PARAMETERS = "a = { start = 2, log = true }\nfree = 1\nb = { start = 1, prior = { mean = 3 } }"
EXPECTED = [[4, 0, 0.5], [0, 0, 0], [0.5, 0, 0.25]]


@pytest.fixture
def load_prior(load_job, tmp_path):
    def load_prior(text, parameters=PARAMETERS):
        (tmp_path / "prior.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        return load_job(parameters=parameters, rest='[method]\nprior_covariance = "prior.csv"')

    return load_prior


@pytest.mark.parametrize(
    "text",
    [
        "a,b\n4,0.5\n0.5,0.25\n",
        "b, a\n0.25, 0.5\n0.5, 4\n\n",
        ",a,b\na,4,0.5\nb,0.5,0.25\n",
        "name,a,b\nb,0.5,0.25\na,4,0.5\n",
        '"a" "b"\n"a" 4 0.5\n"b" 0.5 0.25\n',
        "# a b\n4.0e+00 5.0e-01\n5.0e-01 2.5e-01\n",
        "\ufeff;a;b\r\na;4;0,5\r\nb;0,5;0,25\r\n",
        "\ta\tb\r\na\t4\t0.5\r\nb\t0.5\t0.25\r\n".encode("utf-16"),
    ],
)
def test_a_file_is_read_by_its_names_however_it_was_saved(load_prior, text):
    problem = load_prior(text).problem
    assert problem.prior_covariance.tolist() == EXPECTED
    assert [each.prior for each in problem.parameters] == [Prior(2, 2), None, Prior(3, 0.5)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,bb\n4,0.5\n0.5,1\n", "'bb', which is no parameter. Did you mean 'b'"),
        ("4,0.5\n0.5,1\n", "no parameter"),
        ("b,b\n4,0.5\n0.5,1\n", "2 columns called 'b'"),
        ("a,b\n4,0.5\n", "1 rows and 2 columns"),
        ("", "0 rows and 0 columns"),
        ("a,b\n4\n0.5,1\n", "row 1 has 1 cells"),
        ("a,b\n4,x\n0.5,1\n", "row 1 of 'b': 'x' is not a finite number"),
        ("a,b\n4,0\n0.5,1\n", "not symmetric"),
        ("a,b\n4,0\n0,0\n", "'b' the variance 0"),
        ("a,b\n4,2\n2,1\n", "not positive definite"),
        (",a,b\na,4,0\nfree,0,1\n", "calls its rows 'a', 'free'"),
        ("a\n4\n", r"parameters.b\] prior.sd is missing"),
    ],
)
def test_a_table_that_is_no_covariance_is_refused_with_the_cause(load_prior, text, cause):
    with pytest.raises(JobError, match=cause):
        load_prior(text)


def test_it_says_when_it_overrules_an_sd(load_prior):
    job = load_prior("a\n4\n", "a = { start = 2, prior = { mean = 1, sd = 3 } }")
    assert job.problem.parameters[0].prior == Prior(1, 2)
    assert "sd of 'a'" in job.warnings[0]


def test_arrays_and_frames_give_the_same_matrix():
    import pandas as pd

    def covariance(given):
        parameters = {"a": 1, "held": {"start": 1, "fixed": True}, "b": 1}
        job = make_job("simulate", np.dot, [1, 2], [1, 2], parameters, {"prior_covariance": given})
        return job.problem.prior_covariance.tolist()

    matrix = [[4.0, 0.5], [0.5, 0.25]]
    named = pd.DataFrame(matrix, index=["a", "b"], columns=["a", "b"])
    for given in matrix, np.array(matrix), pd.DataFrame(matrix), named[::-1], pl.DataFrame(matrix, schema=["a", "b"]):
        assert covariance(given) == EXPECTED
    with pytest.raises(JobError, match=r"shape \(2,\), but the job has 3 parameters"):
        covariance([1, 2])


def test_a_linear_fit_gives_the_posterior_of_the_textbook():
    random = np.random.default_rng(0)
    x, means = random.normal(size=(6, 4)), np.array([1.0, 2, 3, 4])
    y, prior = x @ means + random.normal(size=6), 0.3 * 0.9 ** np.abs(np.subtract.outer(range(4), range(4)))
    options = {"sigma": 0.5, "absolute_sigma": True, "prior_covariance": prior, "on": "inline", "tolerance": 0.001}
    result = lpigd.fit(lambda x, theta: x @ theta, x, y, means, **options)
    posterior = np.linalg.inv(x.T @ x / 0.25 + np.linalg.inv(prior))
    assert result.theta == pytest.approx(means + posterior @ x.T @ (y - x @ means) / 0.25, abs=1e-3)
    assert np.array(result.covariance) == pytest.approx(posterior, abs=1e-4)
