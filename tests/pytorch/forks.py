"""Runs a function in a forked process, so that each member need not import PyTorch again."""

import multiprocessing
import os
import pickle

import shoal
import torch
import torch._dynamo  # Optimizers import this on first use, which takes seconds.
from polling import wait_until
from python_jobs import TIMEOUT_SECONDS

_context = multiprocessing.get_context("fork")
torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.


class Fork:
    def __init__(self, function, *arguments, env=None):
        self._results, sender = _context.Pipe(duplex=False)

        def main():
            os.environ.update(env or {})
            try:
                sender.send_bytes(pickle.dumps(function(*arguments)))
            except shoal.Error as error:
                sender.send_bytes(pickle.dumps(error))

        self._process = _context.Process(target=main)
        self._process.start()
        sender.close()

    def get_result(self):
        """Asserts exit status 0, and returns the function's result or the shoal.Error it raised."""
        assert self._results.poll(TIMEOUT_SECONDS)
        result = pickle.loads(self._results.recv_bytes())
        assert self.get_exit_status() == 0
        return result

    def get_exit_status(self):
        self._process.join(TIMEOUT_SECONDS)
        return self._process.exitcode

    @staticmethod
    def wait_for_failure(forks, status):
        """Waits until one of `forks` fails, and returns the index of one with exit `status`."""

        def get_statuses():
            return [fork._process.exitcode for fork in forks]

        wait_until(lambda: any(get_statuses()), "a fork fails", TIMEOUT_SECONDS)
        return get_statuses().index(status)
