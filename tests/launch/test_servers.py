"""--serve tasks, the evaluator and `shoal up`."""

import json
import os
import signal
import socket
import sys
from pathlib import Path
from typing import Any

from launch.jobs import IDLE_SCRIPT, User
from polling import wait_until


def is_listening(address: str) -> bool:
    host, port = address.rsplit(":", 1)
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


def test_servers_are_stopped_when_the_program_exits(shoal: User) -> None:
    job = shoal.start_script("--serve worker=1 --serve ps=2 --engine native", "echo $SHOAL_ROLE")
    assert job.assert_exit(0).lines == ["[chief 0] chief"]
    assert not shoal.list_processes()


def test_server_restarts_on_same_address_until_restart_limit(shoal: User) -> None:
    job = shoal.start_script("--serve ps=1", IDLE_SCRIPT)
    job.wait_for_output("up$")
    addresses = set()

    def find_running_server(attempt: int) -> dict[str, Any] | None:
        task = next(task for task in shoal.get_status()["tasks"] if task["role"] == "ps")
        is_up = task["attempt"] == attempt and "pid" in task and is_listening(task["address"])
        return task if is_up else None

    for attempt in range(4):
        server = wait_until(lambda attempt=attempt: find_running_server(attempt), "the server")
        addresses.add(server["address"])
        os.kill(server["pid"], signal.SIGKILL)
    assert job.assert_exit(137).lines == ["[worker 0] up"]
    assert len(addresses) == 1


def test_servers_keep_running_until_the_evaluator_exits(shoal: User) -> None:
    script = """[ $SHOAL_ROLE = worker ] && exit
        until shoal status | grep -q 'worker 0 *completed'; do sleep 0.05; done
        shoal status | grep 'ps 0'"""
    job = shoal.start_script("-n 1 --role evaluator=1 --serve ps=1", script)
    assert "running" in job.assert_exit(0).out


def test_job_ends_when_the_evaluator_times_out(shoal: User) -> None:
    script = "[ $SHOAL_ROLE = worker ] || exec sleep 1000"
    assert (
        "evaluator"
        in shoal.start_script("-n1 --role evaluator=1 --timeout 200ms", script).assert_exit(0).err
    )


def test_up_returns_listening_servers_and_stop_terminates_them(shoal: User) -> None:
    options = ["--engine=native", "--allow=localhost"]
    printed = json.loads(shoal("up", "--serve=worker=2", "--serve=ps=1", *options).out)
    cluster = printed["cluster"]
    assert {role: len(tasks) for role, tasks in cluster.items()} == {"worker": 2, "ps": 1}
    assert all(map(is_listening, cluster["worker"] + cluster["ps"]))
    shoal("stop", printed["job"])
    assert not any(map(is_listening, cluster["worker"] + cluster["ps"]))
    shoal.wait_for_no_processes()


def test_up_reports_the_server_error(shoal: User) -> None:
    engine = ["--engine=tensorflow", "--libtensorflow=/no/such/path"]
    up = shoal("up", "--serve=ps=1", *engine, "--restarts=0", status=1)
    assert "/no/such/path" in up.err
    assert up.out == ""


def test_up_detects_delayed_engine_failure(shoal: User) -> None:
    (shoal.home / "python").write_text("#!/bin/sh\nsleep 0.5; kill -KILL $PPID\n")
    (shoal.home / "python").chmod(0o755)
    options = ["--engine=tensorflow", "--env=SHOAL_PYTHON=./python", "--restarts=0"]
    assert shoal("up", "--serve=ps=1", *options, status=1).out == ""


def test_servers_get_the_program_interpreter_in_shoal_python(shoal: User) -> None:
    job = shoal.start("run", "--serve=ps=1", sys.executable, "-c", "import time; time.sleep(1000)")
    job.wait_for_output("job ")

    def server_has_variable() -> bool:
        pids = [task.get("pid") for task in shoal.get_status()["tasks"] if task["role"] == "ps"]
        entry = f"SHOAL_PYTHON={sys.executable}\0".encode()
        return any(pid and entry in Path(f"/proc/{pid}/environ").read_bytes() for pid in pids)

    wait_until(server_has_variable, "SHOAL_PYTHON")
