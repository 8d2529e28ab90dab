import numpy as np
import pytest

from lpigd_dist.calls import Replies
from lpigd_dist.solver.inference.predict import at_start, in_stages, plain_evaluations
from lpigd_dist.solver.problem import Parameter, Problem
from lpigd_dist.solver.surrogate.sites import merge_rows

MODELS = {
    "smooth": lambda x: np.exp(-x[:, 0] * x[:, 1]),
    "kink": lambda x: np.abs(x[:, 0] - 0.3 * x[:, 1] - 0.4),
    "jump": lambda x: x[:, 1] + (x[:, 0] + 0.2 * x[:, 1] > 0.7),
}


def predicted(model, x, accuracy):
    problem = Problem(x, (Parameter("gain", 2.0),), ("a", "b"), ("y",), np.full((len(x), 1), np.nan))
    steps, replies, count = at_start(plain_evaluations(problem), np.array([accuracy]), None), None, 0
    try:
        while True:
            calls = steps.send(replies)
            count += len(calls)
            replies = Replies(calls.thetas[calls.theta_index] * model(calls.x)[:, None])
    except StopIteration as end:
        return end.value.at_rows()[:, 0], count


@pytest.mark.parametrize("name", MODELS)
def test_every_row_is_predicted_to_the_accuracy_from_a_share_of_the_calls(name):
    x = np.random.default_rng(0).random((4000, 2))
    outputs, calls = predicted(MODELS[name], x, 1e-3)
    assert np.sqrt(np.mean((outputs - 2 * MODELS[name](x)) ** 2)) < 1e-3
    assert calls < len(x) / 3


def test_an_accuracy_of_zero_calls_each_distinct_row_once():
    x = np.random.default_rng(0).random((300, 2)).repeat(2, axis=0)
    outputs, calls = predicted(MODELS["jump"], x, 0.0)
    assert np.array_equal(outputs, 2 * MODELS["jump"](x))
    assert calls == 300


def test_many_nodes_are_learnt_in_growing_stages():
    sites = merge_rows(np.arange(5000.0)[:, None], (), 0)
    sizes = [len(stage) for stage in in_stages(sites, np.arange(1000))]
    assert sizes[0] <= 100 and sizes[-1] == 1000 and max(np.divide(sizes[1:], sizes[:-1])) < 2
    assert len(in_stages(sites, np.arange(5000))) == 1  # No regression is needed where every site is a node.
