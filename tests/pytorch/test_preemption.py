"""Disturbs jobs with checkpoints under `shoal run`, and compares them with an undisturbed run."""

import contextlib
import functools
import multiprocessing
import os
import random
import signal
import threading

import pytest
import torch
from launch.jobs import User
from polling import wait_until
from python_jobs import BUILD_DIRECTORY
from pytorch.elastic_job import kill_self
from pytorch.fork_server import serve_forks
from shoal.torch import Elastic
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

SAMPLE_COUNT, BATCH_SIZE, EPOCH_COUNT = 60, 12, 4
STEP_COUNT = EPOCH_COUNT * SAMPLE_COUNT // BATCH_SIZE
INPUTS = torch.randn(SAMPLE_COUNT, 4, generator=torch.Generator().manual_seed(1)).double()
RANDOM_RUN_COUNT = int(os.environ.get("SHOAL_RANDOM_RUNS", "1"))  # scripts/soak raises it.
TERMINATED_STATUS = 128 + signal.SIGTERM


class Stream(IterableDataset):
    num_shards = 4

    def __init__(self, rows=INPUTS):
        self._rows = rows

    def __iter__(self):
        return iter(self._rows)

    def shard(self, num_shards, index):
        return Stream(self._rows[index::num_shards])


def make_loader(data_kind, worker_count):
    options = {"num_workers": worker_count, "multiprocessing_context": "fork"}
    return DataLoader(
        INPUTS if data_kind == "map-style" else Stream(),
        BATCH_SIZE,
        shuffle=data_kind == "map-style",
        **options if worker_count else {},
    )


