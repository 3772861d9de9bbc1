"""TensorFlow training across server restarts, and on servers started by `shoal up`."""

import concurrent.futures
import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

from polling import wait_until
from task_servers import QUIET_TENSORFLOW, TaskServer, is_listening, make_cluster


@contextlib.contextmanager
def start_coordinator(cluster, directory):
    """Yields a function that sends commands to the coordinator, and returns the last reply."""

    def send_commands(*lines):
        for line in lines:
            print(line, file=process.stdin, flush=True)
            reply = json.loads(process.stdout.readline())
        return reply

    with subprocess.Popen(
        [
            sys.executable,
            Path(__file__).with_name("counting_coordinator.py"),
            json.dumps(cluster),
            directory,
        ],
        env=os.environ | QUIET_TENSORFLOW,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield send_commands
        finally:
            process.kill()


@contextlib.contextmanager
def start_cluster(ps_kind, worker_count, bin_dir, directory):
    cluster = make_cluster(ps=1, worker=worker_count)
    tasks = [(ps_kind, "ps", 0), *(("shoal", "worker", i) for i in range(worker_count))]
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(
                TaskServer(kind, cluster, job, index, bin_dir=bin_dir, cwd=directory)
            )
            for kind, job, index in tasks
        ]
        yield cluster, *servers


def test_no_update_is_lost_and_a_killed_worker_is_replaced(bin_dir, tmp_path):
    with (
        start_cluster("shoal", 2, bin_dir, tmp_path) as (cluster, _, first, second),
        start_coordinator(cluster, tmp_path) as send_commands,
    ):
        assert send_commands("schedule 300", "join") == [300]

        send_commands("schedule 200")
        first.kill()
        first.start()
        counts = send_commands("join")
        assert (
            500 <= min(counts) <= max(counts) <= 501
        )  # The interrupted step may be applied twice.

        # Restart the other worker too, so that only replacement workers run the next steps.
        second.kill()
        second.start()
        assert send_commands("schedule 20", "join") == [count + 20 for count in counts]


def restart_ps(kind, bin_dir, directory):
    """Kills and restarts the ps, and returns the errors that the coordinator reports."""
    directory.mkdir()
    with start_cluster(kind, 1, bin_dir, directory) as (cluster, ps, _):
        with start_coordinator(cluster, directory) as send_commands:
            send_commands("schedule 5", "join", "save", "schedule 2", "join")
            ps.kill()
            errors = [send_commands("schedule 1", "join")]
            ps.start()
            ps.wait_until_ready()
            # A failed gRPC channel backs off before it reconnects.
            wait_until(
                lambda: send_commands("schedule 1", "join") != errors[0],
                "the coordinator reports a different error",
                timeout_seconds=180,
            )
            errors.append(send_commands("schedule 1", "join"))
        if kind == "shoal":
            with start_coordinator(cluster, directory) as send_commands:
                assert send_commands("schedule 3", "join") == [8]
    return errors


def test_restarted_ps_gives_stock_errors_and_training_resumes(bin_dir, tmp_path):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        shoal_errors, stock_errors = pool.map(
            lambda k: restart_ps(k, bin_dir, tmp_path / k), ["shoal", "stock"]
        )
    assert shoal_errors == stock_errors == ["UnavailableError", "AbortedError"]


def test_a_separate_client_trains_on_the_servers_of_shoal_up(bin_dir, tmp_path):
    shoal = bin_dir / "shoal"
    up = [shoal, "up", "--serve", "worker=1", "--serve", "ps=2"]
    started = json.loads(subprocess.check_output(up, cwd=tmp_path))
    try:
        with start_coordinator(started["cluster"], tmp_path) as send_commands:
            assert send_commands("schedule 10", "join") == [10]
        status = json.loads(subprocess.check_output([shoal, "status", "--json", started["job"]]))
    finally:
        subprocess.run([shoal, "stop", started["job"]], check=True)
    assert len(status["tasks"]) == 3
    for task in status["tasks"]:
        assert not is_listening(task["address"])
        assert not Path(f"/proc/{task['pid']}").exists()
