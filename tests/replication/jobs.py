"""A local job of replicated ps tasks, and ways to make them fail."""

import contextlib
import os
import signal

import shoal
from polling import wait_until


class ServerJob:
    """Runs until `user` is closed. With a `program`, the job has a chief that runs it."""

    def __init__(self, user, server_count, *options, program=("sleep", "100000"), **start_options):
        self.user = user
        roles = ("--role", "chief=1", "--serve", f"ps={server_count}")
        self.process = user.start("run", *roles, *options, "--", *program, **start_options)
        self.process.wait_for_output("serving /job:ps", server_count)
        self.addresses = wait_until(lambda: self.get_status()["cluster"].get("ps"), "the cluster")

    def get_status(self):
        assert self.process.popen.poll() is None, self.process.err
        return self.user.get_status()

    def open_client(self, **options):
        return shoal.Client(self.addresses, **options)

    def get_pid(self, index):
        """Waits until ps `index` is running, and returns its pid."""

        def find_pid():
            task = next(
                task
                for task in self.get_status()["tasks"]
                if (task["role"], task["index"]) == ("ps", index)
            )
            pid = task.get("pid")
            return task["state"] == "running" and os.path.exists(f"/proc/{pid}") and pid

        return wait_until(find_pid, f"ps {index} to run")

    def send_signal(self, index, signal_number):
        pid = self.get_pid(index)
        os.kill(pid, signal_number)
        return pid

    def kill(self, *indexes):
        """Kills the servers together, and waits until the driver has noticed."""
        pids = [self.send_signal(index, signal.SIGSTOP) for index in indexes]
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.wait_for_exits(*pids)

    def wait_for_exits(self, *pids):
        def list_running_pids():
            tasks = self.get_status()["tasks"]
            return {task.get("pid") for task in tasks if task["state"] == "running"}

        wait_until(lambda: list_running_pids().isdisjoint(pids), f"the exits of {pids}")

    def list_copies(self):
        """Returns the servers of each shard's complete copies, the primary first."""
        return [shard["copies"] for shard in self.get_status()["shards"]]

    def wait_until_replicated(self):
        wait_until(
            lambda: all(shard["replicated"] for shard in self.get_status()["shards"]),
            "every shard to have its copies",
        )
