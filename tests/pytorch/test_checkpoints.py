"""The checkpoints of one process: their schedule, format, damage and concurrent writers."""

import errno
import os
import signal
import threading

import numpy
import pytest
import torch
from python_jobs import assert_fails
from pytorch.forks import Fork
from shoal.torch import Elastic
from shoal.torch._checkpoint_directory import CheckpointDirectory
from torch import nn
from torch.utils.data import DataLoader, IterableDataset


class Value:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Training:
    def __init__(self, directory, *others, width=3, **options):
        torch.manual_seed(0)
        self.model = nn.Linear(width, 1)
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.elastic = Elastic(
            self.model, self.optimizer, *others, checkpoint_directory=directory, **options
        )

    def run_steps(self, count):
        for _ in range(count):
            self.elastic.sync()
            self.optimizer.zero_grad()
            self.model(torch.ones(3)).square().sum().backward()
            assert self.elastic.commit()
            self.optimizer.step()


def train(directory, step_count, *others, **options):
    """Returns the step at which training resumed, and the final weights."""
    training = Training(directory, *others, **options)
    with training.elastic:
        first_step = training.elastic.progress.step
        training.run_steps(step_count - first_step)
    return first_step, training.model.state_dict()


def list_steps(directory):
    return CheckpointDirectory(directory).list_steps()


@pytest.mark.parametrize(("keep", "expected"), [(2, [6, 7]), (None, [2, 4, 6, 7])])
def test_the_newest_checkpoints_are_kept(tmp_path, keep, expected):
    _, weights = train(tmp_path, 7, checkpoint_steps=2, checkpoint_keep=keep)
    assert list_steps(tmp_path) == expected
    torch.testing.assert_close(torch.load(tmp_path / "step-7/model.pt"), weights)


def test_checkpoint_seconds_and_requests_trigger_saves(tmp_path):
    train(tmp_path / "short", 3, checkpoint_seconds=1e-9)
    assert list_steps(tmp_path / "short")[0] == 1

    training = Training(tmp_path / "long", checkpoint_seconds=1e9)
    with training.elastic:
        training.run_steps(2)
        training.elastic.request_checkpoint()
        training.run_steps(2)
    assert list_steps(tmp_path / "long") == [2, 4]


def test_training_continues_during_a_save_without_changing_it(tmp_path, monkeypatch):
    _, expected = train(None, 4)
    may_write, save = threading.Event(), torch.save

    def save_when_allowed(*arguments):
        if threading.current_thread() is not threading.main_thread():
            may_write.wait()
        save(*arguments)

    monkeypatch.setattr(torch, "save", save_when_allowed)
    training = Training(tmp_path, checkpoint_steps=4)
    with training.elastic:
        training.run_steps(7)
        steps_during_save = list_steps(tmp_path)
        may_write.set()
    assert steps_during_save == []
    torch.testing.assert_close(torch.load(tmp_path / "step-4/model.pt"), expected)


def flip_middle_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", ["model.pt", "training.pt", "shoal-manifest.json"])
@pytest.mark.parametrize("damage", [flip_middle_bit, os.remove, lambda path: os.truncate(path, 9)])
def test_a_damaged_checkpoint_falls_back_to_the_previous_one(tmp_path, caplog, name, damage):
    _, expected = train(tmp_path, 4, checkpoint_steps=2)
    damage(tmp_path / "step-4" / name)
    first_step, weights = train(tmp_path, 4, checkpoint_steps=2)
    assert first_step == 2 and "step-4 is damaged" in caplog.text
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    assert train(tmp_path, 4)[0] == 4


def test_training_does_not_start_again_if_every_checkpoint_is_damaged(tmp_path):
    train(tmp_path, 2)
    flip_middle_bit(tmp_path / "step-2/model.pt")
    for _ in range(2):
        with assert_fails("DATA_LOSS", "step-2: model.pt does not match"):
            Training(tmp_path)


def test_a_checkpoint_of_another_model_is_rejected(tmp_path):
    train(tmp_path, 1)
    with assert_fails("INVALID_ARGUMENT", r"\(1, 5\), but the checkpoint .*step-1 has .*\(1, 3\)"):
        Training(tmp_path, width=5)


def test_numpy_values_and_sparse_tensors_are_restored(tmp_path):
    expected = [numpy.float64(0.5), numpy.arange(3), torch.eye(2).to_sparse()]
    train(tmp_path, 1, Value(expected))
    train(tmp_path, 1, restored := Value())
    torch.testing.assert_close(restored.value, expected)


class NameStream(Value, IterableDataset):
    """Its state is the remaining names."""

    def __iter__(self):
        while len(self.value):
            name, self.value = self.value[0], self.value[1:]
            yield str(name)


