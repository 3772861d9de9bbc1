"""`shoal run`: task environment, exit status, restarts, job directory and staging."""

import json
import os
import shutil
import signal
import socket
import stat
import subprocess
import sys
from typing import Any

import pytest
from launch.jobs import IDLE_SCRIPT, User, assert_counter_totals

OLD_TIMESTAMP = 1e9


def get_task_environments(
    shoal: User, *options: str, **spawn_options: Any
) -> dict[str, dict[str, str]]:
    job = shoal("run", *options, "--", "env", **spawn_options)
    tasks = {}
    for line in job.lines:
        task, _, entry = line[1:].partition("] ")
        name, _, value = entry.partition("=")
        tasks.setdefault(task, {})[name] = value
    return tasks


def test_arguments_are_passed_unmodified(shoal: User) -> None:
    arguments = [
        b"",
        b"a b",
        b"$HOME",
        b"'\"`{{}}",
        b"line\nbreak",
        b"\xff\xfe",
        b"--",
        b"-n",
        b"*",
    ]
    shoal("run", "sh", "-c", 'printf "%s\\0" "$@" > got', "sh", *arguments)
    assert (shoal.home / "got").read_bytes().split(b"\0")[:-1] == arguments


def test_memory_option_sets_task_memory_limit(shoal: User) -> None:
    tasks = get_task_environments(shoal, "-n1", "--role=ps=1", "--memory", "ps=512M")
    assert tasks["ps 0"]["SHOAL_MEMORY_LIMIT"] == str(512 << 20)
    assert "SHOAL_MEMORY_LIMIT" not in tasks["worker 0"]


def test_size_max_is_the_largest_group_size(shoal: User) -> None:
    tasks = get_task_environments(shoal, "--role=chief=1", "-n2", "--role=ps=1")
    assert {task["SHOAL_SIZE_MAX"] for task in tasks.values()} == {"3"}
    tasks = get_task_environments(shoal, "-n1:3")
    assert {task["SHOAL_SIZE_MAX"] for task in tasks.values()} == {"3"}


@pytest.mark.parametrize(("size", "expected"), [("2", "0"), ("2:2", "1")])
def test_tasks_know_whether_the_job_is_elastic(shoal: User, size: str, expected: str) -> None:
    tasks = get_task_environments(shoal, f"-n{size}")
    assert {task["SHOAL_ELASTIC"] for task in tasks.values()} == {expected}


def test_task_environment_has_role_index_and_rank(shoal: User) -> None:
    stale = {"RANK": "9", "TORCHELASTIC_USE_AGENT_STORE": "True", "SHOAL_SECRET": "outer"}
    roles = ["--role", "chief=1", "-n2", "--role=ps=1"]
    tasks = get_task_environments(shoal, *roles, "--env", "A=b=c d", env=stale)
    for rank, name in enumerate(["chief 0", "worker 0", "worker 1"]):
        task = tasks[name]
        assert f"{task['SHOAL_ROLE']} {task['SHOAL_TASK_INDEX']}" == name
        assert (task["RANK"], task["LOCAL_RANK"]) == (str(rank), str(rank))
        assert (task["WORLD_SIZE"], task["LOCAL_WORLD_SIZE"], task["GROUP_RANK"]) == ("3", "3", "0")
        assert (task["SHOAL_ATTEMPT"], task["MASTER_ADDR"], task["A"]) == (
            "0",
            "127.0.0.1",
            "b=c d",
        )
        assert task["MASTER_PORT"] == tasks["chief 0"]["MASTER_PORT"]
        assert task["TORCHELASTIC_USE_AGENT_STORE"] == "False"
        assert task["SHOAL_SECRET"] != "outer"
    assert "RANK" not in tasks["ps 0"]


