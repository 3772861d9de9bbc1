"""Jobs that outlive their driver: `shoal resume`, fencing, and the record."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from launch.failover import COUNTER_SCRIPT, ListeningJob, kill_drivers_repeatedly
from launch.jobs import IDLE_SCRIPT, User, wait_for_spare
from polling import wait_until

RESUMING_PROGRAM = """
import shoal, signal
with shoal.Group() as group:
    group.set_resumable(True)
    group.sync()
    print(f"must_resume={group.must_resume}")
    if not group.must_resume:
        signal.pause()
"""

CLIENT_PROGRAM = """
import numpy, pathlib, shoal, time
with shoal.Client() as client:
    client.variable("x", shape=(1,), dtype="float32").assign(numpy.full(1, 7, "float32"))
print("stored")
while not pathlib.Path("go").exists():
    time.sleep(0.01)
with shoal.Client() as client:
    print("value", client.variable("x", shape=(1,), dtype="float32").read()[0])
pathlib.Path("read").touch()
"""


def wait_for_file(name: str) -> str:
    """Returns a shell command that waits until the file `name` exists."""
    return f"until [ -e {name} ]; do sleep 0.01; done"


def list_pids(status: dict) -> list[int]:
    return [task["pid"] for task in status["tasks"]]


def test_new_driver_adopts_tasks_and_continues_the_event_log(shoal: User) -> None:
    job = ListeningJob(shoal, "-n 3 --here 1", COUNTER_SCRIPT, (2,))
    before = job.wait_for_size(3)
    wait_until(lambda: job.list_events("view"), "the event of the first view")
    job.kill_driver()

    status = job.get_status()
    assert status["state"] == "driverless"
    assert 0 < status["remaining_ms"] <= 300_000
    assert re.search(r"driver is missing.* \d+ s more.*shoal resume", shoal("status", "job").out)
    assert "still using" in shoal("run", "--dir=job", "true", status=1).err

    job.resume()
    after = job.finish_counters(3)
    assert list_pids(after) == list_pids(before)
    assert (after["term"], after["started_ms"]) == (2, before["started_ms"])
    for kind in ("job_started", "view", "driver_replaced", "job_ended"):
        assert len(job.list_events(kind)) == 1, kind
    job.agents[0].assert_exit(0)
    assert "has ended" in shoal("resume", "job", status=1).err
    shoal("prune", "--older-than=0")
    assert not job.directory.exists()


def test_repeated_kills_restart_no_task(shoal: User) -> None:
    kill_drivers_repeatedly(shoal, 8)


def test_program_finishes_without_a_driver_and_its_status_is_kept(shoal: User) -> None:
    job = ListeningJob(shoal, "-n 2", "launch_counter end; exit 7", (2,))
    job.wait_for_size(2)
    job.kill_driver()
    (shoal.home / "end").touch()
    wait_until(lambda: len(list(shoal.home.glob("end.closed.*"))) == 2, "both groups to close")
    assert "exited with status 7" in job.resume().assert_exit(7).err
    assert "total" in job.read_log("worker-1.0.stdout")


def test_death_without_a_driver_is_recovered_with_the_same_counts(shoal: User) -> None:
    job = ListeningJob(shoal, "-n 1:3 --restarts 1", COUNTER_SCRIPT, (3,))
    os.kill(job.wait_for_size(3)["tasks"][2]["pid"], signal.SIGKILL)
    job.wait_for_members([0, 0, 1])
    tasks = job.get_status()["tasks"]
    job.kill_driver()
    os.kill(tasks[1]["pid"], signal.SIGKILL)
    os.kill(tasks[2]["pid"], signal.SIGKILL)

    job.resume().wait_for_output("worker 2 has no restarts left")
    job.wait_for_members([0, 1])
    assert job.get_status()["tasks"][1]["member"] == 4
    job.finish_counters(2)


def test_agent_that_died_without_a_driver_is_removed(shoal: User) -> None:
    job = ListeningJob(shoal, "-n 1:2 --heartbeat-timeout 1h", COUNTER_SCRIPT, (1, 1))
    job.wait_for_size(2)
    job.kill_driver()
    job.agents[1].send_signal(signal.SIGKILL)
    job.resume().wait_for_output("did not reconnect")
    job.wait_for_size(1)
    job.finish_counters(1)


def test_new_driver_waits_until_a_peer_reaches_it(shoal: User) -> None:
    job = ListeningJob(shoal, "-n 2 --heartbeat-timeout 2s", COUNTER_SCRIPT, (2,))
    pids = [job.agents[0].popen.pid, *(task["pid"] for task in job.wait_for_size(2)["tasks"])]
    job.kill_driver()
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        job.resume().wait_for_output("no agent or member has sent a heartbeat for 2 s; waiting")
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
    assert [task["attempt"] for task in job.finish_counters(2)["tasks"]] == [0, 0]


def test_new_driver_does_not_wait_if_every_agent_has_died(shoal: User) -> None:
    job = ListeningJob(shoal, "-n 1:2 --heartbeat-timeout 1h", COUNTER_SCRIPT, (2,))
    job.wait_for_size(2)
    job.kill_driver()
    job.agents[0].send_signal(signal.SIGKILL)
    shoal.wait_for_no_processes()
    job.resume().wait_for_output("did not reconnect")


def test_scale_and_spares_survive_a_takeover(shoal: User) -> None:
    job = ListeningJob(shoal, "-n 1:3 --spares 1", COUNTER_SCRIPT, (4,))
    job.wait_for_size(3)
    shoal("scale", "job", "2")
    job.wait_for_size(2)
    spare = wait_for_spare(shoal)
    job.kill_driver()
    job.resume()
    os.kill(job.wait_for_size(2)["tasks"][0]["pid"], signal.SIGKILL)
    wait_until(lambda: "rank" in job.get_status()["tasks"][spare["index"]], "the promotion")
    assert job.wait_for_size(2)["tasks"][spare["index"]]["pid"] == spare["pid"]
    job.finish_counters(2)


def test_checkpoint_policy_survives_a_takeover(shoal: User) -> None:
    (shoal.home / "program.py").write_text(RESUMING_PROGRAM)
    script = f"PYTHONPATH={shoal.bin_dir.parent}/python exec {sys.executable} program.py"
    job = ListeningJob(shoal, "-n 1:1", script)
    job.driver.wait_for_output("must_resume=False")
    shoal("scale", "job", "1")  # Its reply waits for the record.
    (task,) = job.get_status()["tasks"]
    job.kill_driver()
    os.kill(task["pid"], signal.SIGKILL)
    assert "must_resume=True" in job.resume().assert_exit(0).out


def test_server_keeps_its_variables_without_a_driver(shoal: User) -> None:
    (shoal.home / "program.py").write_text(CLIENT_PROGRAM)
    script = f"PYTHONPATH={shoal.bin_dir.parent}/python exec {sys.executable} program.py"
    job = ListeningJob(shoal, "--serve ps=1 --engine native", script, (2,))
    job.driver.wait_for_output("stored")
    job.kill_driver()
    (shoal.home / "go").touch()
    wait_until((shoal.home / "read").exists, "a new client to read the variable")
    assert "value 7.0" in job.resume().assert_exit(0).out


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_output_neither_blocks_nor_is_lost_nor_repeated(shoal: User, signal_number: int) -> None:
    script = f"seq 1000000; {wait_for_file('go')}; seq 1000001 3000000; touch printed"
    job = ListeningJob(shoal, "", script)
    job.driver.wait_for_output(r"\] 1$")
    previous = job.driver
    previous.send_signal(signal_number)
    (shoal.home / "go").touch()
    wait_until((shoal.home / "printed").exists, "the task to print without a driver")
    job.driver = shoal.start("resume", "job", stdout=subprocess.DEVNULL).assert_exit(0)
    previous.send_signal(signal.SIGCONT)
    previous.popen.wait()
    log = (job.directory / "logs/worker-0.0.stdout").read_bytes()
    assert log == subprocess.check_output(["seq", "3000000"])


def test_frozen_driver_is_fenced(shoal: User) -> None:
    job = ListeningJob(shoal, "-n 1:2", COUNTER_SCRIPT, (2,))
    tasks = job.wait_for_size(2)["tasks"]
    frozen = job.driver
    frozen.send_signal(signal.SIGSTOP)
    job.resume()
    os.kill(tasks[1]["pid"], signal.SIGKILL)
    job.wait_for_members([0, 1])
    frozen.send_signal(signal.SIGCONT)
    assert "has been replaced" in frozen.assert_exit(1).err
    assert job.finish_counters(2)["tasks"][0]["pid"] == tasks[0]["pid"]


def test_superseded_driver_does_not_store_the_loss_of_its_agents(shoal: User) -> None:
    job = ListeningJob(shoal, "-n 1:2", COUNTER_SCRIPT, (1, 1))
    job.wait_for_size(2)
    job.driver.send_signal(signal.SIGSTOP)
    record_directory = job.directory / "driver-record"
    expected_record = (record_directory / "1.0").read_bytes()
    (record_directory / "2.0").touch()  # The claim of a successor that died before it wrote.
    job.agents[1].send_signal(signal.SIGKILL)
    job.agents[1].assert_exit(-signal.SIGKILL)
    job.driver.send_signal(signal.SIGCONT)
    assert "has been replaced" in job.driver.assert_exit(1).err
    assert (record_directory / "1.0").read_bytes() == expected_record


def test_frozen_driver_continues_if_it_has_no_successor(shoal: User) -> None:
    job = ListeningJob(shoal, "-n 2 --heartbeat-timeout 2s", COUNTER_SCRIPT, (2,))
    job.wait_for_size(2)
    job.driver.send_signal(signal.SIGSTOP)
    job.agents[0].wait_for_output("driver of job .* is missing")
    job.driver.send_signal(signal.SIGCONT)
    assert job.finish_counters(2)["term"] == 1


def test_simultaneous_resumes_leave_one_driver(shoal: User) -> None:
    job = ListeningJob(shoal, "-n 2", COUNTER_SCRIPT, (2,))
    job.wait_for_size(2)
    assert "it has a driver" in shoal("resume", "job", status=1).err
    job.kill_driver()
    drivers = [shoal.start("resume", "job") for _ in range(3)]
    wait_until(lambda: sum(each.popen.poll() == 1 for each in drivers) == 2, "two to give up")
    (job.driver,) = (each for each in drivers if each.popen.poll() is None)
    job.finish_counters(2)


def test_job_continues_after_a_hangup_and_can_be_resumed(shoal: User) -> None:
    job = ListeningJob(shoal, "-n 2 --here 2", COUNTER_SCRIPT, ())
    job.wait_for_size(2)
    previous = job.driver
    previous.send_signal(signal.SIGHUP)
    previous.wait_for_output("continues after SIGHUP")
    job.resume()
    previous.assert_exit(1)
    job.finish_counters(2)


def test_detached_resume_returns_and_interrupt_stops_a_resumed_job(shoal: User) -> None:
    job = ListeningJob(shoal, "", IDLE_SCRIPT)
    job.driver.wait_for_output("up$")
    job.kill_driver()
    job.resume().send_signal(signal.SIGINT)
    job.driver.assert_exit(130)
    shoal.wait_for_no_processes()

    job = ListeningJob(shoal, "", IDLE_SCRIPT)
    job.driver.wait_for_output("up$")
    job.kill_driver()
    assert shoal("resume", "--detach", "job").out.strip() == job.get_status()["id"]
    assert job.get_status()["state"] == "running"


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_stop_needs_no_driver(shoal: User, signal_number: int) -> None:
    job = ListeningJob(
        shoal, "-n 2 --here 1", f"trap 'echo saved; exit' TERM; {IDLE_SCRIPT} & wait"
    )
    job.driver.wait_for_output("up$", 2)
    job.driver.send_signal(signal_number)
    shoal("stop", "job")
    job.agents[0].assert_exit(0)
    job.driver.send_signal(signal.SIGCONT)
    shoal.wait_for_no_processes()
    assert job.get_status()["state"] == "stopped"
    assert job.read_log("worker-0.0.stdout") == "up\nsaved\n"


def test_agent_stops_tasks_after_the_timeout_and_keeps_their_output(shoal: User) -> None:
    script = f"trap 'echo last words; exit' TERM; {IDLE_SCRIPT} & wait"
    job = ListeningJob(shoal, "--driver-timeout 500ms", script)
    job.driver.wait_for_output("up$")
    job.kill_driver()
    messages = job.agents[0].assert_exit(1).err
    assert "no driver took over within 0.5 s (--driver-timeout)" in messages
    (directory,) = re.findall(r"no driver received is in (\S+)", messages)
    assert (Path(directory) / "worker-0.0.stdout").read_text().endswith("last words\n")
    shoal.wait_for_no_processes()
    wait_until(lambda: job.get_status()["state"] == "lost", "the job to be lost")
    assert "has ended" in shoal("resume", "job", status=1).err


def test_local_job_cannot_be_resumed(shoal: User) -> None:
    job = shoal.start_script("--dir job", IDLE_SCRIPT)
    job.wait_for_output("up$")
    job.send_signal(signal.SIGKILL)
    shoal.wait_for_no_processes()
    assert "ends with its driver" in shoal("resume", "job", status=1).err


@pytest.mark.parametrize("copy", [0, 1])
def test_either_copy_of_the_record_may_be_truncated(shoal: User, copy: int) -> None:
    job = ListeningJob(shoal, "-n 2", COUNTER_SCRIPT, (2,))
    job.wait_for_size(2)
    job.kill_driver()
    os.truncate(job.directory / f"driver-record/1.{copy}", 100)
    job.resume()
    job.finish_counters(2)


def test_resume_without_an_intact_record_fails_and_leaves_the_tasks(shoal: User) -> None:
    job = ListeningJob(shoal, "", IDLE_SCRIPT)
    job.driver.wait_for_output("up$")
    job.kill_driver()
    for file in (job.directory / "driver-record").glob("1.*"):
        os.truncate(file, 100)
    assert "truncated to 100" in shoal("resume", "job", status=1).err
    assert job.get_status()["state"] == "driverless"
    assert job.agents[0].popen.poll() is None


def test_record_is_written_on_a_full_disk(shoal: User, disk: Path) -> None:
    (shoal.home / "job").symlink_to(disk)
    job = ListeningJob(shoal, "-n 1:2", COUNTER_SCRIPT, (2,))
    victim = job.wait_for_size(2)["tasks"][1]
    fill = [*shoal.command[:-1], "sh", "-c", f"cat /dev/zero > {disk}/filler"]
    shoal.spawn(*fill).assert_exit(1)
    os.kill(victim["pid"], signal.SIGKILL)
    job.wait_for_members([0, 1])
    job.kill_driver()
    shoal.spawn(*shoal.command[:-1], "rm", disk / "filler").assert_exit(0)
    job.resume()
    job.wait_for_members([0, 1])
    (shoal.home / "end").touch()
    job.driver.assert_exit(0)


def test_record_that_cannot_be_written_is_discarded(shoal: User) -> None:
    job = ListeningJob(shoal, "-n 1:2", COUNTER_SCRIPT, (2,))
    victim = job.wait_for_size(2)["tasks"][1]
    subprocess.run(["prlimit", f"--pid={job.driver.popen.pid}", "--fsize=100"], check=True)
    os.kill(victim["pid"], signal.SIGKILL)
    job.wait_for_members([0, 1])
    job.kill_driver()
    assert "no usable record" in shoal("resume", "job", status=1).err
