"""Runs the tasks of a real `shoal run` as forks of the test, which has imported PyTorch already.

The task's program is this file. It passes its environment and output to the server, forwards
signals to the forked process, and exits as that process does. To start quickly, it leaves the
server's imports to the functions that need them.
"""

import contextlib
import json
import os
import signal
import socket
import sys

MESSAGE_BYTES_MAX = 1 << 17


@contextlib.contextmanager
def serve_forks(function):
    """Yields a command that runs `function` in a fork of this process."""
    import multiprocessing

    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind("")  # The kernel chooses an abstract address.
        listener.listen()
        context = multiprocessing.get_context("fork")
        server = context.Process(target=accept_tasks, args=(context, listener, function))
        server.start()
        try:
            yield [sys.executable, "-S", "-I", __file__, listener.getsockname()[1:].decode()]
        finally:
            server.kill()
            server.join()


def accept_tasks(context, listener, function):
    while True:
        with listener.accept()[0] as connection:
            context.Process(target=supervise_task, args=(context, connection, function)).start()


def supervise_task(context, connection, function):
    import logging
    import threading

    environment, descriptors, _, _ = socket.recv_fds(connection, MESSAGE_BYTES_MAX, 2)

    def main():
        os.setpgid(0, 0)
        os.environ.update(json.loads(environment))
        for target, descriptor in enumerate(descriptors, 1):
            os.dup2(descriptor, target)
        # These undo pytest's capturing.
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
        sys.stdout.reconfigure(line_buffering=True)
        logging.root.handlers.clear()
        function()

    process = context.Process(target=main)
    process.start()
    threading.Thread(target=forward_signals, args=(connection, process), daemon=True).start()
    process.join()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)  # A killed member leaves its loader's workers.
    with contextlib.suppress(BrokenPipeError):
        connection.send(str(process.exitcode).encode())


def forward_signals(connection, process):
    with contextlib.suppress(ConnectionResetError, ProcessLookupError):
        while message := connection.recv(1):
            os.kill(process.pid, message[0])
    process.kill()


def run_task(address):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(f"\0{address}")
        socket.send_fds(connection, [json.dumps(dict(os.environ)).encode()], [1, 2])
        for number in signal.SIGTERM, signal.SIGUSR1:
            signal.signal(number, lambda number, _: connection.send(bytes([number])))
        exit_code = int(connection.recv(MESSAGE_BYTES_MAX))
    if exit_code < 0:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(-exit_code)
    sys.exit(exit_code)


if __name__ == "__main__":
    run_task(sys.argv[1])
