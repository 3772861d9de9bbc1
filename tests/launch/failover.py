"""A job with --listen whose driver the tests kill, freeze and replace."""

import json
import os
import random
import signal
import time
from typing import Any

from launch.jobs import Process, User
from polling import wait_until

SECRET = {"SHOAL_SECRET": "known beforehand"}
COUNTER_SCRIPT = "exec launch_counter end"


class ListeningJob:
    """Starts the driver, and one agent for each of `slot_counts`. `driver` is the latest one."""

    def __init__(
        self, shoal: User, options: str, script: str, slot_counts: tuple[int, ...] = (1,)
    ) -> None:
        self.shoal = shoal
        self.directory = shoal.home / "job"
        options = f"--listen 127.0.0.1 --dir job {options}"
        self.driver = shoal.start_script(options, script, env=SECRET)
        self.address = self.driver.wait_for_output(r"shoal agent (\S+) -n K")[0]
        self.agents = [self.start_agent(count) for count in slot_counts]

    def start_agent(self, slot_count: int = 1) -> Process:
        environment = SECRET | {"TMPDIR": str(self.shoal.home)}
        return self.shoal.start("agent", self.address, f"-n{slot_count}", env=environment)

    def kill_driver(self) -> None:
        self.driver.send_signal(signal.SIGKILL)
        self.driver.assert_exit(-signal.SIGKILL)

    def resume(self) -> Process:
        self.driver = self.shoal.start("resume", "job")
        self.driver.wait_for_output("has taken over")
        return self.driver

    def get_status(self) -> dict[str, Any]:
        return self.shoal.get_status("job")

    def wait_for_size(self, size: int) -> dict[str, Any]:
        """Waits until the current driver has a view of `size`, and returns the status."""

        def get_matching_status() -> dict[str, Any] | None:
            status = self.get_status()
            return status if status["state"] == "running" and status["size"] == size else None

        return wait_until(get_matching_status, f"a view of size {size}")

    def wait_for_members(self, attempts: list[int]) -> None:
        """Waits until each task is in the view, with the attempt that `attempts` has for it."""

        def list_attempts() -> list[int]:
            return [task["attempt"] for task in self.get_status()["tasks"] if "rank" in task]

        wait_until(lambda: list_attempts() == attempts, f"members with the attempts {attempts}")

    def read_log(self, name: str) -> str:
        return (self.directory / "logs" / name).read_text()

    def list_events(self, kind: str) -> list[dict[str, Any]]:
        events = map(json.loads, (self.directory / "events.jsonl").read_text().splitlines())
        return [event for event in events if event["event"] == kind]

    def finish_counters(self, member_count: int) -> dict[str, Any]:
        """Ends a job of launch_counter tasks, checks their totals, and returns the final status."""
        (self.shoal.home / "end").touch()
        self.driver.assert_exit(0)
        logs = "".join(log.read_text() for log in (self.directory / "logs").glob("*.stdout"))
        results = [line.split() for line in logs.splitlines() if line.startswith("steps ")]
        assert results == [results[0]] * member_count
        assert int(results[0][3]) == int(results[0][1]) * 5050
        self.shoal.wait_for_no_processes()
        return self.get_status()


def kill_drivers_repeatedly(shoal: User, kill_count: int) -> None:
    """Kills drivers at random moments, also during takeovers and the recoveries from deaths of
    members, and checks that only those members were restarted."""
    generator = random.Random(os.environ.get("KILL_SEED", "1"))
    options = "-n 2:4 --here 1 --restarts 1000"
    job = ListeningJob(shoal, options, COUNTER_SCRIPT, (2, 1))
    expected_attempts = [0] * 4
    for kill_index in range(kill_count):
        if kill_index % 4 == 0:
            job.wait_for_members(expected_attempts)
            victim = generator.choice(job.get_status()["tasks"])
            os.kill(victim["pid"], signal.SIGKILL)
            expected_attempts[victim["index"]] += 1
        # The delay only varies the step at which the driver dies.
        time.sleep(generator.choice([0.002, 0.02, 0.3]) * generator.random())
        job.kill_driver()
        job.resume()
    job.wait_for_members(expected_attempts)
    status = job.finish_counters(4)
    assert [task["attempt"] for task in status["tasks"]] == expected_attempts
    assert status["term"] == kill_count + 1