def train(data_kind="map-style", on_step=lambda _: None, worker_count=0, **options):
    """Returns the final weights. `on_step` is called with the Elastic within each step."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).double()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    loader = make_loader(data_kind, worker_count)
    with Elastic(model, optimizer, scheduler, **options) as elastic:
        for epoch in elastic.epochs(EPOCH_COUNT):
            if epoch > 0:
                scheduler.step()  # A resumed member runs this again, on state that includes it.
            for inputs in elastic.batches(loader):
                on_step(elastic)
                optimizer.zero_grad()
                (model(inputs) - inputs.sum(1, keepdim=True).sin()).square().mean().backward()
                if elastic.commit():
                    optimizer.step()
    return model.state_dict()


train_reference = functools.cache(train)


class Launcher:
    """Starts jobs that share a checkpoint directory, and coordinates them with the test."""

    def __init__(self, shoal, stack):
        self.shoal = shoal
        self.directory = shoal.home / "checkpoints"
        self._stack = stack

    def start(self, run_options, on_step=lambda _: None, **options):
        def log_step(elastic):
            print(f"step {elastic.progress.step} size {elastic.group.size}")
            on_step(elastic)

        def main():
            weights = train(on_step=log_step, checkpoint_directory=self.directory, **options)
            torch.save(weights, self.shoal.home / f"weights-{os.getpid()}.pt")

        command = self._stack.enter_context(serve_forks(main))
        return self.shoal.start("run", *run_options.split(), "--", *command)

    def list_checkpoints(self):
        return sorted(int(path.name[5:]) for path in self.directory.glob("step-*"))

    def wait_for_checkpoint(self, step):
        wait_until(lambda: step in self.list_checkpoints(), f"the checkpoint of step {step}")

    def is_first_time(self, event):
        """Returns True for only the first call with `event`, in any process."""
        with contextlib.suppress(FileExistsError):
            (self.shoal.home / event).touch(exist_ok=False)
            return True
        return False

    def assert_undisturbed_result(self, job, data_kind="map-style"):
        job.assert_exit()
        results = [torch.load(path) for path in self.shoal.home.glob("weights-*.pt")]
        assert results
        torch.testing.assert_close(results, [train_reference(data_kind)] * len(results))
        assert self.list_checkpoints()[-1] == STEP_COUNT


@pytest.fixture
def launcher(tmp_path):
    with contextlib.ExitStack() as stack:
        shoal = stack.enter_context(contextlib.closing(User(BUILD_DIRECTORY / "bin", tmp_path)))
        yield Launcher(shoal, stack)


def list_steps(job):
    return [int(step) for step in job.wait_for_output(r"step (\d+) size")]


def is_first_attempt_at(elastic, step):
    return elastic.progress.step == step and os.environ["SHOAL_ATTEMPT"] == "0"


def wait_for_signal_at(step):
    """Returns an `on_step` that blocks in `step` until the process has received SIGTERM."""

    def on_step(elastic):
        if is_first_attempt_at(elastic, step):
            handler, received = signal.getsignal(signal.SIGTERM), []
            signal.signal(signal.SIGTERM, lambda *arguments: received.append(arguments))
            print("waiting")
            wait_until(lambda: received, "SIGTERM")
            signal.signal(signal.SIGTERM, handler)
            signal.raise_signal(signal.SIGTERM)

    return on_step


with_each_data_kind = pytest.mark.parametrize("data_kind", ["map-style", "stream"])


@with_each_data_kind
def test_a_terminated_job_saves_and_resumes_at_another_size(launcher, data_kind):
    job = launcher.start("-n 2:3", wait_for_signal_at(7), data_kind=data_kind)
    job.wait_for_output("waiting", 3)
    job.send_signal(signal.SIGTERM)
    job.assert_exit(TERMINATED_STATUS)
    assert launcher.list_checkpoints() == [8]

    job = launcher.start("-n 2", data_kind=data_kind)
    launcher.assert_undisturbed_result(job, data_kind)
    assert min(list_steps(job)) == 8


@with_each_data_kind
def test_a_job_that_loses_all_members_resumes(launcher, data_kind):
    def on_step(elastic):
        if is_first_attempt_at(elastic, 8):
            launcher.wait_for_checkpoint(6)
            elastic.group.barrier()
            kill_self()

    job = launcher.start("-n 2:2 --restarts 1", on_step, data_kind=data_kind, checkpoint_steps=6)
    launcher.assert_undisturbed_result(job, data_kind)
    assert list_steps(job).count(5) == 2 and list_steps(job).count(6) == 4


@with_each_data_kind
def test_checkpoints_continue_when_rank_0_is_killed_and_replaced(launcher, data_kind):
    def on_step(elastic):
        step = elastic.progress.step
        if step in (3, 10) and elastic.group.rank == 0 and launcher.is_first_time(f"kill-{step}"):
            kill_self()

    options = {"data_kind": data_kind, "checkpoint_steps": 5, "checkpoint_keep": None}
    launcher.assert_undisturbed_result(launcher.start("-n 2:2", on_step, **options), data_kind)
    assert launcher.list_checkpoints() == [5, 10, 15, 20]


@with_each_data_kind
def test_scaling_leaves_the_result_unchanged(launcher, data_kind):
    def on_step(elastic):
        step = elastic.progress.step
        if step in (3, 12) and elastic.group.rank == 0:
            launcher.shoal("scale", launcher.shoal.get_directory(), "2" if step == 3 else "3")
        if step == 13 and elastic.group.member == 0:
            kill_self()  # With no restarts, the survivor must wait for the added member.

    job = launcher.start("-n 2:3 --restarts 0", on_step, data_kind=data_kind)
    launcher.assert_undisturbed_result(job, data_kind)


def test_a_job_that_loses_all_members_before_its_first_checkpoint_fails(launcher):
    def on_step(elastic):
        if is_first_attempt_at(elastic, 2):
            kill_self()

    job = launcher.start("-n 1:2 --restarts 50", on_step)
    job.assert_exit(128 + signal.SIGKILL)
    assert "has no checkpoint" in job.out + job.err and "restart 20 of" not in job.err
    assert list_steps(job).count(0) == 2


def test_a_kill_during_a_save_loses_no_checkpoint(launcher):
    def on_step(elastic):
        if is_first_attempt_at(elastic, 7):
            launcher.wait_for_checkpoint(4)
            os.fsync = kill_self  # The files of step 8 are written, and not yet published.
        if is_first_attempt_at(elastic, 8):
            signal.pause()

    job = launcher.start("-n 1:1 --restarts 1", on_step, checkpoint_steps=4)
    launcher.assert_undisturbed_result(job)
    assert "step-4" in job.err
    assert sorted(os.listdir(launcher.directory)) == ["step-12", "step-16", "step-20"]


@pytest.mark.parametrize("rank", [0, 1])
def test_one_terminated_member_leaves_and_no_step_is_repeated(launcher, rank):
    def on_step(elastic):
        if is_first_attempt_at(elastic, 6) and elastic.group.rank == rank:
            signal.raise_signal(signal.SIGTERM)

    job = launcher.start("-n 1:2 --restarts 0", on_step)
    launcher.assert_undisturbed_result(job)
    assert launcher.list_checkpoints() == [7, STEP_COUNT]
    assert sorted(list_steps(job)) == sorted([*range(7), *range(STEP_COUNT)])


def test_one_terminated_member_stops_a_fixed_job(launcher):
    def on_step(elastic):
        if is_first_attempt_at(elastic, 6) and elastic.group.rank == 1:
            signal.raise_signal(signal.SIGTERM)

    launcher.start("-n 2", on_step).assert_exit(TERMINATED_STATUS)
    assert launcher.list_checkpoints() == [7]


def test_a_signal_to_every_process_spares_the_loader_s_workers(launcher):
    def on_step(elastic):
        if is_first_attempt_at(elastic, 6):
            os.killpg(0, signal.SIGUSR1)
        if is_first_attempt_at(elastic, 7):
            os.killpg(0, signal.SIGTERM)

    job = launcher.start("-n 2:2 --restarts 1", on_step, worker_count=1)
    launcher.assert_undisturbed_result(job)
    assert launcher.list_checkpoints() == [7, 8, STEP_COUNT]
    assert "Traceback" not in job.err


def test_a_signal_to_every_process_spares_the_fork_server(launcher):
    def main():
        model = nn.Linear(1, 1)
        loader = DataLoader(range(100), num_workers=1, multiprocessing_context="forkserver")
        elastic = Elastic(
            model,
            torch.optim.SGD(model.parameters()),
            warm_up=lambda: next(iter(loader)),
            checkpoint_directory=launcher.directory,
        )
        # The program's own processes must still end on SIGTERM.
        process = multiprocessing.get_context("forkserver").Process(target=signal.pause)
        process.start()
        wait_until(lambda: process.terminate() or process.exitcode, "the process exits")
        for _ in elastic.batches(loader):
            if elastic.progress.step == 1:
                os.killpg(0, signal.SIGUSR1)
            if elastic.progress.step == 20:
                os.killpg(0, signal.SIGTERM)
            elastic.commit()

    with serve_forks(main) as command:
        job = launcher.shoal.start("run", "-n", "1", "--", *command)
        job.assert_exit(TERMINATED_STATUS)
    assert "Traceback" not in job.err
    assert launcher.list_checkpoints() == [2, 21]


def test_a_spare_warms_up_before_it_replaces_a_member(launcher):
    marker = launcher.shoal.home / "warmed-up-2"

    def warm_up():
        (launcher.shoal.home / f"warmed-up-{os.environ['SHOAL_TASK_INDEX']}").touch()

    def on_step(elastic):
        if elastic.progress.step == 6 and elastic.group.member == 0:
            wait_until(marker.exists, "the spare warms up")
            kill_self()

    job = launcher.start(
        "-n 2:2 --spares 1 --restarts 0", on_step, data_kind="stream", warm_up=warm_up
    )
    launcher.assert_undisturbed_result(job, "stream")


def test_a_member_that_waits_below_the_minimum_size_saves_when_terminated(launcher):
    def on_step(elastic):
        if is_first_attempt_at(elastic, 6) and elastic.group.rank == 0:
            kill_self()
        if is_first_attempt_at(elastic, 6):
            print(f"survivor {os.getpid()}")

    def warm_up():
        if os.environ["SHOAL_ATTEMPT"] != "0":
            print("restarted")
            launcher.wait_for_checkpoint(6)

    job = launcher.start("-n 2:2", on_step, warm_up=warm_up)
    job.wait_for_output("restarted")
    os.kill(int(job.wait_for_output(r"survivor (\d+)")[0]), signal.SIGTERM)
    launcher.assert_undisturbed_result(job)


def test_a_withdrawn_agent_s_members_resume_on_another(launcher):
    shoal = launcher.shoal
    shoal.env["SHOAL_SECRET"] = "a secret that only this test knows, of sufficient length"
    job = launcher.start("-n 1:1 --restarts 0 --listen 127.0.0.1:0 --here 0", wait_for_signal_at(7))
    (address,) = set(job.wait_for_output(r"shoal agent (127\S+)"))
    agent = shoal.start("agent", address, "-n", "1")
    job.wait_for_output("waiting")
    agent.send_signal(signal.SIGTERM)
    launcher.wait_for_checkpoint(8)
    shoal.start("agent", address, "-n", "1")
    launcher.assert_undisturbed_result(job)
    assert list_steps(job) == list(range(STEP_COUNT))


@pytest.mark.parametrize("run", range(RANDOM_RUN_COUNT))
def test_signals_at_random_times_leave_the_result_unchanged(launcher, run):
    def send_signal():
        # The loss of all members needs a checkpoint, and work after the last step is not repeated.
        if 0 < max(launcher.list_checkpoints(), default=0) < STEP_COUNT // 2:
            os.kill(os.getpid(), random.choice([signal.SIGKILL, signal.SIGTERM]))

    def start_timer(*_):
        if random.random() < 0.25:
            threading.Timer(random.uniform(0, 0.05), send_signal).start()

    data_kind = ["stream", "map-style"][run % 2]
    options = {"data_kind": data_kind, "checkpoint_steps": 1, "warm_up": start_timer}
    job = launcher.start(f"-n {1 + run % 3}:3 --restarts 1000", start_timer, **options)
    launcher.assert_undisturbed_result(job, data_kind)
