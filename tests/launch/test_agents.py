"""Jobs with --listen, with all agents on loopback. tests/hosts uses network namespaces."""

import json
import signal
import socket
import subprocess

import pytest
from launch.jobs import IDLE_SCRIPT, Process, User, assert_counter_totals
from polling import wait_until

SECRET = {"SHOAL_SECRET": "known beforehand"}


def start_driver(
    shoal: User, options: str, script: str, host: str = "127.0.0.1"
) -> tuple[Process, str]:
    job = shoal.start_script(f"--listen {host} {options}", script, env=SECRET)
    return job, job.wait_for_output(r"shoal agent '?([^ ']+)'? -n K")[0]


def start_agent(shoal: User, address: str, count: int = 1, *options: str) -> Process:
    return shoal.start("agent", address, f"-n{count}", *options, env=SECRET)


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]"])
def test_printed_agent_command_joins_the_job(shoal: User, host: str) -> None:
    script = 'echo $GROUP_RANK $LOCAL_WORLD_SIZE $WORLD_SIZE; printf "$PWD" >&2'
    job = shoal.start("run", "-n3", "--listen", host, "--dir", "it's $here", "sh", "-c", script)
    line = job.wait_for_output("shoal agent .*")[0]
    first = shoal.spawn("sh", "-c", line.replace("-n K", "-n 2"), cwd="/")
    job.wait_for_output("worker has 2 of 3")
    shoal.spawn("sh", "-c", line.replace("-n K", "-n 1")).assert_exit(0)
    first.assert_exit(0)
    assert job.assert_exit(0).lines == ["[worker 0] 0 2 3", "[worker 1] 0 2 3", "[worker 2] 1 1 3"]
    assert f"[worker 0] {shoal.home}\n" in job.err
    assert shoal("logs", "sh", "2").out.startswith("[worker 2] 1 1 3\n")


def test_agent_can_start_before_the_driver(shoal: User) -> None:
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reservation.getsockname()[1]}"
        early_agent = start_agent(shoal, address, 1, "--dir=copy")
        shoal("run", "-n2", "--here=1", "--listen", address, "echo", "hello", env=SECRET)
    early_agent.assert_exit(0)
    assert [log.read_text() for log in (shoal.home / "copy").iterdir()] == ["hello\n"]


@pytest.mark.parametrize("template", [b"%s", b"%s\r\n", b"\xef\xbb\xbf%s\n", b"\n  %s \n\n"])
def test_secret_file_may_have_bom_crlf_and_whitespace(shoal: User, template: bytes) -> None:
    job, address = start_driver(shoal, "", "true")
    piped = shoal.start("agent", address, "--secret-file=-", stdin=subprocess.PIPE)
    piped.popen.communicate(template % SECRET["SHOAL_SECRET"].encode())
    job.assert_exit(0)


def test_missing_secret_file_is_created(shoal: User) -> None:
    job = shoal.start("run", "--listen=127.0.0.1", "--secret-file=key", "true")
    shoal("agent", job.wait_for_output(r"agent (\S+)")[0], "--secret-file=key")
    job.assert_exit(0)
    assert (shoal.home / "key").stat().st_mode & 0o077 == 0


def test_agent_with_wrong_secret_is_rejected(shoal: User) -> None:
    job, address = start_driver(shoal, "", "echo ran")
    assert "secret" in shoal("agent", address, env={"SHOAL_SECRET": "other"}, status=1).err
    assert "contains no secret" in shoal("agent", address, env={"SHOAL_SECRET": " "}, status=1).err
    assert job.out == ""
    start_agent(shoal, address).assert_exit(0)
    job.assert_exit(0)


def test_start_timeout_reports_missing_slots(shoal: User) -> None:
    job, _ = start_driver(shoal, "-n 3 --here 2 --start-timeout 1s", "echo ran")
    assert "worker has 2 of 3" in job.assert_exit(1).err
    assert job.out == ""


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_agent_loss_does_not_count_as_a_restart(shoal: User, signal_number: int) -> None:
    job, address = start_driver(shoal, "-n 1:2 --restarts 0 --here 1", "exec launch_counter end")
    departing_agent = start_agent(shoal, address)
    job.wait_for_output("size 2", 2)
    departing_agent.send_signal(signal_number)
    wait_until(lambda: shoal.get_status()["size"] == 1, "the group to shrink")
    start_agent(shoal, address)
    job.wait_for_output("size 2", 4)
    (shoal.home / "end").touch()
    assert_counter_totals(job.assert_exit(0), 2)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_agent_stops_tasks_and_reports_driver_loss(shoal: User, signal_number: int) -> None:
    job, address = start_driver(
        shoal, "--heartbeat-timeout 2s --driver-timeout 0", f"setsid sleep 1000 & {IDLE_SCRIPT}"
    )
    orphan = start_agent(shoal, address)
    job.wait_for_output("up$")
    job.send_signal(signal_number)
    assert f"losing the driver at {address}" in orphan.assert_exit(1).err
    assert set(shoal.list_processes()) <= {job.popen.pid}


def test_stalled_reader_applies_backpressure_to_remote_agent(shoal: User) -> None:
    options = "--listen 127.0.0.1 --dir job --no-prefix"
    job = shoal.start_script(options, "seq 3000000", env=SECRET, stdout=subprocess.PIPE)
    log = shoal.home / "job/logs/worker-0.0.stdout"
    wait_until(lambda: (shoal.home / "job/logs/shoal.log").exists(), "the driver")
    start_agent(shoal, json.loads((shoal.home / "job/job.json").read_text())["driver"])
    wait_until(lambda: log.exists() and log.stat().st_size > 1_000_000, "the console to fill")
    assert shoal.get_status()["state"] == "running"
    assert log.stat().st_size < 10_000_000
    assert job.popen.communicate()[0] == subprocess.check_output(["seq", "3000000"])
