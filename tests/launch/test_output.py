"""Tasks' output, on the console and in the logs."""

import os
import pty
import re
import signal
import subprocess
from pathlib import Path

import pytest
from launch.jobs import User
from polling import wait_until


def test_merged_lines_are_complete_and_ordered(shoal: User) -> None:
    script = "seq -f $RANK-%g 20000; head -c 200000 /dev/zero | tr '\\0' $RANK; printf end >&2"
    job = shoal.start_script("-n 3", script).assert_exit(0)
    lines = job.out.splitlines()
    assert len(lines) == 3 * 20001
    for rank in "012":
        prefix = f"[worker {rank}] "
        task_lines = [line.removeprefix(prefix) for line in lines if line.startswith(prefix)]
        assert task_lines == [f"{rank}-{i + 1}" for i in range(20000)] + [rank * 200000]
        assert f"{prefix}end\n" in job.err


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"\r20%%\r60%%", r"\[worker 0\] 60%\Z"),
        (r"20%%\r60%%\r", r"\[worker 0\] 60%\n\Z"),
        ("Continue? ", r"\[worker 0\] Continue\? \Z"),
    ],
)
def test_unterminated_line_is_displayed_while_the_task_runs(
    shoal: User, text: str, expected: str
) -> None:
    job = shoal.start_script("", f"printf '{text}'; sleep 1000")
    wait_until(lambda: list(shoal.home.glob("state/shoal/*/logs/worker*")), "the log")
    follower = shoal.start("logs", "-f", "sh", "worker")
    wait_until(lambda: re.search(expected, job.out), "the line")
    wait_until(lambda: re.search(expected, follower.out), "the line in the followed log")


def test_log_preserves_binary_output(shoal: User) -> None:
    data = bytes(range(256)) * 1000
    (shoal.home / "data").write_bytes(data)
    shoal("run", "--dir=job", "cat", "data")
    assert (shoal.home / "job/logs/worker-0.0.stdout").read_bytes() == data


def test_log_rotation_keeps_newest_output_within_limit(shoal: User) -> None:
    shoal("run", "--dir=job", "--log-limit=64K", "seq", "100000")
    size = sum(log.stat().st_size for log in shoal.home.glob("job/logs/worker*"))
    assert 32 * 1024 <= size <= 64 * 1024
    kept = shoal("logs", "--no-prefix", "job").out
    assert len(kept) == size
    assert "".join(f"{i + 1}\n" for i in range(100000)).endswith(kept)


@pytest.mark.parametrize("source", ["yes $(seq -s. 30)", "cat /dev/zero"])
def test_memory_is_bounded_under_heavy_output(shoal: User, source: str) -> None:
    script = f"{source} | head -c 200M; touch done; sleep 1000"
    job = shoal.start_script("--log-limit 1M", script, stdout=subprocess.DEVNULL)
    wait_until((shoal.home / "done").exists, "the output to end")
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{job.popen.pid}/status").read_text())
    assert "asan" in str(shoal.bin_dir) or int(peak[1]) < 20_000


def test_stalled_reader_blocks_the_task_but_not_the_driver(shoal: User) -> None:
    job = shoal.start("run", "--dir=job", "yes", stdout=subprocess.PIPE)
    log = shoal.home / "job/logs/worker-0.0.stdout"
    wait_until(lambda: log.exists() and log.stat().st_size > 100_000, "the console to fill")
    assert shoal.get_status()["state"] == "running"
    job.send_signal(signal.SIGTERM)
    job.assert_exit(143)
    assert log.stat().st_size < 2_000_000


def test_slow_reader_receives_all_output(shoal: User) -> None:
    job = shoal.start("run", "--no-prefix", "seq", "1000000", stdout=subprocess.PIPE)
    assert job.popen.communicate()[0].split() == [b"%d" % (i + 1) for i in range(1000000)]


def test_job_fails_on_broken_pipe(shoal: User) -> None:
    job = shoal.start("run", "yes", stdout=subprocess.PIPE)
    job.popen.stdout.close()
    assert "Broken pipe" in job.assert_exit(1).err


def test_job_continues_when_stdout_device_is_full(shoal: User) -> None:
    with open("/dev/full", "w") as full:
        shoal("run", "echo", "kept", stdout=full)
    assert "kept" in shoal("logs").out


@pytest.mark.parametrize("no_color", ["", "1"])
def test_color_requires_a_terminal_and_respects_no_color(shoal: User, no_color: str) -> None:
    env = {"NO_COLOR": no_color, "TERM": "xterm"}
    for command in ["run", "echo", "hello"], ["status"], ["list"], ["logs"]:
        master_fd, slave_fd = pty.openpty()
        shoal(*command, stdout=slave_fd, env=env)
        assert (b"\033[" in os.read(master_fd, 4096)) == (not no_color)
        os.close(master_fd)
        os.close(slave_fd)
        assert "\033" not in shoal(*command, env=env).out
