"""An elastic job of forked members, for tests of shoal.torch.Elastic."""

import os
import signal
from collections import Counter

import shoal
from pytorch.forks import Fork


def kill_self(*_):
    os.kill(os.getpid(), signal.SIGKILL)


class Job:
    """An elastic job whose members are forked processes. The test acts as the launcher."""

    def __init__(self, size, min_size, **driver_options):
        self._driver = shoal.Driver(size, min_size=min_size, **driver_options)
        self._credentials = {"driver": self._driver.address, "secret": self._driver.secret}
        self._size = size
        self._attempts = Counter()

    def open_group(self, task, attempt):
        return shoal.Group(task_index=task, attempt=attempt, **self._credentials)

    def start(self, task, function):
        attempt = self._attempts[task]
        self._attempts[task] += 1

        def main():
            with self.open_group(task, attempt) as group:
                # On a slow machine the job may have started at its minimum size.
                while attempt == 0 and group.sync().size < self._size:
                    group.barrier()
                return function(group)

        return Fork(main)

    def start_all(self, function):
        return [self.start(task, function) for task in range(self._size)]

    def close(self):
        self._driver.abort()
        self._driver.close()


def wait_for_killed_task(members):
    """Waits until a member is killed, and returns its task index."""
    return Fork.wait_for_failure(members, -signal.SIGKILL)
