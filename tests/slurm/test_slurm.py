"""--on slurm, on a real slurmctld and two slurmd."""

import os
import signal
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pytest
from launch.jobs import IDLE_SCRIPT, User, assert_counter_totals, wait_for_spare
from polling import wait_until
from slurm.cluster import Cluster

RUN = ["shoal", "run", "--on=slurm"]
HEARTBEAT_TIMEOUT_SECONDS = 3


@pytest.fixture(scope="session")
def slurm(request: pytest.FixtureRequest) -> Iterator[Cluster]:
    """An indirect parameter selects the process tracker."""
    # pytest's temporary paths are too long for a Unix socket.
    with tempfile.TemporaryDirectory() as home:
        cluster = Cluster(Path(home), getattr(request, "param", "linuxproc"))
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.close()


@pytest.fixture
def shoal(slurm: Cluster, bin_dir: Path, tmp_path: Path) -> Iterator[User]:
    """Asserts after each test that no process or allocation remains."""
    user = User(bin_dir, tmp_path)
    user.env |= slurm.env
    yield user
    try:
        user.wait_for_no_processes()
        slurm.wait_until_idle()
    finally:
        user.close()
        for job in slurm.list_jobs():
            slurm("scancel", job)


def get_parent_pid(pid: int) -> int:
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def get_state(pid: int) -> str:
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


def read_model(path: Path) -> list[float]:
    return [float(line) for line in path.read_text().split()]


def test_example_trains_on_two_nodes_despite_task_kill(shoal: User) -> None:
    example = ["logistic_regression", "--steps", "300", "--model"]
    job = shoal.spawn("salloc", "-N2", *RUN, "-n4:4", *example, "group")
    os.kill(int(job.wait_for_output(r"member 2 is pid (\d+)")[0]), signal.SIGKILL)
    job.assert_exit(0).wait_for_output("member 4 has joined")
    tasks = shoal.get_status()["tasks"]
    assert sorted(task["host"] for task in tasks) == ["n1", "n1", "n2", "n2"]
    assert [task["attempt"] for task in tasks] == [0, 0, 1, 0]
    shoal.spawn(*example, "single").assert_exit(0)
    assert read_model(shoal.home / "group") == pytest.approx(read_model(shoal.home / "single"))


def test_new_allocation_requests_the_job_resources(shoal: User, slurm: Cluster) -> None:
    options = "--on slurm -n 2 --cpus 2 --memory 800M --queue second --name fit"
    job = shoal.start_script(
        f"{options} --submit-option=--time=7", f"echo $SLURMD_NODENAME; {IDLE_SCRIPT}"
    )
    job.wait_for_output("up$", 2)
    assert slurm.list_jobs("%j %P %C %m %l") == ["fit second 4 400M 7:00"]
    assert job.wait_for_output(r"\] (n\d)") == ["n2", "n2"]
    shoal("stop", "fit")
    job.assert_exit(143)


def run_on_cluster(shoal: User, allocation: str, options: str, script: str) -> list[str]:
    """Returns the sorted output of a job, which runs under salloc unless `allocation` is empty."""
    salloc = ["salloc", *allocation.split()] if allocation else []
    job = shoal.spawn(*salloc, *RUN, "--no-prefix", *options.split(), "sh", "-c", script)
    return job.assert_exit(0).lines


@pytest.mark.parametrize(
    ("allocation", "options"),
    [
        ("", "--gpus=1"),
        ("-n6 --gpus-per-task=1", ""),
        ("-n6 --gpus-per-task=fake:1", "--gpus=1"),
        ("-N2 --gpus=6 --exclusive", ""),
        ("-N2 --gpus=6", "--gpus=1"),
    ],
)
def test_local_rank_selects_a_distinct_gpu(shoal: User, allocation: str, options: str) -> None:
    script = "echo $SLURMD_NODENAME $(echo $CUDA_VISIBLE_DEVICES, | cut -d, -f$((LOCAL_RANK + 1)))"
    lines = run_on_cluster(shoal, allocation, f"-n6 {options}", script)
    assert lines == ["n1 0", "n1 1", "n1 2", "n1 3", "n2 0", "n2 1"]


@pytest.mark.parametrize("gpus", ["--gpus-per-node=2", "--gres=gpu:2", "--gpus-per-task=1"])
def test_job_shares_even_gpus_with_an_enclosing_step(shoal: User, gpus: str) -> None:
    allocation = f"-N2 --ntasks-per-node=2 {gpus} srun sh -c"
    script = 'test $SLURM_PROCID != 0 || exec "$@"'
    command = [*RUN, "--no-prefix", "-n4", "--gpus=1", "printenv", "CUDA_VISIBLE_DEVICES"]
    job = shoal.spawn("salloc", *allocation.split(), script, "sh", *command)
    assert job.assert_exit(0).lines == ["0", "0", "1", "1"]


