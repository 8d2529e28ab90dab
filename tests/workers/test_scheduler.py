"""The scheduler's decisions, on a simulated backend with a clock of its own. test_contract.py has the real ones."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lpigd_dist.calls import Calls, Failure, Replies
from lpigd_dist.errors import OracleError, WorkerError
from lpigd_dist.workers import scheduler as module
from lpigd_dist.workers.protocol import Died, Finished
from lpigd_dist.workers.scheduler import BudgetSpent, Observer, Scheduler

HANG = 1e9


class Simulated:
    """`script(worker, call, attempt)` gives a call's seconds, a failure's kind, or "lost". A call's value is 2 x."""

    def __init__(self, workers, script):
        self.names = [f"w{i}" for i in range(workers)]
        self.script = script
        self.now = 1.0
        self.running = {}
        self.attempts = Counter()
        self.batches = []
        self.cancelled = []

    def monotonic(self):
        return self.now

    def workers(self):
        return self.names

    def start(self, worker, batch):
        assert worker not in self.running
        self.batches.append((worker, len(batch)))
        seconds, values, failures, event = 0.0, 2 * batch.x, {}, None
        for position, call in enumerate(batch.x[:, 0].astype(int).tolist()):
            if seconds > 1 and seconds < HANG:
                failures[position] = Failure("skipped", "")
                continue
            self.attempts[call] += 1
            fate = self.script(worker, call, self.attempts[call])
            if fate in ("crash", "lost"):
                event = Died(worker, "it died", blameless=fate == "lost")
                break
            if isinstance(fate, str):
                failures[position] = Failure(fate, f"{fate} at {call}")
            else:
                seconds += fate
        values[list(failures)] = np.nan
        event = event or Finished(worker, Replies(values, None, failures), seconds)
        self.running[worker] = self.now + seconds + 1e-4, event

    def wait(self, timeout):
        self.now = max(self.now, min([self.now + timeout + 1e-9, *(end for end, _ in self.running.values())]))
        assert self.now < 1e6, "the round never ends"
        return [self.running.pop(worker)[1] for worker, (end, _) in list(self.running.items()) if end <= self.now]

    def cancel(self, worker):
        del self.running[worker]
        self.cancelled.append(worker)


class Recorder(Observer):
    def __init__(self, backend):
        self.backend, self.announced, self.answers, self.spans, self.ticks = backend, 0, [], [], []

    def starting(self, calls):
        self.announced += calls

    def settled(self, indices, calls, replies):
        assert calls.x[:, 0].tolist() == indices.tolist()
        self.answers += [(i, replies.failures.get(place)) for place, i in enumerate(indices.tolist())]

    def worked(self, span):
        self.spans.append(span)

    def tick(self, load):
        self.ticks.append((self.backend.now, load))


@pytest.fixture(scope="module")
def simulate():
    with pytest.MonkeyPatch.context() as patch:

        def build(workers, script, **options):
            backend = Simulated(workers, script)
            patch.setattr(module, "time", backend)
            return backend, Scheduler(backend, 1, **options)

        yield build


def round_of(count, **options):
    return Calls(np.arange(count, dtype=float)[:, None], np.ones((1, 1)), np.zeros(count, dtype=np.intp), **options)


def seconds_of(backend, scheduler, count):
    start = backend.now
    assert scheduler.run(round_of(count)).values[:, 0].tolist() == list(range(0, 2 * count, 2))
    return backend.now - start


def test_cheap_calls_go_in_one_batch_a_worker(simulate):
    backend, scheduler = simulate(2, lambda *_: 1e-6)
    seconds_of(backend, scheduler, 256)
    backend.batches.clear()
    seconds_of(backend, scheduler, 256)
    assert backend.batches == [("w0", 128), ("w1", 128)]