def test_omp_num_threads_matches_role_cpus(shoal: User) -> None:
    shoal.env.pop("OMP_NUM_THREADS", None)
    tasks = get_task_environments(shoal, "-n1", "--role=ps=1", "--cpus", "ps=3", "--cpus", "2")
    assert [tasks[name]["OMP_NUM_THREADS"] for name in ("worker 0", "ps 0")] == ["2", "3"]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"no_proxy": "a"}, None),
        ({"http_proxy": "http://127.0.0.1:9"}, "localhost,127.0.0.1"),
        ({"https_proxy": "http://127.0.0.1:9", "no_proxy": "a,.b"}, "a,.b,localhost,127.0.0.1"),
        ({"grpc_proxy": "p", "no_proxy": "a", "no_grpc_proxy": "c"}, "c,localhost,127.0.0.1"),
    ],
)
def test_cluster_hosts_are_exempt_from_grpc_proxy(
    shoal: User, variables: dict[str, str], expected: str | None
) -> None:
    shoal.env = {name: value for name, value in shoal.env.items() if not name.endswith("_proxy")}
    for options, env in ([], variables), ([f"--env={k}={v}" for k, v in variables.items()], {}):
        task = get_task_environments(shoal, "-n2", *options, env=env)["worker 1"]
        assert task.get("no_grpc_proxy") == expected
        assert task.get("no_proxy") == variables.get("no_proxy")


def test_each_attempt_has_an_error_file_that_prune_removes(shoal: User) -> None:
    script = "echo $SHOAL_ATTEMPT > $TORCHELASTIC_ERROR_FILE; [ $SHOAL_ATTEMPT = 1 ]"
    shoal.start_script("--dir job --restarts 1", script).assert_exit(0)
    for attempt in "01":
        assert (shoal.home / f"job/logs/worker-0.{attempt}.stderr.json").read_text()[0] == attempt
    shoal("prune", "--older-than=0")
    assert not (shoal.home / "job").exists()


def test_tf_config_hides_the_evaluator_and_sidecars_from_the_others(shoal: User) -> None:
    roles = ["-n2", "--role=ps=1", "--role=evaluator=1", "--role=board=1"]
    configs = {
        name: json.loads(env["TF_CONFIG"])
        for name, env in get_task_environments(shoal, *roles).items()
    }
    cluster = configs["worker 1"]["cluster"]
    assert configs["worker 1"]["task"] == {"type": "worker", "index": 1}
    assert {role: len(set(tasks)) for role, tasks in cluster.items()} == {"worker": 2, "ps": 1}
    assert configs["ps 0"]["cluster"] == cluster
    assert set(configs["evaluator 0"]["cluster"]) == {"worker", "ps", "evaluator"}


def test_task_port_stays_reserved_across_restarts(shoal: User) -> None:
    program = """
import json, os, socket, time
port = int(json.loads(os.environ["TF_CONFIG"])["cluster"]["worker"][0].split(":")[1])
for number in port, int(os.environ["MASTER_PORT"]):
    socket.create_server(("127.0.0.1", number)).close()
print("port", port)
time.sleep(1000) if os.environ["SHOAL_ATTEMPT"] == "1" else exit(1)
"""
    job = shoal.start("run", "--restarts=1", "--", sys.executable, "-c", program)
    first, second = job.wait_for_output(r"port (\d+)", 2)
    assert first == second
    with socket.socket() as other_socket, pytest.raises(OSError, match="in use"):
        other_socket.bind(("127.0.0.1", int(first)))


def test_only_rank_0_reads_stdin_and_no_other_descriptor_leaks(shoal: User) -> None:
    job = shoal.start_script("-n 2", "cat; ls /proc/$$/fd | xargs", stdin=subprocess.PIPE)
    job.popen.communicate(b"hello\n")
    assert "[worker 0] hello" in job.assert_exit(0).lines
    assert "[worker 1] hello" not in job.lines
    assert shoal("run", "ls", "/proc/self/fd").lines == [f"[worker 0] {fd}" for fd in range(4)]


def test_first_failure_is_reported_and_sets_exit_status(shoal: User) -> None:
    script = """
        if [ $RANK = 1 ]; then
            until [ -e up0 ] && [ -e up2 ]; do sleep 0.01; done
            seq 100 >&2; echo the cause >&2; exit 7
        fi
        trap 'echo a consequence >&2; exit 9' TERM; (touch up$RANK; exec sleep 1000) & wait"""
    report = shoal.start_script("-n 3", script).assert_exit(7).err.partition("error:")[2]
    assert "worker 1" in report
    assert "status 7" in report
    assert socket.gethostname() in report
    assert report.endswith("| 100\nshoal:   | the cause\n")
    assert "consequence" not in report


