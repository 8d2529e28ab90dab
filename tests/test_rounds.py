"""The journal and the scheduler together, on rounds of calls that no solver made."""

import shutil
import sqlite3
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

import numpy as np
import pytest

from lpigd_dist.calls import Calls, Failure, Replies
from lpigd_dist.errors import JobError, OracleError
from lpigd_dist.oracles.protocol import Signature
from lpigd_dist.rounds import open_rounds
from lpigd_dist.workers.protocol import RunSettings

INLINE = RunSettings(on=("inline",))


@dataclass
class Model:
    """x times theta[0], plus a shift that its fingerprint does not show. It fails at a negative x."""

    shift: float = 0.0
    noise: float = 0.0
    version: str = "a"
    jacobians: bool = False
    is_down: bool = False
    calls: int = 0
    seed: int = 0
    signature: Signature = field(default_factory=lambda: Signature("simulator", ("x",), ("y",), ("a",)))

    def fingerprint(self):
        return self.version

    @contextmanager
    def open(self, folder=None):
        self.random = np.random.default_rng(self.seed)
        yield self.evaluate

    def evaluate(self, calls):
        self.calls += len(calls)
        lines = np.diff(calls.offsets)
        x, a = np.repeat(calls.x, lines, axis=0), np.repeat(calls.thetas[calls.theta_index, :1], lines, axis=0)
        values = x * a + self.shift + self.noise * self.random.normal(size=x.shape)
        if calls.along:
            values += np.concatenate(calls.along)[:, :1]
        failed = (calls.x[:, 0] < 0) | self.is_down
        values[np.repeat(failed, lines)] = np.nan
        failures = {int(i): Failure("error", "it broke") for i in np.flatnonzero(failed)}
        return Replies(values, x[:, :, None] if self.jacobians else None, failures)


def at(*x, theta=(2.0,), **more):
    return Calls(np.array(x, float)[:, None], np.array([theta]), np.zeros(len(x), np.intp), **more)


def run(model, out, *asked):
    with open_rounds(model, INLINE, out=out) as rounds:
        return [rounds.answer(calls) for calls in asked], rounds


def test_a_generator_is_driven_to_its_return_value_and_nothing_is_written(tmp_path, monkeypatch):
    def asks():
        first = yield at(1, 2)
        second = yield at(first.values.sum())
        return second.values[0, 0]

    monkeypatch.chdir(tmp_path)
    with open_rounds(Model(), INLINE) as rounds:
        assert rounds.drive(asks()) == 12
    assert (rounds.rounds, rounds.oracle_calls, rounds.replayed_calls) == (2, 3, 0)
    assert not list(tmp_path.iterdir())


def test_a_round_is_put_together_from_several_earlier_ones_and_new_calls(tmp_path):
    run(Model(jacobians=True), tmp_path, at(1, 2, 3), at(4, -1, 5))
    model = Model(jacobians=True)
    (replies,), rounds = run(model, tmp_path, at(5, 7, -1, 1, 3))
    np.testing.assert_array_equal(replies.values[:, 0], [10, 14, np.nan, 2, 6])
    np.testing.assert_array_equal(replies.jacobians[[0, 1, 3, 4], 0, 0], [5, 7, 1, 3])
    assert replies.failures == {2: Failure("error", "it broke")}
    assert rounds.replayed_calls == 4
    assert rounds.oracle_calls == model.calls == 2  # the new one, and the spot-check


def test_trajectories_are_told_apart_by_their_signals(tmp_path):
    short, long = np.array([[1.0], [2.0]]), np.array([[1.0], [2.0], [3.0]])
    run(Model(), tmp_path, at(1, 1, along=(short, long)))
    (replies,), rounds = run(Model(), tmp_path, at(1, 1, 1, along=(long, short + 10, short)))
    assert replies.values[:, 0].tolist() == [3, 4, 5, 13, 14, 3, 4]
    assert rounds.replayed_calls == 2


def test_repeats_of_a_noisy_call_are_each_run_and_each_replayed(tmp_path):
    asked = at(1), at(1, 1, 1, repeat=1), at(1, repeat=2), at(1, repeat=2), at(1)
    first, _ = run(Model(noise=1), tmp_path, *asked)
    again, rounds = run(Model(noise=1, seed=1), tmp_path, *asked, at(1, repeat=2))
    values = [value for replies in again for value in replies.values[:, 0]]
    assert values[:-1] == [value for replies in first for value in replies.values[:, 0]]
    assert len(set(values)) == 8
    assert rounds.replayed_calls == 7


