"""Starts, observes and stops a training run under each launcher."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

HERE = Path(__file__).resolve().parent
WORKER_COUNT = 4
WARM_UP_STEPS = 3
RESTARTS_MAX = 1000
START_TIMEOUT_SECONDS = 300
POLL_SECONDS = 0.2

type Event = dict[str, Any]


class RunError(Exception):
    """A run has exited, or did not make progress in time."""


def read_events(path: Path, name: str) -> list[Event]:
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    events = [json.loads(line) for line in lines if line.endswith("\n")]
    return [event for event in events if event["event"] == name]


class Run:
    """Trains until it is closed. Each subclass starts its processes in `start`."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir()
        self.directory = directory
        self._processes: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> Self:
        try:
            self.start()
            self.wait_until(self.is_warm, "the first steps")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_exception: object) -> None:
        for process in self._processes:
            process.terminate()
        for process in self._processes:
            process.wait()

    def start(self) -> None:
        raise NotImplementedError

    def spawn(self, *command: object) -> subprocess.Popen[bytes]:
        environment = os.environ | {
            "BENCH_LOG": str(self.directory / "log.jsonl"),
            "XDG_STATE_HOME": str(self.directory),
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
        }
        with open(self.directory / "output", "ab") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            self._processes.append(subprocess.Popen(map(str, command), env=environment, **streams))
        return self._processes[-1]

    def get_events(self, name: str) -> list[Event]:
        return read_events(self.directory / "log.jsonl", name)

    def is_warm(self) -> bool:
        ranks = [event["rank"] for event in self.get_events("step")]
        return all(ranks.count(rank) >= WARM_UP_STEPS for rank in range(WORKER_COUNT))

    def wait_until(self, condition: Callable[[], bool], description: str) -> None:
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while not condition():
            has_exited = any(process.poll() is not None for process in self._processes)
            if has_exited or time.monotonic() > deadline:
                output = (self.directory / "output").read_text()[-4000:]
                raise RunError(f"{type(self).__name__} did not reach {description}:\n{output}")
            time.sleep(POLL_SECONDS)

    def kill_worker(self, rank: int) -> None:
        """Kills the process that last finished a step with `rank`, once one that is alive has."""

        def try_kill() -> bool:
            steps = [event for event in self.get_events("step") if event["rank"] == rank]
            try:
                os.kill(steps[-1]["pid"], signal.SIGKILL)
            except ProcessLookupError:
                return False
            return True

        self.wait_until(try_kill, f"a step of rank {rank}")


class ShoalRun(Run):
    def __init__(self, directory: Path, shoal_path: Path) -> None:
        super().__init__(directory)
        self._shoal_path = shoal_path

    def start(self) -> None:
        self.spawn(
            *(self._shoal_path, "run", f"-n2:{WORKER_COUNT}", "--spares=1"),
            *(f"--restarts={RESTARTS_MAX}", "--dir", self.directory / "job"),
            *("--", sys.executable, HERE / "train_shoal.py"),
        )

    def get_job_events(self, name: str) -> list[Event]:
        return read_events(self.directory / "job" / "events.jsonl", name)

    def count_ready_spares(self) -> int:
        status = json.loads((self.directory / "job" / "status.json").read_text())
        return status["roles"][0]["spares_ready"]

    def is_warm(self) -> bool:
        return super().is_warm() and self.count_ready_spares() > 0


class TorchrunRun(Run):
    def __init__(self, directory: Path, interval_steps: int = sys.maxsize) -> None:
        super().__init__(directory)
        self._interval_steps = interval_steps

    def start(self) -> None:
        self.spawn(
            *(sys.executable, "-m", "torch.distributed.run", "--standalone"),
            *("--local-addr=127.0.0.1", f"--nproc-per-node={WORKER_COUNT}"),
            *(f"--max-restarts={RESTARTS_MAX}", "--monitor-interval=0.05"),
            *(HERE / "train_ddp.py", self.directory / "checkpoint.pt", self._interval_steps),
        )


class TorchftRun(Run):
    """torchft leaves restarts to a scheduler, so this restarts a killed replica immediately."""

    def __init__(self, directory: Path, python_path: Path) -> None:
        super().__init__(directory)
        self._python_path = python_path
        self._replicas: dict[int, subprocess.Popen[bytes]] = {}
        with socket.create_server(("127.0.0.1", 0)) as reservation:
            self._address = f"127.0.0.1:{reservation.getsockname()[1]}"

    def start(self) -> None:
        self.spawn(
            *(self._python_path.with_name("torchft_lighthouse"), "--bind", self._address),
            *("--min_replicas=1", "--quorum_tick_ms=20", "--heartbeat_timeout_ms=1000"),
        )
        for rank in range(WORKER_COUNT):
            self._start_replica(rank)

    def _start_replica(self, rank: int) -> None:
        script = HERE / "train_torchft.py"
        self._replicas[rank] = self.spawn(
            self._python_path, script, f"http://{self._address}", rank
        )

    def kill_worker(self, rank: int) -> None:
        replica = self._replicas[rank]
        replica.kill()
        replica.wait()
        self._processes.remove(replica)
        self._start_replica(rank)
