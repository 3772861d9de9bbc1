"""Scaling and preemption of a detached job."""

import re

from launch.jobs import assert_counter_totals, wait_for_spare
from polling import wait_until

COUNTER_SCRIPT = 'echo "up in $CONTAINER_ID"; exec ./launch_counter "$0"'


def test_scaling_and_preemption_lose_no_step_and_count_no_restart(
    shoal, cluster, bin_dir, tmp_path
):
    started = shoal(
        *("run", "--on", "yarn", "--detach", "--name", "count", "-n", "2:4", "--restarts", "0"),
        *("--file", bin_dir / "launch_counter", "--", "sh", "-c", COUNTER_SCRIPT, tmp_path / "end"),
    )
    application = cluster.get_application(started)
    logs = shoal.start("logs", "--follow", "count")

    def wait_for_group(size, check_tasks):
        def is_stable():
            status = shoal.get_status("count")
            ranked = [task for task in status["tasks"] if task.get("rank") is not None]
            return status.get("size") == len(ranked) == size and check_tasks(ranked)

        application.wait_for_containers(size + 1)
        wait_until(is_stable, f"{size} members")

    def get_container(index):
        return logs.wait_for_output(rf"worker.{index}\b.*up in (\w+)")[-1]

    wait_for_group(4, bool)
    shoal("scale", "count", "2")
    wait_for_group(2, bool)
    shoal("scale", "count", "3")
    wait_for_group(3, bool)

    cluster.send_action("warn", get_container(0))
    logs.wait_for_output("worker 0 .* is about to be preempted")
    wait_for_group(3, lambda tasks: tasks[0]["attempt"] == 1)
    cluster.send_action("preempt", get_container(1))
    logs.wait_for_output("of worker on .* was preempted")
    wait_for_group(3, lambda tasks: tasks[1]["attempt"] == 1)

    (tmp_path / "end").touch()
    assert_counter_totals(logs.assert_exit(), 3)
    application.assert_ended("SUCCEEDED")

    # The logs and the final status remain available after the containers have exited.
    shoal.wait_for_no_processes()
    assert len(re.findall("steps", shoal("logs", "count").out)) == 3
    assert shoal.get_status("count")["state"] == "succeeded"
    assert application.find_logs("report.html")


def test_spare_replaces_a_preempted_container_and_is_replenished(shoal, cluster, bin_dir, tmp_path):
    job = shoal.start(
        *("run", "--on", "yarn", "-n", "2:2", "--spares", "1"),
        *("--file", bin_dir / "launch_counter", "--", "sh", "-c", COUNTER_SCRIPT, tmp_path / "end"),
    )
    job.wait_for_output("size 2", 2)
    assert wait_for_spare(shoal)["index"] == 2
    cluster.send_action("preempt", job.wait_for_output(r"worker.0\b.*up in (\w+)")[0])
    job.wait_for_output(r"worker.2\b.*size 2")
    assert wait_for_spare(shoal)["index"] == 0
    (tmp_path / "end").touch()
    assert_counter_totals(job.assert_exit(), 2)