def test_a_replayed_failure_spares_the_rest_of_a_round_that_needs_all(tmp_path):
    run(Model(), tmp_path, at(-1))
    model = Model()
    (replies,), _ = run(model, tmp_path, at(1, -1, needs_all=True))
    assert [replies.failures[i].kind for i in (0, 1)] == ["skipped", "error"]
    assert model.calls == 0


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (Model(), Model(shift=1, version="b")),
        (Model(), Model(shift=1e-6)),
        (Model(noise=0.01), Model(noise=0.01, shift=0.2, seed=1)),
    ],
    ids=["fingerprint", "spot-check", "noisy spot-check"],
)
def test_a_changed_model_is_not_served_old_values_and_they_are_kept(tmp_path, before, after):
    (old,), _ = run(before, tmp_path, at(1, 2, 3))
    (new,), rounds = run(after, tmp_path, at(1, 2, 3))
    assert rounds.replayed_calls == 0
    assert rounds.oracle_calls == after.calls
    np.testing.assert_allclose(new.values - old.values, after.shift, rtol=0.3)
    assert old.values[0].tobytes() in (tmp_path / "journal.sqlite").read_bytes()
    (again,), rounds = run(after, tmp_path, at(1, 2, 3))
    assert rounds.replayed_calls == 3
    np.testing.assert_array_equal(again.values, new.values)


def test_going_back_to_an_earlier_model_finds_its_calls(tmp_path):
    run(Model(), tmp_path, at(1, 2))
    run(Model(shift=1, version="b"), tmp_path, at(1, 2))
    (replies,), rounds = run(Model(), tmp_path, at(1, 2))
    assert (replies.values[:, 0].tolist(), rounds.replayed_calls) == ([2, 4], 2)


def test_noise_and_rounding_are_not_taken_for_a_change(tmp_path):
    for seed in range(30):
        run(Model(noise=1, seed=seed), tmp_path / str(seed), at(1, 2))
        assert run(Model(noise=1, seed=100 + seed), tmp_path / str(seed), at(1, 2))[1].replayed_calls == 2
    run(Model(), tmp_path, at(1, 2))
    assert run(Model(shift=1e-13), tmp_path, at(1, 2))[1].replayed_calls == 2


def test_a_failed_spot_check_is_an_error_that_costs_no_values(tmp_path):
    run(Model(), tmp_path, at(1, 2))
    with pytest.raises(OracleError, match=r"(?s)x = \[.*theta = \[2.0\].*it broke"):
        run(Model(is_down=True), tmp_path, at(1, 2))
    assert run(Model(), tmp_path, at(1, 2))[1].replayed_calls == 2


def test_a_round_is_on_disk_before_it_is_used_and_needs_no_shared_memory(tmp_path):
    with open_rounds(Model(), INLINE, out=tmp_path / "live") as rounds:
        rounds.answer(at(1, 2, 3))
        shutil.copytree(tmp_path / "live", tmp_path / "copy")
    assert not [file for file in (tmp_path / "copy").iterdir() if file.name.endswith(("-wal", "-shm"))]
    assert run(Model(), tmp_path / "copy", at(1, 2, 3))[1].replayed_calls == 3


def test_a_long_theta_is_not_stored_for_each_call(tmp_path):
    theta = np.random.default_rng(0).random(10_000)
    run(Model(), tmp_path, at(*range(500), theta=theta))
    assert (tmp_path / "journal.sqlite").stat().st_size < 3 * theta.nbytes


def test_two_runs_cannot_share_a_journal(tmp_path):
    with open_rounds(Model(), INLINE, out=tmp_path), pytest.raises(JobError, match="Another fit is running"):
        run(Model(), tmp_path)
    run(Model(), tmp_path)


@pytest.mark.parametrize(
    ("statement", "cause"),
    [("PRAGMA user_version = 99", "later release"), ("PRAGMA application_id = 7", "not a journal"), (None, "damaged")],
)
def test_a_journal_that_cannot_be_used_is_refused_and_left_alone(tmp_path, statement, cause):
    run(Model(), tmp_path, at(1))
    journal = tmp_path / "journal.sqlite"
    if statement:
        with closing(sqlite3.connect(journal)) as database:
            database.execute(statement)
    else:
        journal.write_bytes(b"rubbish" * 1000)
    before = journal.read_bytes()
    with pytest.raises(JobError, match=f"{cause}.*--fresh"):
        run(Model(), tmp_path)
    assert journal.read_bytes() == before


def test_a_journal_with_garbled_text_is_called_damaged(tmp_path):
    run(Model(), tmp_path, at(1))
    with closing(sqlite3.connect(tmp_path / "journal.sqlite")) as database, database:
        database.execute("UPDATE batches SET failures = CAST(x'ff' AS TEXT)")
    with pytest.raises(JobError, match=r"damaged.*--fresh"):
        run(Model(), tmp_path, at(1))


def test_an_output_folder_that_is_a_file_is_bad_input(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(JobError, match="output folder"):
        run(Model(), tmp_path / "file")
