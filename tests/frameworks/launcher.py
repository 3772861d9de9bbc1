"""Runs a framework's program under `shoal run`, with tasks that are forks of the test."""

import contextlib
import functools
import os
import signal
import tempfile
from pathlib import Path

import torch
from launch.jobs import User
from python_jobs import BUILD_DIRECTORY
from pytorch.fork_server import serve_forks
from pytorch.forks import Fork

TERMINATED_STATUS = 128 + signal.SIGTERM


def kill_self(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def is_first_attempt():
    return os.environ["SHOAL_ATTEMPT"] == "0"


class Launcher:
    """Starts jobs that share an output directory."""

    def __init__(self, home):
        self._stack = contextlib.ExitStack()
        self.shoal = self._stack.enter_context(
            contextlib.closing(User(BUILD_DIRECTORY / "bin", home))
        )
        self.output_directory = home / "output"

    def close(self):
        self._stack.close()

    def start_function(self, run_options, function):
        def main():
            torch.save(function(), self.shoal.home / f"result-{os.getpid()}.pt")

        command = self._stack.enter_context(serve_forks(main))
        return self.shoal.start("run", *run_options.split(), "--", *command)

    def start(self, run_options, program, on_event=lambda *_: None, **options):
        """`on_event` is called with the event's name, the number of steps applied, and the rank."""

        def log_event(name, step, rank):
            print(f"event {name} {step} on rank {rank}")
            on_event(name, step, rank)

        train = functools.partial(program.train, self.output_directory, log_event, **options)
        return self.start_function(run_options, train)

    def get_results(self, job):
        """Asserts that `job` succeeds, and returns the result of each member that finished."""
        job.assert_exit()
        paths = list(self.shoal.home.glob("result-*.pt"))
        assert paths
        results = [torch.load(path, weights_only=False) for path in paths]
        for path in paths:
            path.unlink()
        return results

    def is_first_time(self, *event):
        """Returns True for only the first call with `event`, in any process."""
        with contextlib.suppress(FileExistsError):
            (self.shoal.home / "-".join(map(str, event))).touch(exist_ok=False)
            return True
        return False

    def make_killer(self, *events):
        """Returns an `on_event` that kills a member once at each (name, step, rank)."""

        def on_event(*event):
            if event in events and self.is_first_time(*event):
                kill_self()

        return on_event


def list_steps(job):
    return [int(step) for step in job.wait_for_output(r"event step (\d+) on")]


@functools.cache
def train_undisturbed(program, **options):
    with (
        tempfile.TemporaryDirectory() as home,
        contextlib.closing(Launcher(Path(home))) as launcher,
    ):
        return launcher.get_results(launcher.start("-n 3:3 --restarts 0", program, **options))[0]


def train_alone(program, output_directory, **options):
    """Trains in one process, outside any job."""
    return Fork(lambda: program.train(output_directory, lambda *_: None, **options)).get_result()


def assert_same_results(results, expected, tolerance=1e-5):
    for result in results:
        torch.testing.assert_close(result, expected, rtol=tolerance, atol=tolerance)