def test_exit_status_after_signal_is_128_plus_its_number(shoal: User) -> None:
    assert "SIGSEGV" in shoal.start_script("", "ulimit -c 0; kill -SEGV $$").assert_exit(139).err


@pytest.mark.parametrize(("program", "status"), [("./missing", 127), ("/etc/passwd", 126)])
def test_exec_failure_exits_126_or_127(shoal: User, program: str, status: int) -> None:
    assert f"cannot run '{program}'" in shoal("run", program, status=status).err


@pytest.mark.parametrize(
    ("program", "hint"),
    [
        ("train.py", "put its interpreter before it"),
        ("windows.sh", "put ./ before it"),
        ("./windows.sh", "Windows line endings"),
        ("echo hello", "sh -c"),
        ("NAME=value", "--env"),
    ],
)
def test_exec_failure_prints_hint_for_common_mistakes(shoal: User, program: str, hint: str) -> None:
    (shoal.home / "train.py").touch()
    (shoal.home / "windows.sh").write_bytes(b"#!/bin/sh\r\n")
    (shoal.home / "windows.sh").chmod(0o755)
    assert hint in shoal("run", program, status=127).err


def test_task_failure_before_join_ends_the_job(shoal: User) -> None:
    shoal.start_script("-n 3", "[ $RANK = 2 ] && exit 5; exec launch_counter never").assert_exit(5)


def test_fixed_job_restarts_all_tasks_and_keeps_each_attempt_log(shoal: User) -> None:
    script = """
        echo attempt $SHOAL_ATTEMPT; touch up$RANK
        [ $SHOAL_ATTEMPT = 1 ] && exit 0
        [ $RANK = 0 ] && exec sleep 1000
        until [ -e up0 ]; do sleep 0.01; done; exit 1"""
    shoal.start_script("-n 2 --restarts 1 --dir job", script).assert_exit(0)
    for task in 0, 1:
        for attempt in 0, 1:
            log = shoal.home / f"job/logs/worker-{task}.{attempt}.stdout"
            assert log.read_text() == f"attempt {attempt}\n"


def test_job_fails_after_restart_limit(shoal: User) -> None:
    job = shoal.start_script("--restarts 2", "echo try; exit $((SHOAL_ATTEMPT + 3))").assert_exit(3)
    assert job.lines == ["[worker 0] try"] * 3


def test_elastic_job_restarts_only_the_killed_task(shoal: User) -> None:
    job = shoal.start("run", "-n", "2:3", "launch_counter", "end")
    job.wait_for_output("size 3", 3)
    os.kill(shoal.get_status()["tasks"][1]["pid"], 9)
    job.wait_for_output(r"worker 1\] size 3", 2)
    (shoal.home / "end").touch()
    assert_counter_totals(job.assert_exit(0), 3)
    assert [task["attempt"] for task in shoal.get_status()["tasks"]] == [0, 1, 0]


def test_256_tasks_start_and_stop_under_a_low_descriptor_limit(shoal: User) -> None:
    line = f"ulimit -Sn 256; exec shoal run -n 256 -- sh -c 'ulimit -n; {IDLE_SCRIPT}'"
    job = shoal.spawn("sh", "-c", line)
    job.wait_for_output("up$", 256)
    job.send_signal(15)
    assert len(job.assert_exit(143).wait_for_output(r"\] 256$")) == 256
    assert not shoal.list_processes()


