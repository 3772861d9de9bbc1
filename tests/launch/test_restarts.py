"""The ranks and messages of tasks that restart, and the suspension of a whole job."""

import os
import signal

from launch.jobs import User, assert_counter_totals
from launch.test_agents import start_agent, start_driver
from polling import wait_until


def test_restarted_task_gets_a_local_rank_that_no_running_task_has(shoal: User) -> None:
    script = '[ $RANK = 0 ] && exit 1; echo "local $LOCAL_RANK pid $$"; exec sleep 1000'
    job = shoal.start_script("-n 2:4 --restarts 1", script)
    job.wait_for_output(r"worker 0 has no restarts left \(--restarts 1\)")
    os.kill(int(job.wait_for_output(r"worker 2\] local 2 pid (\d+)")[0]), signal.SIGKILL)
    assert job.wait_for_output(r"worker 2\] local (\d)", 2) == ["2", "0"]


def test_job_continues_after_all_but_its_driver_were_suspended(shoal: User) -> None:
    job, address = start_driver(shoal, "-n2 --heartbeat-timeout 2s", "exec launch_counter end")
    agents = [start_agent(shoal, address) for _ in range(2)]
    wait_until(lambda: shoal.get_status()["size"] == 2, "the first view")
    suspended_pids = set(shoal.list_processes()) - {job.popen.pid}
    for pid in suspended_pids:
        os.kill(pid, signal.SIGSTOP)
    job.wait_for_output("appears to be suspended")
    for pid in suspended_pids:
        os.kill(pid, signal.SIGCONT)
    job.wait_for_output("has resumed")
    assert "\nview 0, size 2" in shoal("status").out
    (shoal.home / "end").touch()
    assert_counter_totals(job.assert_exit(0), 2)
    for agent in agents:
        agent.assert_exit(0)