def test_roles_with_different_gpu_counts_see_only_their_own(shoal: User) -> None:
    options = "-n3 --role chief=1 --role log=1 --gpus worker=1 --gpus chief=3"
    script = "echo $SLURMD_NODENAME $SHOAL_ROLE $CUDA_VISIBLE_DEVICES"
    lines = run_on_cluster(shoal, "-N2 --gpus=6", options, script)
    assert [line for line in lines if not line.endswith(" log")] == [
        "n1 chief 0,1,2",
        "n1 worker 3",
        "n2 worker 0",
        "n2 worker 1",
    ]


@pytest.mark.parametrize(
    ("allocation", "options", "expected"),
    [
        ("", "-n2 --cpus=2 --gpus=1", ["2 2 1"] * 2),
        ("-n2 --cpus-per-task=3", "-n2", ["3 3"] * 2),
        ("-n1 --cpus-per-task=4", "-n2", ["2 2"] * 2),
    ],
)
def test_tasks_get_the_per_task_variables(
    shoal: User, allocation: str, options: str, expected: list[str]
) -> None:
    shoal.env.pop("OMP_NUM_THREADS", None)
    script = "echo $SLURM_CPUS_PER_TASK $OMP_NUM_THREADS $SLURM_GPUS_PER_TASK"
    assert run_on_cluster(shoal, allocation, options, script) == expected


def test_arguments_are_unmodified_and_first_failure_sets_exit_status(shoal: User) -> None:
    script = """printf '%s|' "$@" > got$RANK
        [ $RANK = 4 ] || exec sleep 1000
        until [ $(ls got? | wc -l) = 6 ]; do sleep 0.01; done; echo the cause >&2; exit 3"""
    job = shoal.spawn(*RUN, "-n6", "sh", "-c", script, "sh", "a b", "", "$HOME'\"\n").assert_exit(3)
    assert "| the cause" in job.err
    assert (shoal.home / "got4").read_text() == "a b||$HOME'\"\n|"
    assert {task["host"] for task in shoal.get_status()["tasks"]} == {"n1", "n2"}


@pytest.mark.parametrize("submit", [[], ["salloc", "-N2"]], ids=["outside", "inside"])
def test_no_process_survives_scancel(shoal: User, slurm: Cluster, submit: list[str]) -> None:
    job = shoal.spawn(*submit, *RUN, "-n6", "sh", "-c", f"setsid sleep 1000 & {IDLE_SCRIPT}")
    job.wait_for_output("up$", 6)
    slurm("scancel", *slurm.list_jobs())
    assert job.popen.wait() != 0
    shoal.wait_for_no_processes()
    assert shoal.get_status()["state"] in ("failed", "stopped")


def test_job_keeps_its_allocation_and_is_resumed(shoal: User, slurm: Cluster) -> None:
    job = shoal.spawn(*RUN, "-n2:4", "--cpus=2", "--name=fit", "launch_counter", "end")
    job.wait_for_output("size 4", 4)
    tasks = shoal.get_status()["tasks"]
    os.killpg(job.popen.pid, signal.SIGKILL)
    job.assert_exit(-signal.SIGKILL)
    assert shoal.get_status()["state"] == "driverless"
    os.kill(tasks[3]["pid"], signal.SIGKILL)

    job = shoal.start("resume", "fit")
    job.wait_for_output("member 4 .* has joined")
    assert slurm.list_jobs("%j") == ["fit"]
    (shoal.home / "end").touch()
    assert_counter_totals(job.assert_exit(0), 4)
    assert [task["attempt"] for task in shoal.get_status()["tasks"]] == [0, 0, 0, 1]


def test_stop_releases_the_allocation_of_a_job_without_a_driver(
    shoal: User, slurm: Cluster
) -> None:
    job = shoal.start_script("--on slurm -n 6", IDLE_SCRIPT)
    job.wait_for_output("up$", 6)
    job.send_signal(signal.SIGKILL)
    shoal("stop", "sh")
    wait_until(lambda: not slurm.list_jobs(), "the allocation to end")


def test_driver_timeout_releases_the_allocation(shoal: User, slurm: Cluster) -> None:
    job = shoal.start_script(
        "--on slurm -n 6 --driver-timeout 1s", f"setsid sleep 1000 & {IDLE_SCRIPT}"
    )
    job.wait_for_output("up$", 6)
    job.send_signal(signal.SIGKILL)
    wait_until(lambda: not slurm.list_jobs(), "the allocation to end")


