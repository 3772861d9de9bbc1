"""--gpus gives each task its own devices. CUDA_VISIBLE_DEVICES lists fake ones."""

import os
import signal
from pathlib import Path

import pytest
from launch.jobs import IDLE_SCRIPT, Process, User
from polling import wait_until

PRINT_GPUS = 'echo "gpus=$CUDA_VISIBLE_DEVICES"'


def list_devices(devices: str) -> dict[str, str]:
    return {"CUDA_VISIBLE_DEVICES": devices}


def wait_for_gpus(shoal: User, task_count: int) -> dict[str, str]:
    """Returns each task's devices by its name, and asserts that the status agrees with /proc."""

    def read_gpus() -> dict[str, str]:
        gpus = {}
        for task in shoal.get_status()["tasks"]:
            if task["state"] == "running" and "pid" in task:
                expected = f"CUDA_VISIBLE_DEVICES={task.get('gpus', '')}".encode()
                if expected in Path(f"/proc/{task['pid']}/environ").read_bytes().split(b"\0"):
                    gpus[f"{task['role']} {task['index']}"] = task.get("gpus", "")
        return gpus if len(gpus) == task_count else {}

    return wait_until(read_gpus, "the tasks' devices")


def start_agent(shoal: User, job: Process, slot_count: int, devices: str) -> Process:
    address = job.wait_for_output(r"shoal agent (\S+)")[0]
    options = [f"-n{slot_count}", "--secret-file=secret"]
    return shoal.start("agent", address, *options, env=list_devices(devices))


def stop_job(job: Process) -> None:
    job.send_signal(signal.SIGTERM)
    job.assert_exit(143)


def test_every_role_gets_its_own_inherited_devices(shoal: User) -> None:
    options = "-n 2 --role evaluator=1 --serve ps=1 --role log=1 --gpus 1 --gpus worker=2"
    devices = list_devices("7,5,GPU-a1, 3,MIG-b2,0,9")
    job = shoal.start_script(f"{options} --gpus log=0", IDLE_SCRIPT, env=devices)
    job.wait_for_output("up$", 4)
    gpus = wait_for_gpus(shoal, 5)
    assert {gpus.pop("evaluator 0"), gpus.pop("ps 0")} == {"MIG-b2", "0"}
    assert gpus == {"worker 0": "7,5", "worker 1": "GPU-a1,3", "log 0": ""}
    table = shoal("status").out
    assert "GPUS" in table
    assert "GPU-a1,3" in table
    assert "no effect" not in job.err
    stop_job(job)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--gpus 1", ["4 0 1 0 2 0", "6 0 1 1 2 1"]),
        ("--gpus 1 --env CUDA_VISIBLE_DEVICES=1,2", ["1 0 1 0 2 0", "2 0 1 1 2 1"]),
        ("", ["4,6 0 2 0 1 0", "4,6 1 2 0 1 1"]),
    ],
)
def test_local_rank_indexes_the_visible_devices(
    shoal: User, options: str, expected: list[str]
) -> None:
    script = """echo $CUDA_VISIBLE_DEVICES $LOCAL_RANK $LOCAL_WORLD_SIZE \
        $GROUP_RANK $GROUP_WORLD_SIZE $SHOAL_LOCAL_RANK"""
    job = shoal.start_script(f"-n 2 --no-prefix {options}", script, env=list_devices("4,6"))
    assert job.assert_exit(0).lines == expected


@pytest.mark.parametrize("size", ["3", "2:3"], ids=["fixed", "elastic"])
def test_replacement_gets_the_freed_devices(shoal: User, size: str) -> None:
    script = f"echo attempt $SHOAL_ATTEMPT of $RANK; {IDLE_SCRIPT}"
    devices = list_devices("0,1,2,3,4,5,6,7")
    job = shoal.start_script(f"-n {size} --restarts 1 --gpus 2", script, env=devices)
    job.wait_for_output("up$", 3)
    before = wait_for_gpus(shoal, 3)
    assert before == {"worker 0": "0,1", "worker 1": "2,3", "worker 2": "4,5"}
    os.kill(shoal.get_status()["tasks"][1]["pid"], signal.SIGKILL)
    job.wait_for_output("attempt 1 of 1")
    assert wait_for_gpus(shoal, 3) == before
    stop_job(job)


@pytest.mark.parametrize(
    ("options", "devices", "message"),
    [
        ("-n 3 --gpus 1", "0,1", "needs 3 GPUs, but CUDA_VISIBLE_DEVICES lists 2"),
        ("-n 2 --serve ps=1 --gpus 1", "0,1", "needs 3 GPUs"),
        ("-n 2 --gpus 1", "0,-1,1", "lists 1"),
        ("-n 2 --gpus 1", "3,3", "lists 1"),
        ("--gpus 1", "", "lists 0"),
        ("--gpus 1", "NoDevFiles", "lists 0"),
        ("--gpus 1 --env CUDA_VISIBLE_DEVICES=", "0", "lists 0"),
        ("-n 2 --gpus 2147483648", "0", "needs 4294967296 GPUs"),
    ],
)
def test_request_for_too_many_gpus_is_refused(
    shoal: User, options: str, devices: str, message: str
) -> None:
    job = shoal.start_script(options, PRINT_GPUS, env=list_devices(devices)).assert_exit(2)
    assert message in job.err
    assert job.out == ""


def test_tasks_are_assigned_to_agents_that_have_their_gpus(shoal: User) -> None:
    options = "-n 2 --role evaluator=1 --gpus evaluator=2 --listen 127.0.0.1:0 --secret-file secret"
    job = shoal.start_script(options, IDLE_SCRIPT)
    start_agent(shoal, job, 1, "2,3")
    job.wait_for_output("offers 1 slot")
    start_agent(shoal, job, 2, "0")
    job.wait_for_output("up$", 3)
    assert wait_for_gpus(shoal, 3) == {"worker 0": "", "worker 1": "", "evaluator 0": "2,3"}
    stop_job(job)


def test_agent_with_more_slots_than_gpus_is_refused(shoal: User) -> None:
    job = shoal.start_script("-n 2 --gpus 1 --listen 127.0.0.1:0 --secret-file secret", PRINT_GPUS)
    refused = start_agent(shoal, job, 2, "0").assert_exit(1)
    assert "slots need 2 GPUs (--gpus), but it has 1" in refused.err
    start_agent(shoal, job, 2, "4,5").assert_exit(0)
    assert job.assert_exit(0).wait_for_output(r"gpus=(\d)", 2) in (["4", "5"], ["5", "4"])
