"""Jobs that fail, are rejected, or are terminated by their owner or by YARN."""

import contextlib
import gzip
import os
import signal
import socket
import sys
from pathlib import Path

import pytest
from launch.jobs import assert_counter_totals
from polling import TIMEOUT_SECONDS, wait_until
from yarn.cluster import IDLE_SCRIPT


def test_a_failing_program_fails_the_application(shoal, cluster):
    script = '[ "$RANK" = 0 ] && exec sleep 1000; echo "injected failure" >&2; exit 7'
    job = shoal.start_script("--on yarn -n 2", script).assert_exit(7)
    assert "| injected failure" in job.err
    application = cluster.get_application(job)
    application.assert_ended("FAILED")
    assert application["diagnostics"].startswith("exit status 7: worker 1 (attempt 0")
    assert "injected failure" in shoal("logs", shoal.get_status()["id"], "worker:1").out

    # Without a local status.json, the final status comes from YARN.
    (shoal.get_directory() / "status.json").unlink()
    status = shoal.get_status()
    assert (status["state"], status["exit_status"]) == ("failed", 7)
    assert status["message"].endswith("exited with status 7")


def test_memory_limit_error_names_the_option(shoal, cluster):
    program = "import time; memory = b'x' * (300 << 20); time.sleep(1000)"
    job = shoal.start("run", "--on", "yarn", "--memory", "64M", "--", sys.executable, "-c", program)
    # The task may or may not have died of YARN's SIGTERM by the time its agent is killed.
    assert job.popen.wait(TIMEOUT_SECONDS) in (1, 128 + signal.SIGTERM)
    assert "physical memory; raise --memory worker=64M" in job.err
    application = cluster.get_application(job)
    application.assert_ended("FAILED")
    assert "--memory" in application["diagnostics"]


def test_container_start_failures_are_limited(shoal, cluster, tmp_path):
    (tmp_path / "broken.tgz").write_bytes(gzip.compress(b"no tar" * 1000))
    job = shoal.start_script("--on yarn --archive broken.tgz", "true").assert_exit(1)
    assert "4 containers of worker have failed" in job.err
    assert "archive-0.tar.gz" in job.err
    cluster.get_application(job).assert_ended("FAILED")


def test_next_master_takes_over_in_mid_training(shoal, cluster, bin_dir):
    end_file = shoal.home / "end"
    job = shoal.start_script("--on yarn -n 1:2", f"exec {bin_dir}/launch_counter {end_file}")
    job.wait_for_output("size 2", 2)
    application = cluster.get_application(job)
    tasks = shoal.get_status()["tasks"]
    wait_until(lambda: list(application.staging.glob("driver-record/1.events")), "stored events")

    for term, signal_number in [(2, None), (3, signal.SIGKILL)]:
        if signal_number is None:
            cluster.send_action("preempt", application["master"])
        else:
            os.kill(find_master_pid(application["master"]), signal_number)
        job.wait_for_output(rf"taken over the job \(term {term}\)")
    assert [task["pid"] for task in shoal.get_status()["tasks"]] == [task["pid"] for task in tasks]

    os.kill(tasks[1]["pid"], signal.SIGKILL)
    job.wait_for_output("member 2 .* has joined")
    wait_until(lambda: shoal.get_status()["size"] == 2, "the replacement")
    end_file.touch()
    assert_counter_totals(job.assert_exit(0), 2)
    application.assert_ended("SUCCEEDED")
    assert application.find_logs("events.jsonl")[-1].read_text().count('"job_started"') == 1


def find_master_pid(container):
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            command = (process / "cmdline").read_bytes().split(b"\0")
            if command[1:2] == [b"yarn-master"] and container.encode() in command[2]:
                return int(process.name)
    raise LookupError(f"{container} runs no driver")


def test_job_without_driver_timeout_restarts_and_yarn_kill_stops_it(shoal, cluster):
    job = shoal.start_script("--on yarn --driver-timeout 0", IDLE_SCRIPT)
    job.wait_for_output("up in")
    application = cluster.get_application(job)
    assert application["failure-validity-ms"] == "600000"
    cluster.send_action("preempt", application["master"])
    job.wait_for_output("up in", 2)
    job.wait_for_output("the driver's previous container was lost")

    cluster.send_action("kill", application.name)
    job.assert_exit(128 + signal.SIGTERM)
    application.assert_ended("KILLED")
    assert shoal.get_status()["state"] == "stopped"


