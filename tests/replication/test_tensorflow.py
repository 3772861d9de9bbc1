"""Unmodified TensorFlow, while its replicated ps tasks are killed."""

import collections
import os
import re
import signal
import sys
from pathlib import Path

from polling import wait_until
from task_servers import QUIET_TENSORFLOW

ROOT = Path(__file__).resolve().parents[2]


def test_every_kind_of_state_survives(start_job, tmp_path):
    program = sys.executable, Path(__file__).with_name("tensorflow_state.py")
    job = start_job(2, "--serve=worker=1", program=program, env=QUIET_TENSORFLOW)
    for number, killed in enumerate([(0,), (0,), (0, 1)]):
        job.process.wait_for_output(f"waiting {number}")
        job.kill(*killed)
        job.wait_until_replicated()
        (tmp_path / f"continue-{number}").touch()
    job.process.assert_exit()
    assert "random sequence was lost in a failover" in job.process.out
    assert "both copies are lost" in job.process.out


def signal_process_groups(pids, signal_number):
    for pid in pids:
        os.killpg(os.getpgid(pid), signal_number)


def wait_until_blocked(pid):
    """Waits until the main thread of `pid` has been asleep for 100 consecutive polls."""
    samples = collections.deque(maxlen=100)

    def is_blocked():
        status = Path(f"/proc/{pid}/task/{pid}/status").read_text()
        samples.append(tuple(re.findall(r"(?:State|ctxt_switches):\s+(\w+)", status)))
        return len(samples) == samples.maxlen and len(set(samples)) == 1 and samples[0][0] == "S"

    wait_until(is_blocked, f"process {pid} to block")


def test_the_keras_example_trains_through_kills(start_job):
    program = sys.executable, ROOT / "examples" / "keras_embedding.py"
    job = start_job(2, "--serve=worker=2", program=program, env=QUIET_TENSORFLOW)
    job.process.wait_for_output("serving /job:worker", 2)
    tasks = job.get_status()["tasks"]
    chief_pid, *worker_pids = (task["pid"] for task in tasks if task["role"] != "ps")
    for epoch in [1, 2]:
        job.process.wait_for_output(f"Epoch {epoch}/3")
        # TensorFlow does not retry the coordinator's own calls, so the kills come while the
        # coordinator waits for steps.
        signal_process_groups(worker_pids, signal.SIGSTOP)
        wait_until_blocked(chief_pid)
        for index in [0, 1]:
            job.kill(index)
            job.wait_until_replicated()
        signal_process_groups(worker_pids, signal.SIGCONT)
    job.process.assert_exit()
    assert job.process.err.count("now serves the shard") == 4
    assert float(re.findall(r"accuracy: ([\d.]+)", job.process.out)[-1]) > 0.9
