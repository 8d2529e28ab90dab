import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lpigd_dist.calls import Calls, Failure, Replies
from lpigd_dist.workers.gather import Gather, failed_replies, take_replies

BAD = Failure("error", "bad")


def calls_of(lengths):
    count = len(lengths)
    along = tuple(np.zeros((length, 1)) for length in lengths)
    return Calls(np.zeros((count, 1)), np.ones((1, 3)), np.zeros(count, dtype=np.intp), along)


@given(st.lists(st.integers(1, 5), min_size=1, max_size=12), st.integers(0, 99))
def test_parts_in_any_order_join_into_the_whole(lengths, seed):
    rng, calls, lines = np.random.default_rng(seed), calls_of(lengths), sum(lengths)
    whole = Replies(rng.random((lines, 2)), rng.random((lines, 2, 3)), {len(lengths) - 1: BAD})
    gather = Gather(calls, 2)
    for part in np.array_split(rng.permutation(len(lengths)), 3):
        taken = take_replies(calls, whole, part)
        assert taken.values.tolist() == [
            whole.values[line].tolist() for i in part for line in range(sum(lengths[:i]), sum(lengths[: i + 1]))
        ]
        gather.put(part, taken)
    joined = gather.replies()
    assert np.array_equal(joined.values, whole.values)
    assert np.array_equal(joined.jacobians, whole.jacobians)
    assert joined.failures == whole.failures


def test_jacobians_survive_a_failed_call_but_not_an_answer_without_one():
    calls = calls_of([1, 1, 1])
    gather = Gather(calls, 2)
    gather.put(np.array([0]), failed_replies(calls.take(np.array([0])), 2, BAD))
    gather.put(np.array([1]), Replies(np.ones((1, 2)), np.ones((1, 2, 3))))
    assert np.isnan(gather.replies().jacobians).all(axis=(1, 2)).tolist() == [True, False, True]
    gather.put(np.array([2]), Replies(np.ones((1, 2))))
    assert gather.replies().jacobians is None