def test_a_stream_whose_state_is_a_numpy_array_resumes(tmp_path):
    names = []
    for _ in range(3):  # The second checkpoint has an empty array.
        with Training(tmp_path).elastic as elastic:
            for batch in elastic.batches(DataLoader(NameStream(numpy.array(list("abcd"))), 2)):
                elastic.commit()
                names += batch
                break
    assert names == list("abcd")


def test_a_stream_whose_state_could_not_be_loaded_is_rejected_after_one_step(tmp_path):
    with assert_fails("INVALID_ARGUMENT", "contains range"), Training(tmp_path).elastic as elastic:
        for _ in elastic.batches(DataLoader(NameStream(range(9)))):
            elastic.commit()
    assert elastic.progress.step == 1


def test_leaving_the_loop_restores_signal_handlers(tmp_path):
    with Training(tmp_path).elastic as elastic:
        for _ in elastic.epochs(2):
            assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
            break
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_loading_runs_no_code(tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    with CheckpointDirectory(tmp_path).publish(1) as path:
        torch.save(CreatesDirectory(), path / "training.pt")
    with assert_fails("INVALID_ARGUMENT", "without running code"):
        Training(tmp_path)
    assert not (tmp_path / "created").exists()


def test_state_that_could_not_be_loaded_is_rejected_at_the_start(tmp_path):
    with assert_fails("INVALID_ARGUMENT", "contains .*Value.*add_safe_globals"):
        Training(tmp_path, Value(Value()))


@pytest.mark.parametrize(
    ("name", "value"),
    [("checkpoint_steps", 0), ("checkpoint_seconds", float("nan")), ("checkpoint_keep", 1.5)],
)
def test_invalid_options_are_rejected(tmp_path, name, value):
    with assert_fails("INVALID_ARGUMENT", f"{name} is {value}"):
        Training(tmp_path, **{name: value})


def test_a_missing_or_unusable_directory_is_rejected(tmp_path):
    with assert_fails("INVALID_ARGUMENT", "require checkpoint_directory"):
        Training(None, checkpoint_steps=1)
    (tmp_path / "file").touch()
    with assert_fails("INVALID_ARGUMENT", "cannot write to the checkpoint directory"):
        Training(tmp_path / "file")


def test_repeated_failures_to_save_end_training(tmp_path, monkeypatch):
    def fail_to_flush(_descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    train(tmp_path, 1)
    monkeypatch.setattr(os, "fsync", fail_to_flush)
    with assert_fails("UNAVAILABLE", "step-4: .*No space left.*failures: 3"):
        train(tmp_path, 9, checkpoint_steps=1)
    assert os.listdir(tmp_path) == ["step-1"]


def test_a_failed_program_saves_no_final_checkpoint(tmp_path):
    training = Training(tmp_path)
    with pytest.raises(ZeroDivisionError), training.elastic:
        training.run_steps(1)
        raise ZeroDivisionError
    assert list_steps(tmp_path) == []


def test_signal_handlers_are_chained_and_restored(tmp_path):
    received = []
    previous_handler = signal.signal(signal.SIGUSR1, lambda number, _: received.append(number))
    own_handler = signal.getsignal(signal.SIGUSR1)
    training = Training(tmp_path)
    with training.elastic:
        training.run_steps(1)
        signal.raise_signal(signal.SIGUSR1)
        training.run_steps(1)
        child = Fork(signal.raise_signal, signal.SIGTERM)
        assert child.get_exit_status() == -signal.SIGTERM
    assert signal.signal(signal.SIGUSR1, previous_handler) is own_handler
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert received == [signal.SIGUSR1] and list_steps(tmp_path) == [1, 2]


@pytest.mark.parametrize("stale_step", [1, 3])
def test_a_writer_that_was_frozen_cannot_damage_its_successor_s_checkpoints(tmp_path, stale_step):
    stale, successor = CheckpointDirectory(tmp_path, 2), CheckpointDirectory(tmp_path, 2)
    with stale.publish(stale_step) as stale_path:
        (stale_path / "first").write_text("stale")
        for step in 2, 3:
            with successor.publish(step) as path:
                (path / "first").write_text("current")
        (stale_path / "second").write_text("stale")
    with successor.publish(4) as path:
        (path / "first").write_text("current")
        with stale.publish(stale_step) as stale_path:  # This one was frozen before it began.
            (stale_path / "first").write_text("stale")
    assert sorted(os.listdir(tmp_path)) == ["step-3", "step-4"]
    assert [path.read_text() for path in tmp_path.glob("*/first")] == ["current"] * 2
    assert successor.find_newest_intact() == tmp_path / "step-4"