@pytest.mark.parametrize("cost", [1e-4, 0.003, 0.05, 0.2, 30])
@pytest.mark.parametrize(("workers", "count"), [(1, 50), (4, 1000), (32, 256), (8, 3), (8, 9)])
def test_even_rounds_waste_no_call_and_little_time(simulate, cost, workers, count):
    rng = np.random.default_rng(0)
    backend, scheduler = simulate(workers, lambda *_: cost * rng.uniform(0.7, 1.3))
    times = [seconds_of(backend, scheduler, count) for _ in range(4)]
    assert scheduler.started == backend.attempts.total() == 4 * count
    assert max(times) < 1.3 * cost * -(-count // workers) + 0.01
    assert all(size == 1 or size * cost < 1 for _, size in backend.batches)


def test_a_round_that_is_evenly_slower_than_the_last_is_not_duplicated(simulate):
    backend, scheduler = simulate(8, lambda worker, call, attempt: 10 if attempt == 1 else 100)
    seconds_of(backend, scheduler, 3)
    seconds_of(backend, scheduler, 3)
    assert scheduler.started == 6


def test_calls_that_are_slow_everywhere_soon_stop_being_duplicated(simulate):
    backend, scheduler = simulate(8, lambda worker, call, attempt: 100 if call == 0 else 10)
    for _ in range(20):
        seconds_of(backend, scheduler, 7)
    assert scheduler.duplicated <= 2


def test_a_few_cheap_calls_do_not_make_the_others_stragglers(simulate):
    backend, scheduler = simulate(8, lambda worker, call, attempt: 60 if call > 1 else 0.001)
    for _ in range(10):
        seconds_of(backend, scheduler, 8)
    assert scheduler.duplicated <= 2


def test_a_call_that_hangs_everywhere_costs_few_timeouts(simulate):
    backend, scheduler = simulate(8, lambda worker, call, attempt: HANG if call == 5 else 0.3, timeout=300)
    assert scheduler.run(round_of(20)).failures[5].kind == "timeout"
    assert backend.now < 2.1 * 300
    assert backend.attempts[5] <= 6


def test_a_call_that_fails_everywhere_but_on_a_frozen_worker_still_ends(simulate):
    backend, scheduler = simulate(3, lambda worker, call, attempt: 0.3 if call else "error" if attempt > 1 else HANG)
    assert list(scheduler.run(round_of(9)).failures) == [0]
    assert backend.now < 20


def test_calls_given_back_unrun_are_sent_again_and_not_counted(simulate):
    backend, scheduler = simulate(2, lambda worker, call, attempt: 1e-6 if attempt == 1 else 0.3)
    seconds_of(backend, scheduler, 100)
    assert seconds_of(backend, scheduler, 100) < 16
    assert scheduler.started == 200


def test_one_worker_twenty_times_slower_costs_little(simulate):
    backend, scheduler = simulate(32, lambda worker, *_: 4 if worker == "w0" else 0.2)
    times = [seconds_of(backend, scheduler, 256) for _ in range(20)]
    assert max(times) < 1.3 * 1.6
    assert scheduler.started == 20 * 256 + scheduler.duplicated <= 20 * 257


def test_without_duplicates_the_round_waits(simulate):
    backend, scheduler = simulate(4, lambda worker, *_: 40 if worker == "w0" else 0.2, duplicates=False)
    assert seconds_of(backend, scheduler, 8) > 40
    assert scheduler.started == 8


def test_hung_workers_are_overtaken_and_replaced_without_a_timeout(simulate):
    backend, scheduler = simulate(2, lambda worker, call, attempt: HANG if call % 50 == 9 and attempt == 1 else 0.3)
    seconds_of(backend, scheduler, 50)
    backend.attempts.clear()
    seconds_of(backend, scheduler, 50)
    assert len(backend.cancelled) >= 1


@pytest.mark.parametrize(
    ("fate", "kind", "attempts"),
    [("error", "error", 3), ("invalid", "invalid", 2), ("crash", "crash", 4), (HANG, "timeout", 3)],
)
def test_the_culprit_in_a_batch_is_found_in_a_few_attempts(simulate, fate, kind, attempts):
    backend, scheduler = simulate(2, lambda w, call, a: fate if call == 77 else 1e-6, timeout=5, duplicates=False)
    replies = scheduler.run(round_of(200))
    assert {call: failure.kind for call, failure in replies.failures.items()} == {77: kind}
    assert np.flatnonzero(replies.values[:, 0] != 2 * np.arange(200)).tolist() == [77]
    assert backend.attempts[77] == scheduler.failed == attempts


def test_a_timeout_is_for_one_call_not_for_a_batch(simulate):
    backend, scheduler = simulate(2, lambda *_: 0.004, timeout=0.01)
    seconds_of(backend, scheduler, 2000)
    assert not backend.cancelled


def test_lost_machines_use_up_no_attempts_but_cannot_loop_for_ever(simulate):
    backend, scheduler = simulate(2, lambda worker, call, attempt: "lost" if attempt < 12 else 1)
    seconds_of(backend, scheduler, 3)
    assert (scheduler.started, scheduler.failed) == (36, 0)
    with pytest.raises(WorkerError, match="lost its worker 50 times"):
        simulate(2, lambda *_: "lost")[1].run(round_of(3))


def test_a_busy_oracle_is_waited_for_without_hammering(simulate):
    backend, scheduler = simulate(2, lambda *_: "busy" if backend.now < 600 else 1)
    assert seconds_of(backend, scheduler, 100) < 700
    assert scheduler.started < 170
    assert scheduler.failed == 0


def test_an_oracle_that_stays_busy_is_an_error(simulate, monkeypatch):
    monkeypatch.setattr(module, "TICK_SECONDS", 30)
    with pytest.raises(OracleError, match="busy for 24 hours: busy at 0"):
        simulate(1, lambda *_: "busy")[1].run(round_of(1))


def test_a_flaky_oracle_gets_more_attempts(simulate):
    rng = np.random.default_rng(0)
    backend, scheduler = simulate(4, lambda *_: "error" if rng.random() < 0.2 else 0.3)
    seconds_of(backend, scheduler, 3000)
    assert max(backend.attempts.values()) > 3


def test_a_broken_worker_condemns_no_call(simulate):
    backend, scheduler = simulate(4, lambda worker, *_: "error" if worker == "w0" else 5)
    seconds_of(backend, scheduler, 100)
    assert scheduler.started < 120


@pytest.mark.parametrize("fate", ["error", "crash"])
def test_a_round_that_needs_all_stops_at_a_lasting_failure(simulate, fate):
    backend, scheduler = simulate(4, lambda *_: fate)
    recorder = Recorder(backend)
    kinds = Counter(f.kind for f in scheduler.run(round_of(500, needs_all=True), recorder).failures.values())
    assert kinds[fate] == len(recorder.answers) >= 1
    assert kinds[fate] + kinds["skipped"] == 500
    assert scheduler.started <= 16


def test_a_late_reply_does_not_leak_into_the_next_round(simulate):
    backend, scheduler = simulate(3, lambda worker, call, attempt: "crash" if call == 0 else 1)
    assert scheduler.run(round_of(3, needs_all=True)).failures
    assert len(backend.running) == 2
    later = Calls(np.array([[7.0], [8.0], [9.0]]), np.ones((1, 1)), np.zeros(3, dtype=np.intp))
    assert scheduler.run(later).values[:, 0].tolist() == [14, 16, 18]


def test_ticks_come_during_a_long_call_and_can_stop_the_round(simulate):
    class Stopper(Recorder):
        def tick(self, load):
            super().tick(load)
            if backend.now > 10:
                raise KeyboardInterrupt

    backend, scheduler = simulate(3, lambda *_: 3600)
    stopper = Stopper(backend)
    with pytest.raises(KeyboardInterrupt):
        scheduler.run(round_of(2), stopper)
    assert np.diff([when for when, _ in stopper.ticks]).max() < 0.21
    assert stopper.ticks[-1][1] == module.Load(busy=2, workers=3, done=0, total=2)
    assert not backend.running


def test_an_empty_round_and_a_budget_that_just_suffices(simulate):
    backend, scheduler = simulate(2, lambda *_: 0.01, budget=40)
    seconds_of(backend, scheduler, 40)
    assert scheduler.run(round_of(0)).values.shape == (0, 1)


@given(st.integers(0, 2**32), st.integers(1, 6), st.integers(1, 150), st.none() | st.integers(0, 200))
def test_under_any_faults_each_call_is_settled_once_within_the_budget(simulate, seed, workers, count, budget):
    rng = np.random.default_rng(seed)
    fates = ["error", "invalid", "busy", "crash", "lost", HANG, 5.0, *[rng.choice([1e-5, 0.01, 0.5])] * 40]
    backend, scheduler = simulate(workers, lambda *_: fates[rng.integers(len(fates))], timeout=20, budget=budget)
    recorder = Recorder(backend)
    try:
        replies = scheduler.run(round_of(count), recorder)
    except BudgetSpent:
        assert scheduler.started == budget
    else:
        assert dict(recorder.answers) == dict.fromkeys(range(count)) | replies.failures
        assert set(np.flatnonzero(replies.values[:, 0] != 2 * np.arange(count))) == set(replies.failures)
    assert len(recorder.answers) == len(dict(recorder.answers))
    assert backend.attempts.total() <= scheduler.started <= (recorder.announced if budget is None else budget)
    assert len(recorder.spans) + len(backend.running) <= len(backend.batches)