def test_job_files_are_private_and_secret_does_not_leak(shoal: User) -> None:
    job = shoal.start_script("", f"echo $SHOAL_SECRET > seen; {IDLE_SCRIPT}", umask=0)
    job.wait_for_output("up$")
    secret = (shoal.home / "seen").read_bytes().strip()
    for pid in shoal.list_processes():
        with open(f"/proc/{pid}/cmdline", "rb") as command:
            assert secret not in command.read()
    shoal("stop", "sh")
    directory = shoal.get_directory()
    assert json.loads((directory / "job.json").read_text())["driver"].startswith("127.0.0.1:")
    for path in [directory.parent, *directory.parent.rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path
        assert path.is_dir() or path.name == "secret" or secret not in path.read_bytes()


def test_job_record_has_the_released_keys(shoal: User) -> None:
    shoal("run", "--dir=job", "true")
    record = json.loads((shoal.home / "job/job.json").read_text())
    string_keys = {"id", "name", "back_end", "host", "driver", "feed", "handle"}
    assert set(record) == {"version", "started_ms", *string_keys}


def test_job_directory_is_reusable_after_the_job_ends(shoal: User) -> None:
    first = shoal.start_script("--dir job --name first", IDLE_SCRIPT)
    first.wait_for_output("up$")
    assert "still using" in shoal("run", "--dir=job", "true", status=1).err
    shoal("stop", "job")
    first.assert_exit(143)
    shoal("run", "--dir=job", "--name=second", "echo", "again")
    assert shoal("logs", "first", "worker").out == "[worker 0] up\n"
    assert shoal("logs", "job", "worker").out == "[worker 0] again\n"


def test_existing_user_file_is_not_overwritten(shoal: User) -> None:
    (shoal.home / "report.html").write_text("mine")
    assert "would be overwritten" in shoal("run", "--dir=.", "true", status=1).err
    assert (shoal.home / "report.html").read_text() == "mine"


@pytest.mark.parametrize(("kind", "archive"), [("gztar", "env.tar.gz"), ("zip", "env.zip")])
def test_files_and_archives_are_staged_under_their_names(
    shoal: User, kind: str, archive: str
) -> None:
    (shoal.home / "source").mkdir()
    (shoal.home / "source/data").write_text("text\n")
    os.utime(shoal.home / "source/data", (OLD_TIMESTAMP, OLD_TIMESTAMP))
    shutil.make_archive(shoal.home / "env", kind, shoal.home / "source")
    options = f"--dir job --file source/data --file source#all --archive {archive}#env"
    job = shoal.start_script(options, "cat data all/data env/data > result").assert_exit(0)
    (result,) = shoal.home.glob("job/work-*/*")
    assert result.read_text() == "text\n" * 3
    assert str(result.parent) in job.err
    assert (shoal.home / "source/data").exists()


def create_project_archive(shoal: User) -> None:
    (shoal.home / "source").mkdir()
    for name in "untouched", "altered", "moved":
        (shoal.home / "source" / name).write_text("text\n")
        os.utime(shoal.home / "source" / name, (OLD_TIMESTAMP, OLD_TIMESTAMP))
    shutil.make_archive(shoal.home / "project", "tar", shoal.home / "source")


def test_modified_files_in_unpacked_archive_are_kept(shoal: User) -> None:
    create_project_archive(shoal)
    script = "cd p; echo new > model; echo more >> altered; sleep 0.05; mv moved renamed"
    shoal.start_script("--dir job --archive project.tar#p", script).assert_exit(0)
    kept = {path.name for path in shoal.home.glob("job/work-*/p/*")}
    assert kept == {"model", "altered", "renamed"}


def test_prune_removes_staged_files_of_killed_launcher(shoal: User) -> None:
    create_project_archive(shoal)
    job = shoal.start_script("--archive project.tar", IDLE_SCRIPT)
    job.wait_for_output("up$")
    job.send_signal(signal.SIGKILL)
    shoal.wait_for_no_processes()
    shoal("prune", "--older-than=0")
    assert list((shoal.home / "state/shoal").iterdir()) == []


def test_task_does_not_start_without_staging_directory(shoal: User) -> None:
    job = shoal.start_script("--restarts 1 --file /dev/null", "rm null .staged; rmdir $PWD; exit 3")
    assert "a --dir that all hosts share" in job.assert_exit(3).err


def test_staging_is_skipped_for_files_in_working_directory(shoal: User) -> None:
    (shoal.home / "data").touch()
    assert shoal("run", "--file=data", "pwd").lines == [f"[worker 0] {shoal.home}"]


def test_corrupt_archive_fails_the_job(shoal: User) -> None:
    (shoal.home / "env.tar.gz").write_text("not an archive")
    assert "cannot unpack" in shoal("run", "--archive=env.tar.gz", "true", status=1).err
    assert shoal.get_status()["state"] == "failed"