@pytest.mark.parametrize("slurm", ["linuxproc", "pgid"], indirect=True)
def test_user_signals_are_delivered_once_per_task(shoal: User, slurm: Cluster) -> None:
    (shoal.home / "task").write_text(
        "trap 'echo warned' USR1; trap exit USR2; echo up; while :; do sleep 1000 & wait; done"
    )
    (shoal.home / "batch").write_text("#!/bin/sh\nexec shoal run --on slurm -n 2 sh task\n")
    job = (
        shoal.spawn("sbatch", "--parsable", "-N2", "-o", "out", "batch").assert_exit(0).out.strip()
    )
    out = shoal.home / "out"
    wait_until(lambda: out.exists() and out.read_text().count("up\n") == 2, "the tasks")
    slurm("scancel", "--signal=USR1", job)
    wait_until(lambda: out.read_text().count("warned") >= 2, "the steps' signal")
    slurm("scancel", "--signal=USR1", "--batch", job)
    wait_until(lambda: out.read_text().count("warned") >= 4, "the batch script's signal")
    assert shoal.get_status()["state"] == "running"
    shoal("stop", "sh")
    assert out.read_text().count("warned") == 4


@pytest.mark.parametrize(
    ("slurm", "size"), [("linuxproc", "4"), ("pgid", "2:4")], indirect=["slurm"]
)
def test_job_continues_after_suspension(shoal: User, slurm: Cluster, size: str) -> None:
    """The driver is outside the allocation, so it keeps running."""
    options = [f"-n{size}", "--cpus=2", f"--heartbeat-timeout={HEARTBEAT_TIMEOUT_SECONDS}s"]
    job = shoal.spawn(*RUN, *options, "launch_counter", "end")
    job.wait_for_output("size 4", 4)
    pids = [task["pid"] for task in shoal.get_status()["tasks"]]
    slurm("scontrol", "suspend", *slurm.list_jobs())
    wait_until(lambda: all(get_state(pid) == "T" for pid in pids), "the tasks to stop")
    time.sleep(2 * HEARTBEAT_TIMEOUT_SECONDS)  # The suspension's length is the input.
    slurm("scontrol", "resume", *slurm.list_jobs())
    (shoal.home / "end").touch()
    assert_counter_totals(job.assert_exit(0), 4)
    assert [task["pid"] for task in shoal.get_status()["tasks"]] == pids


def test_node_loss_shrinks_an_elastic_job(shoal: User, slurm: Cluster) -> None:
    job = shoal.spawn(*RUN, "-n2:4", "--cpus=2", "launch_counter", "end")
    job.wait_for_output("size 4", 4)
    slurm("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test")
    try:
        job.wait_for_output("size 2", 2)
        (shoal.home / "end").touch()
        assert_counter_totals(job.assert_exit(0), 2)
    finally:
        slurm("scontrol", "update", "NodeName=n2", "State=RESUME")


def test_agent_kill_does_not_stop_other_nodes(shoal: User) -> None:
    job = shoal.spawn(*RUN, "-n2:4", "--cpus=2", "launch_counter", "end")
    job.wait_for_output("size 4", 4)
    supervisor = get_parent_pid(shoal.get_status()["tasks"][0]["pid"])
    os.kill(get_parent_pid(supervisor), signal.SIGKILL)
    job.wait_for_output("size 2", 2)
    (shoal.home / "end").touch()
    assert_counter_totals(job.assert_exit(0), 2)


def test_spare_is_allocated_and_replaces_a_killed_task(shoal: User) -> None:
    job = shoal.spawn(*RUN, "-n3:3", "--spares=1", "--restarts=0", "launch_counter", "end")
    job.wait_for_output("size 3", 3)
    assert wait_for_spare(shoal)["index"] == 3
    os.kill(shoal.get_status()["tasks"][0]["pid"], signal.SIGKILL)
    job.wait_for_output(r"worker 3\] size 3")
    (shoal.home / "end").touch()
    assert_counter_totals(job.assert_exit(0), 3)


def test_queued_job_reports_missing_slots_and_times_out(shoal: User) -> None:
    blocker = shoal.start_script("--on slurm -n 8", IDLE_SCRIPT)
    blocker.wait_for_output("up$", 8)
    job = shoal.start_script("--on slurm -n 2 --start-timeout 2s", "echo ran").assert_exit(1)
    assert "waiting for slots: worker has 0 of 2" in job.err
    assert job.out == ""
    blocker.send_signal(signal.SIGINT)
    blocker.assert_exit(130)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ([*RUN, "--gpus=5"], "salloc: error"),
        (["salloc", "--gpus=2", *RUN, "-n3", "--gpus=1"], "2 GPUs and 1 CPUs have room for 2"),
        (["salloc", *RUN, "--gpus=1"], "0 GPUs"),
        ([*RUN, "--queue=missing"], "partition"),
        (["salloc", "-n2", *RUN, "-n2", "--cpus=2"], "room for 1 task"),
    ],
)
def test_unsatisfiable_request_fails_immediately(
    shoal: User, command: list[str], message: str
) -> None:
    assert message in shoal.spawn(*command, "true").assert_exit(1).err


def test_up_creates_an_allocation_and_stop_releases_it(shoal: User, slurm: Cluster) -> None:
    assert "cluster" in shoal("up", "--on=slurm", "--serve=ps=2", "--name=lab").out
    assert slurm.list_jobs("%j") == ["lab"]
    shoal("stop", "lab")
