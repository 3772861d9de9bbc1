"""Starts task servers for tests and benchmarks: Shoal's, or TensorFlow's own ("stock").

    cluster = make_cluster(ps=1, client=1)
    with TaskServer("shoal", cluster, "ps", 0, bin_dir=bin_dir) as server:
        server.wait_until_ready()

Start all servers of a test before waiting for any, since a stock server takes seconds to start.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from polling import wait_until

STOCK_SERVER_PROGRAM = """
import json, sys, tensorflow as tf
cluster, job, index = json.loads(sys.argv[1]), sys.argv[2], int(sys.argv[3])
tf.distribute.Server(cluster, job_name=job, task_index=index, protocol="grpc").join()
"""
QUIET_TENSORFLOW = {"NO_GCE_CHECK": "true", "TF_CPP_MIN_LOG_LEVEL": "3"}
START_TIMEOUT_SECONDS = 180

_reserved_sockets = []


def reserve_address():
    """Returns a loopback HOST:PORT that the kernel will not reassign until this process exits."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    _reserved_sockets.append(reservation)
    return f"127.0.0.1:{reservation.getsockname()[1]}"


def make_cluster(**task_counts):
    return {job: [reserve_address() for _ in range(count)] for job, count in task_counts.items()}


def is_listening(address):
    host, port = address.rsplit(":", 1)
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


def get_cpu_seconds(pid):
    """Returns the CPU time of all threads of process `pid`, with nanosecond resolution."""
    process_clock = (~pid << 3) | 2  # The clock id that clock_getcpuclockid() returns.
    return time.clock_gettime(process_clock)


class TaskServer:
    """A server process. `kind` is "shoal" or "stock".

    `flags` are passed to `shoal serve`, and `prefix` wraps that command, as for a test host.
    """

    def __init__(
        self, kind, cluster, job="ps", index=0, *, bin_dir=None, flags=(), prefix=(), **popen
    ):
        self.cluster = cluster
        self.address = cluster[job][index]
        spec = json.dumps(cluster)
        if kind == "stock":
            self._command = [sys.executable, "-c", STOCK_SERVER_PROGRAM, spec, job, str(index)]
        else:
            task = ["--cluster-spec", spec, "--job-name", job, "--task-index", str(index)]
            self._command = [*prefix, Path(bin_dir) / "shoal", "serve", *task, *flags]
        self._popen = popen | {"env": popen.get("env", dict(os.environ)) | QUIET_TENSORFLOW}
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115 - close() closes it.
        self.start()

    def start(self):
        self.process = subprocess.Popen(
            self._command, stdout=self._log, stderr=self._log, **self._popen
        )

    def wait_until_ready(self):
        def is_ready():
            assert self.process.poll() is None, self.read_log()
            return is_listening(self.address)

        wait_until(is_ready, f"a server listens at {self.address}", START_TIMEOUT_SECONDS)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def read_log(self):
        self._log.seek(0)
        return self._log.read()

    def get_resident_bytes(self):
        pages = Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]
        return int(pages) * os.sysconf("SC_PAGE_SIZE")

    def get_peak_resident_bytes(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024

    def get_cpu_seconds(self):
        return get_cpu_seconds(self.process.pid)

    def close(self):
        """Terminates the server. Fails if it crashed or a sanitizer reported an error."""
        self.process.terminate()
        status = self.process.wait()
        with self._log:
            assert status in (0, -signal.SIGTERM, -signal.SIGKILL), self.read_log()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
