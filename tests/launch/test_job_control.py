"""list, status, logs, scale, stop and prune."""

import json
import signal
import socket
import subprocess

from launch.jobs import IDLE_SCRIPT, Process, User, assert_counter_totals
from polling import wait_until

WAIT_FOR_END_FILE = "until [ -e end ]; do sleep 0.01; done"


def test_detached_job_closes_standard_streams_and_keeps_running(shoal: User) -> None:
    starter = shoal.start_script(
        "--detach", IDLE_SCRIPT, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    job = starter.popen.communicate()[0].decode().strip()
    wait_until(lambda: shoal("logs", job, "worker").out == "[worker 0] up\n", "the task output")
    assert shoal.get_status(job)["state"] == "running"
    shoal("stop", job)
    assert shoal.get_status(job)["state"] == "stopped"
    shoal("stop", job)
    shoal.wait_for_no_processes()


def test_detached_job_reports_startup_failure(shoal: User) -> None:
    with socket.create_server(("127.0.0.1", 0)) as other_socket:
        busy_address = f"127.0.0.1:{other_socket.getsockname()[1]}"
        job = shoal("run", "--detach", "--listen", busy_address, "true", status=1)
    assert busy_address in job.err
    assert job.out == ""
    assert shoal.get_status()["state"] == "failed"


def test_list_and_status_show_final_states(shoal: User) -> None:
    assert shoal("list").out == ""
    shoal("run", "--name=naïve <b>", "true")
    shoal.start_script("--name bad", "echo the cause >&2; exit 4").assert_exit(4)
    jobs = json.loads(shoal("list", "--json").out)
    assert [(job["name"], job["state"]) for job in jobs] == [
        ("naïve <b>", "succeeded"),
        ("bad", "failed"),
    ]
    heading, *rows = shoal("list").out.splitlines()
    assert [row.index(job["state"]) for row, job in zip(rows, jobs, strict=True)] == [
        heading.index("STATE")
    ] * 2
    output = shoal("status", jobs[1]["id"]).out
    assert "exit status 4" in output
    assert "| the cause" in output
    assert "/report.html" in output
    (shoal.home / "other").touch()
    assert "no job 'other'" in shoal("status", "other", status=1).err


def test_name_selects_the_running_job_and_must_be_unambiguous(shoal: User) -> None:
    first = shoal.start_script("--name duplicate", IDLE_SCRIPT)
    first.wait_for_output("up$")
    shoal("run", "--name=duplicate", "true")
    assert shoal.get_status("duplicate")["state"] == "running"
    shoal.start_script("--name duplicate", IDLE_SCRIPT).wait_for_output("up$")
    assert "give the id" in shoal("stop", "duplicate", status=1).err


def test_stop_requires_the_job_secret(shoal: User) -> None:
    job = shoal.start_script("--dir job", IDLE_SCRIPT)
    job.wait_for_output("up$")
    secret = shoal.home / "job/secret"
    real = secret.read_text()
    secret.write_text("another\n")
    assert "secret" in shoal("stop", "job", status=1).err
    secret.write_text(real)
    assert shoal.get_status("job")["state"] == "running"


def test_status_reports_a_straggler(shoal: User) -> None:
    shoal.start("run", "-n3", "launch_counter", "end", "1").wait_for_output("size 3", 3)
    wait_until(
        lambda: "the others wait for worker 1\n" in shoal("status").out, "the straggler report"
    )
    assert [task["rank"] for task in shoal.get_status()["tasks"]] == [0, 1, 2]


def test_scaling_loses_no_step(shoal: User) -> None:
    job = shoal.start("run", "-n2:4", "--name=j", "launch_counter", "end")
    job.wait_for_output("size 4", 4)
    for size in 2, 4, 3:
        shoal("scale", "j", str(size))
        wait_until(
            lambda size=size: job.wait_for_output(r"worker 0\] size (\d)")[-1] == str(size),
            "the new group size",
        )
    assert "4" in shoal("scale", "j", "5", status=1).err
    (shoal.home / "end").touch()
    assert_counter_totals(job.assert_exit(0), 3)
    assert "has ended" in shoal("scale", "j", "2", status=1).err


def test_fixed_job_cannot_be_scaled(shoal: User) -> None:
    shoal.start_script("-n 2", IDLE_SCRIPT).wait_for_output("up$", 2)
    assert "fixed" in shoal("scale", "sh", "1", status=1).err


def test_logs_filter_by_task_and_attempt(shoal: User) -> None:
    script = "printf $SHOAL_ATTEMPT; [ $SHOAL_ROLE$SHOAL_TASK_INDEX$SHOAL_ATTEMPT != worker10 ]"
    shoal.start_script("-n 2:2 --role ps=1", script).assert_exit(0)
    for task in "worker:1", "worker-1", "worker 1", "1", "--task=worker/1":
        assert shoal("logs", "sh", task).out == "[worker 1] 0\n[worker 1] 1\n"
    assert shoal("logs", "sh", "ps", "worker:0").out == "[ps 0] 0\n[worker 0] 0\n"
    assert shoal("logs", "--attempt=1").out == "[worker 1] 1\n"
    assert "count from 0" in shoal("logs", "--attempt=2", status=1).err
    assert "is restarting" in shoal("logs").out
    assert "no task 'worker:2'" in shoal("logs", "sh", "worker:2", status=1).err


def test_logs_and_status_follow_a_job_to_its_end(shoal: User) -> None:
    shoal.start_script("", f"printf 'up\\nun'; {WAIT_FOR_END_FILE}; echo broken").wait_for_output(
        "up$"
    )
    logs = shoal.start("logs", "-f", "sh", "0")
    watch = shoal.start("status", "--watch", "--json")
    logs.wait_for_output("up$")
    watch.wait_for_output("running")
    (shoal.home / "end").touch()
    assert logs.assert_exit(0).out == "[worker 0] up\n[worker 0] unbroken\n"
    assert json.loads(watch.assert_exit(0).out.splitlines()[-1])["state"] == "succeeded"


def test_prune_removes_only_shoal_files_of_ended_jobs(shoal: User) -> None:
    shoal("run", "echo", "default")
    shoal.start_script("--dir mine", "echo x; touch mine/model mine/logs/notes").assert_exit(0)
    shoal.start_script("--name live", IDLE_SCRIPT).wait_for_output("up$")
    assert shoal("prune").out == ""
    assert len(shoal("prune", "--older-than=0", "--dry-run").lines) == 2
    assert len(shoal("prune", "--older-than=0").lines) == 2
    assert [job["name"] for job in json.loads(shoal("list", "--json").out)] == ["live"]
    assert len(list((shoal.home / "state/shoal").iterdir())) == 1
    assert {path.name for path in (shoal.home / "mine").rglob("*")} == {"model", "logs", "notes"}


def start_remote_job(shoal: User, script: str) -> Process:
    (shoal.home / "remote").mkdir()
    return shoal.spawn("launch_remote_driver", shoal.home / "remote", "--", "sh", "-c", script)


def test_remote_driver_reports_output_failure_and_exit_status(shoal: User) -> None:
    job = start_remote_job(shoal, "seq 500000; echo the cause >&2; exit 6").assert_exit(6)
    assert job.out.splitlines() == [f"[worker 0] {i + 1}" for i in range(500000)]
    assert "| the cause" in job.err
    assert shoal.get_status()["exit_status"] == 6
    assert "[worker 0] the cause" in shoal("logs", "remote", "worker").out
    shoal.wait_for_no_processes()


def test_remote_driver_can_be_queried_and_stopped(shoal: User) -> None:
    job = start_remote_job(shoal, IDLE_SCRIPT)
    job.wait_for_output("up$")
    assert shoal.get_status()["state"] == "running"
    assert shoal("logs", "remote", "worker").out == "[worker 0] up\n"
    job.send_signal(signal.SIGINT)
    job.assert_exit(128 + signal.SIGINT)
    assert shoal.get_status()["state"] == "stopped"
