"""--spares on real processes. tests/driver/test_spares.c covers the policy's cases."""

import json
import os
import signal
import sys
from typing import Any

import pytest
from launch.jobs import Process, User, assert_counter_totals, wait_for_spare
from polling import wait_until

COUNTER = "exec launch_counter end"

# The first members wait to be killed.
RESUMING_PROGRAM = """
import shoal, signal
with shoal.Group() as group:
    group.set_resumable(True)
    group.sync()
    print(f"must_resume={group.must_resume}")
    if not group.must_resume:
        signal.pause()
    print("finished with", len(group.barrier().members))
"""


def start_python(shoal: User, size_option: str, program: str, **options: Any) -> Process:
    environment = {"PYTHONPATH": str(shoal.bin_dir.parent / "python")}
    command = ["run", size_option, "--spares=1", "--", sys.executable, "-c", program]
    return shoal.start(*command, env=environment, **options)


def read_events(shoal: User) -> list[dict[str, Any]]:
    lines = (shoal.get_directory() / "events.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def wait_for_admission(shoal: User, task_index: int) -> None:
    wait_until(lambda: "rank" in shoal.get_status()["tasks"][task_index], "the spare to join")


def finish_counter(shoal: User, job: Process, member_count: int) -> None:
    (shoal.home / "end").touch()
    assert_counter_totals(job.assert_exit(0), member_count)


def test_spare_replaces_each_lost_member_and_is_replenished(shoal: User) -> None:
    job = shoal.start_script("-n 1:3 --spares 1", COUNTER)
    job.wait_for_output("size 3", 3)
    spare_index = 3
    for victim_index in 0, 3, 1:
        assert wait_for_spare(shoal)["index"] == spare_index
        os.kill(shoal.get_status()["tasks"][victim_index]["pid"], signal.SIGKILL)
        wait_for_admission(shoal, spare_index)
        spare_index = victim_index
    wait_for_spare(shoal)
    table = shoal("status").out
    assert "spares: 1 of 1 ready" in table
    assert "spare" in next(line for line in table.splitlines() if line.startswith("worker 1"))
    finish_counter(shoal, job, 3)

    events = read_events(shoal)
    assert [event["index"] for event in events if event["event"] == "spare_promoted"] == [3, 0, 3]
    assert max(event["size"] for event in events if event["event"] == "view") == 3
    assert sum(event["event"] == "spare_ready" for event in events) == 4


def test_scaling_keeps_the_spare(shoal: User) -> None:
    job = shoal.start_script("-n 1:3 --spares 1", COUNTER)
    job.wait_for_output("size 3", 3)
    spare_pid = wait_for_spare(shoal)["pid"]
    shoal("scale", "sh", "2")
    job.wait_for_output("size 2", 2)
    assert wait_for_spare(shoal)["pid"] == spare_pid
    shoal("scale", "sh", "3")
    job.wait_for_output(r"worker 3\] size 3")
    assert wait_for_spare(shoal)["index"] == 2
    finish_counter(shoal, job, 3)


def test_spare_on_another_agent_replaces_a_lost_agent(shoal: User) -> None:
    job = shoal.start_script("-n 2:2 --spares 1 --listen 127.0.0.1 --secret-file key", COUNTER)
    command = ["agent", job.wait_for_output(r"shoal agent (\S+)")[0], "--secret-file=key"]
    first_agent = shoal.start(*command, "-n1")
    job.wait_for_output("offers 1 slot")
    shoal.start(*command, "-n2")
    job.wait_for_output("size 2", 2)
    wait_for_spare(shoal)
    first_agent.send_signal(signal.SIGKILL)
    job.wait_for_output(r"worker 2\] size 2")
    job.wait_for_output("waiting for slots: 1 for spares")
    shoal.start(*command, "-n1")
    assert wait_for_spare(shoal)["index"] == 0
    finish_counter(shoal, job, 2)


def test_spare_has_its_own_gpu_and_is_not_in_the_sizes(shoal: User) -> None:
    script = f"echo $CUDA_VISIBLE_DEVICES $WORLD_SIZE $SHOAL_SIZE_MAX; {COUNTER}"
    options = "-n 1:2 --spares 1 --gpus 1"
    job = shoal.start_script(options, script, env={"CUDA_VISIBLE_DEVICES": "4,5"})
    assert "needs 3 GPUs" in job.assert_exit(2).err
    job = shoal.start_script(options, script, env={"CUDA_VISIBLE_DEVICES": "4,5,6"})
    lines = job.wait_for_output(r"\d\] \d \d \d", 3)
    assert sorted(lines) == ["0] 4 2 2", "1] 5 2 2", "2] 6 3 2"]
    finish_counter(shoal, job, 2)


def test_forwarded_signal_skips_spares(shoal: User) -> None:
    script = f"""[ $RANK = 1 ] && {COUNTER}
        trap 'echo signalled' USR1; launch_counter end & until wait $!; do :; done"""
    job = shoal.start_script("-n 1:1 --spares 1", script)
    job.wait_for_output("size 1")
    wait_for_spare(shoal)
    job.send_signal(signal.SIGUSR1)
    job.wait_for_output("signalled")
    finish_counter(shoal, job, 1)
    assert "SIGUSR1" not in job.err


def test_losing_every_member_fails_the_job_despite_a_spare(shoal: User) -> None:
    job = shoal.start_script("-n 1:1 --spares 1 --restarts 0", COUNTER)
    job.wait_for_output("size 1")
    wait_for_spare(shoal)
    os.kill(shoal.get_status()["tasks"][0]["pid"], signal.SIGKILL)
    assert "data loss" in job.assert_exit(137).err
    assert job.lines == ["[worker 0] size 1"]


def test_spare_takes_part_in_resuming_after_every_member_is_lost(shoal: User) -> None:
    job = start_python(shoal, "-n2:2", RESUMING_PROGRAM)
    job.wait_for_output("must_resume=False", 2)
    wait_for_spare(shoal)
    for task in shoal.get_status()["tasks"][:2]:
        os.kill(task["pid"], signal.SIGKILL)
    job.assert_exit(0)
    assert "[worker 2] must_resume=True" in job.lines
    assert job.out.count("finished with 2") == 2


def test_unused_python_spare_exits_silently(shoal: User) -> None:
    program = "import shoal, sys; group = shoal.Group(); print('open'); sys.stdin.read()"
    reader, writer = os.pipe()
    job = start_python(shoal, "-n1:1", program, stdin=reader)
    os.close(reader)
    job.wait_for_output("open$")
    wait_for_spare(shoal)
    os.close(writer)
    assert job.assert_exit(0).lines == ["[worker 0] open"]
    assert "worker 1" not in job.err
    spare = shoal.get_status()["tasks"][1]
    assert (spare["state"], spare["spare"], spare["exit_status"]) == ("stopped", True, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-n 2 --spares 1", "--spares needs an elastic job"),
        ("-n 1:2 --spares -1", "--spares"),
        ("-n 1:2 --spares 4294967295", "exceed the limit"),
    ],
)
def test_invalid_spares_are_usage_errors(shoal: User, options: str, message: str) -> None:
    assert message in shoal.start_script(options, "true").assert_exit(2).err
