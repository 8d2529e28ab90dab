from collections import namedtuple

import numpy as np
import pandas as pd
import polars as pl
import pytest

from lpigd_dist.calls import Calls
from lpigd_dist.oracles import answers
from tests.oracles.asking import ask, build, calls, failure, signature, values

TWO = signature(outputs="u v")


def returning(result, names=None, **table):
    return build(names=names, simulate=lambda *_: result, **table)


@pytest.mark.parametrize("result", [4, 4.0, np.float32(4), [4], (4,), np.array(4.0), np.array([[4.0]])])
def test_one_output_may_come_in_any_wrapping(result):
    assert values(returning(result)) == [[4.0]]


@pytest.mark.parametrize(
    ("result", "words"),
    [
        (None, "returned None"),
        (float("nan"), "NaN for 'y'"),
        (-np.inf, "-inf for 'y'"),
        (1 + 0j, "complex"),
        ("1.0", "not numbers"),
        ({"z": 1.0}, "labelled 'z'"),
        ([1.0, [2.0]], "not numbers"),
        ([1.0, 2.0], "shape (2,)"),
        ((1.0, 2.0), "shape (2,)"),
        ([], "shape (0,)"),
        (np.ma.masked_array([1.0], mask=True), "NaN"),
        ((1.0, [1.0, 2.0, 3.0]), "Jacobian of shape (3,)"),
        ((1.0, [1.0, np.nan]), "Jacobian is not finite"),
    ],
)
def test_a_bad_result_is_a_failure_that_says_why(result, words):
    failed = failure(returning(result))
    assert failed.kind == "invalid"
    assert words in failed.message


def test_a_single_number_is_not_spread_over_two_outputs():
    assert "'u', 'v'" in failure(returning(1.0, TWO)).message


def test_two_outputs_are_told_from_a_jacobian_by_shape():
    plain = ask(returning((1.0, 2.0), TWO))
    assert (plain.values.tolist(), plain.jacobians) == ([[1, 2]], None)
    paired = ask(returning(([1.0, 2.0], [[3, 4], [5, 6]]), TWO))
    assert (paired.values.tolist(), paired.jacobians.tolist()) == ([[1, 2]], [[[3, 4], [5, 6]]])
    assert ask(returning((1.0, [3, 4]))).jacobians.tolist() == [[[3, 4]]]
    assert ask(returning((np.ones(1), np.array([3, 4])))).jacobians.tolist() == [[[3, 4]]]
    assert ask(returning((1.0, 3.0), signature(parameters="a")), theta=[1]).jacobians.tolist() == [[[3]]]


def test_a_gradient_of_two_numbers_is_no_pair():
    names = signature(outputs="", kind="gradient")
    assert values(build(names=names, gradient=lambda x, theta: (x[0], theta[1]))) == [[2, 5]]


def test_arrays_are_fresh_and_results_are_copied():
    buffer = np.zeros(1)

    def careless(x, theta):
        x += 1
        theta *= 2
        buffer[0] = x[0] + theta[0]
        return buffer

    batch = calls(x=[[0], [10]])
    batch.x.flags.writeable = batch.thetas.flags.writeable = False
    with build(simulate=careless).open() as evaluate:
        assert evaluate(batch).values.tolist() == [[7], [17]]


def test_one_failure_leaves_the_other_calls_alone():
    replies = ask(build(simulate=lambda x, theta: 1 / int(x[0])), x=[[1], [0], [4]])
    assert list(replies.failures) == [1]
    np.testing.assert_array_equal(replies.values, [[1], [np.nan], [0.25]])


def test_a_batch_that_turns_slow_hands_back_the_rest(monkeypatch):
    monkeypatch.setattr(answers, "BATCH_SECONDS", -1)
    replies = ask(returning(1.0), x=[[1], [2], [3]])
    assert replies.values[0] == 1
    assert {i: each.kind for i, each in replies.failures.items()} == {1: "skipped", 2: "skipped"}


def test_a_vectorized_function_gets_one_block_for_each_theta():
    shapes = []

    def block(x, theta):
        shapes.append(x.shape)
        return np.where(x[:, 0] < 0, np.nan, x[:, 0] * theta[0]), np.column_stack([x[:, 0], 0 * x[:, 0]])

    batch = Calls(np.array([[1.0], [2], [3], [-1]]), np.array([[10.0, 0], [100, 0]]), np.array([0, 1, 0, 0]))
    with build(simulate=block, vectorized=True).open() as evaluate:
        replies = evaluate(batch)
    assert shapes == [(3, 1), (1, 1)]
    assert replies.values[:3, 0].tolist() == [10, 200, 30]
    assert replies.jacobians[:3, 0, 0].tolist() == [1, 2, 3]
    assert list(replies.failures) == [3]


def test_trajectories_own_their_lines():
    names = signature(along="t u")
    oracle = build(names=names, simulate=lambda x, theta, along: np.log(x[0] + along[:, 1]))
    with np.errstate(divide="ignore"):
        replies = ask(oracle, x=[[1], [0], [1]], along=[[[0, 0], [1, 0]], [[0, 1], [1, 0], [2, 1]], [[0, 0]]])
    np.testing.assert_array_equal(replies.values[:, 0], [0, 0, np.nan, np.nan, np.nan, 0])
    assert "step 2" in replies.failures[1].message


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_a_tuple_of_trajectories_is_one_for_each_output(steps):
    oracle = build(names=signature(outputs="u v", along="t"), simulate=lambda x, theta, t: (t[:, 0], t[:, 0] + 10))
    assert values(oracle, along=[np.arange(steps)[:, None]]) == [[t, t + 10] for t in range(steps)]


