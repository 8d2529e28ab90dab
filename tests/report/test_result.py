import json
import pickle

import numpy as np
import pytest

from lpigd_dist.errors import JobError, WorkerError
from lpigd_dist.files import replacing
from lpigd_dist.report.result import Result

FIELDS = (
    "format status message parameters stderr covariance at_bound stderr_robust unidentified rmse warnings loss "
    "error_estimate rows nodes rounds oracle_calls replayed_calls failed_calls seconds columns fixed failed_rows "
    "intervals log_likelihood log_likelihood_error aic bic per_column per per_stderr spread spread_stderr error_model"
)


def test_the_json_has_the_documented_fields_and_the_result_has_each_of_them(result_of):
    result = result_of()
    stored = json.loads(result.to_json())
    assert " ".join(stored) == FIELDS
    assert all(getattr(result, name) == value for name, value in stored.items())
    assert result.theta.tolist() == [1.23456, 1.23456]
    assert [step.calls for step in result.history] == [20, 40, 60]
    assert pickle.loads(pickle.dumps(result)).to_dict() == stored


def test_a_value_that_does_not_exist_is_null(result_of):
    nan = np.nan
    result = result_of(
        stderr=np.array([nan, 2]), covariance=np.array([[nan, nan], [nan, 4]]), loss=np.inf, rmse={"y": nan}
    )
    stored = json.loads(result.to_json(), parse_constant=pytest.fail)
    assert stored["stderr"] == {"a": None, "b": 2}
    assert stored["covariance"] == [[None, None], [None, 4]]
    assert (stored["loss"], stored["rmse"]) == (None, {"y": None})


def test_an_open_side_and_a_fixed_parameter_have_none_for_their_interval(result_of):
    ends = np.array([[1.2, 1.3], [0, np.inf], [np.nan, np.nan]])
    result = result_of(names=("a", "b", "c"), fixed=("c",), intervals=ends)
    assert result.intervals == json.loads(result.to_json())["intervals"] == {"a": [1.2, 1.3], "b": [0, None], "c": None}
    assert "<td>[1.200, 1.300]</td>" in result._repr_html_()


def test_a_result_loads_from_its_folder_or_its_file(result_of, tmp_path):
    result = result_of(names=("ρ", "b"))
    (tmp_path / "result.json").write_text(result.to_json())
    assert Result.load(tmp_path).to_dict() == Result.load(tmp_path / "result.json").to_dict() == result.to_dict()


@pytest.mark.parametrize(
    ("text", "cause"),
    [(None, "No fit has ended"), ("{", "not written"), ("[]", "not written"), ('{"format": 1}', "not the result"),
     ('{"format": 2}', "later release")],
)  # fmt: skip
def test_what_is_no_result_is_bad_input(tmp_path, text, cause):
    if text:
        (tmp_path / "result.json").write_text(text)
    with pytest.raises(JobError, match=cause):
        Result.load(tmp_path)


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "result.json"
    path.write_text("old")
    with pytest.raises(WorkerError, match="No space"), replacing(path) as file:
        file.write(b"half")
        raise OSError(28, "No space left on device")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_a_notebook_shows_a_table_in_which_names_stay_text(result_of):
    html = result_of(names=("<img src=x>", "b"))._repr_html_()
    assert "<td>1.235</td>" in html
    assert "&lt;img src=x&gt;" in html
    assert "<img" not in html
