"""Jobs that lose pods, and jobs that change size."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
from kubernetes.api import IMAGE
from launch.jobs import assert_counter_totals

# Runs its arguments, and suspends rank 0 from step 100 until the file $0 exists.
PAUSING_SCRIPT = """
trap '' TERM
env --default-signal=TERM "$@" | while read -r line; do
    echo "$line"
    case $line in
    member*) pid=${line##* } ;;
    'step 100:'*)
        kill -STOP $pid; echo "task $SHOAL_TASK_INDEX has paused"
        until [ -e "$0" ]; do sleep 0.1; done
        kill -CONT $pid
    esac
done
"""


def read_weights(path):
    return [float(line) for line in path.read_text().split()]


def test_the_example_trains_through_the_deletion_of_a_worker_and_of_the_driver(shoal):
    example = ["logistic_regression", "--steps", "400", "--model"]
    gate, models = shoal.home / "resume", [shoal.home / "group.txt", shoal.home / "alone.txt"]
    options = "-n 3:3 --restarts 0 --heartbeat-timeout 5m"
    job = shoal.start_job(options, "sh", "-c", PAUSING_SCRIPT, gate, *example, models[0])
    (paused_index,) = job.wait_for_output(r"task (\d) has paused")
    victim = shoal.get_status()["tasks"][(int(paused_index) + 1) % 3]
    shoal.api.send_request("DELETE", f"{shoal.api_prefix}/pods/{victim['host']}")
    job.wait_for_output(f"the pod {victim['host']} was deleted")
    shoal.delete_pod("driver")
    job.wait_for_output(r"a new driver has taken over the job \(term 2\)")
    gate.touch()
    job.assert_exit()

    assert "lost member" in job.out
    assert "has joined, continuing with 3" in job.out
    assert sorted(task["attempt"] for task in shoal.get_status()["tasks"]) == [0, 0, 1]
    shoal.spawn(*example, models[1]).assert_exit()
    assert read_weights(models[0]) == pytest.approx(read_weights(models[1]), abs=1e-9)
    assert shoal("logs").out.count("step 100: loss") == 1
    shoal.wait_for_cleanup()


def test_an_elastic_job_scales_and_replaces_a_pod_that_vanishes(shoal):
    end_file = shoal.home / "end"
    job = shoal.start_job("-n 1:3 --name counter", "launch_counter", end_file)
    job.wait_for_output("size 3", 3)
    shoal("scale", "counter", "1")
    shoal.wait_for_count("jobs", 1)
    shoal.wait_for_count("pods", 2)
    assert shoal.get_status()["size"] == 1

    shoal("scale", "counter", "3")
    job.wait_for_output("size 3", 6)
    shoal.delete_pod("worker-1", gracePeriodSeconds=0)
    job.wait_for_output("size 3", 9)
    assert "running" in shoal("list").out
    end_file.touch()
    assert_counter_totals(job.assert_exit(), 3)
    shoal.wait_for_cleanup()


def test_an_evicted_task_has_its_grace_period_and_uses_no_restart(shoal):
    script = """
        [ $SHOAL_ATTEMPT = 0 ] || exec cat "$0"
        trap 'sleep 0.3; echo checkpoint >"$0"; exit 143' TERM
        echo up; sleep 1000 & wait"""
    job = shoal.start_job("--restarts 0 --grace 2m", "sh", "-c", script, shoal.home / "saved")
    job.wait_for_output("up$")
    pod = shoal.get_pod("worker-0")
    assert pod["spec"]["terminationGracePeriodSeconds"] > 120
    name = pod["metadata"]["name"]
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    shoal.api.send_request("POST", f"{shoal.api_prefix}/pods/{name}/eviction", eviction)
    assert "checkpoint" in job.assert_exit().out


def test_tensorflow_finds_a_ps_at_its_new_address(shoal):
    end_file = shoal.home / "end"
    chief = Path(__file__).with_name("counting_chief.py")
    options = "--serve ps=2 --serve worker=1 --restarts 0 --env NO_GCE_CHECK=true"
    job = shoal.start_job(options, sys.executable, chief, end_file)
    job.wait_for_output(r"count \d+")
    cluster = shoal.get_status()["cluster"]
    old_address = shoal.get_pod("ps-1")["status"]["podIP"]

    shoal.delete_pod("ps-1")
    job.wait_for_output("the pod .*-ps-1-.* was deleted")
    batch_count = len(job.wait_for_output(r"count \d+"))
    job.wait_for_output(r"count \d+", batch_count + 3)
    assert shoal.get_pod("ps-1")["status"]["podIP"] != old_address
    end_file.touch()
    job.assert_exit()

    status = shoal.get_status()
    assert cluster["ps"][1].startswith(f"ps-1.shoal-{status['id']}:")
    counts = [int(count) for count in job.wait_for_output(r"count (\d+)")]
    assert all(count >= 10 * (index + 1) for index, count in enumerate(counts))
    attempts = {(task["role"], task["index"]): task["attempt"] for task in status["tasks"]}
    assert attempts == {("chief", 0): 0, ("worker", 0): 0, ("ps", 0): 0, ("ps", 1): 1}


def test_an_unreplicated_server_of_shoal_up_keeps_its_address(shoal):
    up = shoal("up", "--on=kubernetes", f"--image={IMAGE}", "--serve=ps=1", "--engine=native")
    started = json.loads(up.out)
    logs = shoal.start("logs", "--follow")
    shoal.delete_pod("ps-0")
    logs.wait_for_output("with the native engine", 2)
    assert shoal.get_status()["cluster"] == started["cluster"]
    shoal("stop", started["job"])
    logs.assert_exit()
    shoal.wait_for_cleanup()


def test_output_is_neither_lost_nor_repeated_when_the_tunnel_breaks(shoal):
    script = 'echo before; until [ -e "$0" ]; do sleep 0.1; done; echo after; exit 7'
    job = shoal.start_job("--no-prefix", "sh", "-c", script, shoal.home / "end")
    job.wait_for_output("before")
    pid = job.popen.pid
    job.send_signal(signal.SIGSTOP)
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        os.kill(int(child), signal.SIGKILL)
    (shoal.home / "end").touch()
    shoal.wait_for_count("jobs", 0)
    job.send_signal(signal.SIGCONT)
    assert job.assert_exit(7).out == "before\nafter\n"
    shoal.wait_for_cleanup()


def test_a_job_without_a_driver_timeout_ends_with_its_driver(shoal):
    job = shoal.start_job("--driver-timeout 0", "sh", "-c", "echo up; exec sleep 1000")
    job.wait_for_output("up$")
    shoal.delete_pod("driver", gracePeriodSeconds=0)
    assert "the driver's pod was lost" in job.assert_exit(1).err
    shoal.wait_for_cleanup()