def test_a_transposed_trajectory_is_refused():
    oracle = returning(np.zeros((2, 3)), signature(outputs="u v", along="t"))
    assert "shape (3, 2)" in failure(oracle, along=[[[0], [1], [2]]]).message


@pytest.mark.parametrize(
    "result",
    [
        {"v": 2, "u": 1},
        {"V": 2, "note": "fine", "U": 1},
        pd.Series({"v": 2, "u": 1}),
        pd.Series({"u": 1, "other": 2}),
        pd.Series({"first": 1, "second": 2}),
        pd.DataFrame({"v": [2], "u": [1]}),
        pd.DataFrame({"value": [2, 1]}, index=["v", "u"]),
        pl.DataFrame({"v": [2], "u": [1]}),
        namedtuple("State", "v u")(2.0, 1.0),
        np.array((2, 1), dtype=[("v", float), ("u", float)]),
    ],
)
def test_labelled_outputs_are_read_by_name(result):
    assert values(returning(result, TWO)) == [[1, 2]]


@pytest.mark.parametrize(
    "result",
    [
        {"v": [3, 4], "u": [1, 2]},
        pd.DataFrame({"t": [0, 1], "v": [3, 4], "u": [1, 2]}),
        pl.DataFrame({"v": [3, 4], "u": [1, 2]}),
        [{"v": 3, "u": 1}, {"u": 2, "v": 4}],
        (pd.Series([3, 4], name="v"), pd.Series([1, 2], name="u")),
        (pd.Series([1, 2], name="v"), pd.Series([3, 4], name="v")),
    ],
)
def test_a_labelled_trajectory_is_read_by_name(result):
    assert values(returning(result, signature(outputs="u v", along="t")), along=[[[0], [1]]]) == [[1, 3], [2, 4]]


def test_a_label_out_of_place_beside_an_unknown_one_is_refused():
    assert "labelled 'v', 'w'" in failure(returning(pd.Series({"v": 2, "w": 1}), TWO)).message


SLOPES = pd.DataFrame({"b": [6, 4], "a": [5, 3]}, index=["v", "u"])


@pytest.mark.parametrize("jacobian", [SLOPES, SLOPES.T, SLOPES.to_dict(), SLOPES.T.to_dict()])
def test_a_labelled_jacobian_is_read_by_name(jacobian):
    replies = ask(returning(({"v": 2, "u": 1}, jacobian), TWO))
    assert (replies.values.tolist(), replies.jacobians.tolist()) == ([[1, 2]], [[[3, 4], [5, 6]]])


def test_a_labelled_gradient_is_read_by_name():
    oracle = build(names=signature(outputs="", kind="gradient"), gradient=lambda *_: pd.Series({"b": 2, "a": 1}))
    assert values(oracle) == [[1, 2]]


@pytest.mark.filterwarnings("ignore:The unit of the quantity is stripped")
@pytest.mark.parametrize("library", ["pint", "astropy.units"])
def test_a_unit_is_never_stripped(library):
    quantity = pytest.importorskip(library).Quantity
    volts = quantity(np.array([1.0, 2.0]), "mV")
    for result in volts, list(volts), [volts[:1], volts[1:]], {"u": 1, "v": volts[1]}, quantity([1, 2], "percent"):
        with build(names=TWO, simulate=lambda *_, held=[result]: held[0]).open() as evaluate:
            assert "with the unit" in evaluate(calls()).failures[0].message
    assert values(build(names=TWO, simulate=lambda *_: quantity([1.0, 2.0], ""))) == [[1, 2]]


def test_a_complex_value_fills_two_outputs():
    four = signature(outputs="r i s j")
    assert values(returning(1 + 2j, TWO)) == [[1, 2]]
    assert values(returning((1 + 2j, 3.0), four)) == [[1, 2, 3, 0]]
    named = signature(outputs="y_real y_imag z_real z_imag")
    assert values(returning(pd.Series({"z": 3 + 4j, "y": 1 + 2j}), named)) == [[1, 2, 3, 4]]
    paired = ask(returning((1 + 2j, [3 + 5j, 4 + 6j]), TWO))
    assert (paired.values.tolist(), paired.jacobians.tolist()) == ([[1, 2]], [[[3, 4], [5, 6]]])
    assert values(returning([1 + 2j, 3 + 4j], TWO, vectorized=True), x=[[0], [1]]) == [[1, 2], [3, 4]]
    columns = returning(([1 + 2j, 5 + 6j], [3 + 4j, 7 + 8j]), signature(outputs="r i s j", along="t"))
    assert values(columns, along=[[[0], [1]]]) == [[1, 2, 3, 4], [5, 6, 7, 8]]


def test_complex_values_that_do_not_fill_the_outputs_are_refused():
    assert "complex" in failure(returning([1j, 2j], TWO)).message
    assert "complex" in failure(build(names=signature(outputs="", kind="gradient"), gradient=lambda *_: 1j)).message