def test_start_timeout_releases_the_containers(shoal, cluster):
    job = shoal.start_script("--on yarn --queue tight -n 4 --memory 2G --start-timeout 8s", "true")
    assert job.assert_exit(1).wait_for_output(
        r"too few slots after 8 s \(--start-timeout\): worker has \d of 4"
    )
    cluster.get_application(job).assert_ended("FAILED")


def test_jobs_in_a_full_queue_wait_or_time_out(shoal, cluster):
    # The queue holds two tasks, and an optional worker must not displace the evaluator.
    first = shoal.start_script(
        "--on yarn --queue small -n 1:4 --role evaluator=1 --memory 2G", IDLE_SCRIPT
    )
    first.wait_for_output("up in", 2)

    timed_out = shoal.start_script("--on yarn --queue small --start-timeout 1s", "true")
    waiting = shoal.start_script("--on yarn --queue small --name waiting", "true")
    assert (
        "no resources for the ApplicationMaster after 1000 ms (--start-timeout)"
        in timed_out.assert_exit(1).err
    )
    cluster.get_application(timed_out).assert_ended("KILLED")

    waiting.wait_for_output("waiting for resources")
    assert shoal.get_status("waiting")["state"] == "pending"
    for job in waiting, first:
        job.send_signal(signal.SIGINT)
        job.assert_exit(128 + signal.SIGINT)
        cluster.get_application(job).assert_ended("KILLED")
    assert shoal.get_status("waiting")["state"] == "stopped"
    assert len(first.wait_for_output("up in")) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--memory 1T", "each worker requests 1048576 MiB of memory (--memory), but the cluster"),
        ("--gpus 3", "each worker requests 3 GPUs (--gpus), but the cluster's maximum per"),
        ("-n 5 --gpus 1", "needs 5 containers of 1024 MiB and 1 GPUs, but the cluster's 2 nodes"),
        ("--queue nowhere", "unknown queue: nowhere"),
    ],
)
def test_unsatisfiable_request_is_rejected(shoal, options, message):
    job = shoal.start_script("--on yarn " + options, "true").assert_exit(1)
    assert message in job.err
    assert "\tat " not in job.err
    assert shoal.get_status()["state"] == "failed"
    assert not list(shoal.get_directory().glob("upload-*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-- ./train", "lacks ./train; ship it with --file"),
        ("--archive /dev/null -- true", "not in a format that YARN unpacks"),
        ("--submit-option label=x -- true", "YARN takes node-label=LABEL"),
        ("--submit-option priority=high -- true", "not a priority"),
    ],
)
def test_usage_errors(shoal, arguments, message):
    assert message in shoal("run", "--on", "yarn", *arguments.split(), status=2).err


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("HADOOP_CONF_DIR", "", "needs HADOOP_CONF_DIR"),
        ("HADOOP_CONF_DIR", "/missing", "cannot read /missing/yarn-site.xml"),
        ("HADOOP_CLASSPATH", "", "needs Hadoop's jars"),
        ("HADOOP_CLASSPATH", "/missing", "org/apache/hadoop"),
        ("JAVA_HOME", "/missing", "cannot run '/missing/bin/java'"),
        ("SHOAL_YARN_JAR", "/missing", "SHOAL_YARN_JAR: cannot use /missing"),
    ],
)
def test_installation_error_names_its_cause(shoal, variable, value, message):
    assert (
        message in shoal.start_script("--on yarn", "true", env={variable: value}).assert_exit(1).err
    )


def test_connection_error_names_the_resource_manager(shoal, tmp_path):
    """The jars and the configuration come from a `hadoop` command, as on a real edge node."""
    hadoop = tmp_path / "bin" / "hadoop"
    hadoop.parent.mkdir()
    hadoop.write_text(f"#!/bin/sh\necho warning; echo '{tmp_path}:{shoal.env['HADOOP_CLASSPATH']}'")
    hadoop.chmod(0o700)
    with socket.socket() as unreachable:
        unreachable.bind(("127.0.0.1", 0))
        port = unreachable.getsockname()[1]
        (tmp_path / "yarn-site.xml").write_text(
            f"""<configuration>
              <property name="yarn.resourcemanager.address" value="127.0.0.1:{port}"/>
              <property name="yarn.resourcemanager.connect.max-wait.ms" value="1000"/>
            </configuration>"""
        )
        env = {"HADOOP_HOME": str(tmp_path), "HADOOP_CONF_DIR": "", "HADOOP_CLASSPATH": ""}
        job = shoal.start_script("--on yarn", "true", env=env).assert_exit(1)
    assert f":{port} failed on connection exception" in job.err
