"""Jobs of scripted members (scripted_member.c): real processes that execute a test's commands.

Each member checks its results against a reference computation. `assert_same_reply` checks that the
members' results match each other.
"""

import contextlib
import itertools
import json
import os
import select
import signal
import socket
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

from pidfd import open_pidfd, send_pidfd_signal
from polling import TIMEOUT_SECONDS, wait_until

KIB = 2**10
MIB = 2**20

# In the order of the enumerations in include/shoal.
COLLECTIVES = [
    *("barrier", "allreduce", "reduce", "broadcast", "broadcast_bytes"),
    *("allgather", "reduce_scatter", "gather", "scatter", "alltoall"),
]
KINDS = [*COLLECTIVES, "sync", "send", "receive"]
OPS = ["sum", "avg", "product", "min", "max", "and", "or", "xor", "custom"]
DTYPES = {
    **{"float32": 1, "float64": 2, "float16": 19, "bfloat16": 14, "complex64": 8, "complex128": 18},
    **{"int8": 6, "int16": 5, "int32": 3, "int64": 9, "bool": 10},
    **{"uint8": 4, "uint16": 17, "uint32": 22, "uint64": 23},
}

REDUCTIONS = ["allreduce", "reduce", "reduce_scatter"]
ROOTED_COLLECTIVES = ["reduce", "broadcast", "broadcast_bytes", "gather", "scatter"]
BLOCK_COLLECTIVES = ["allgather", "reduce_scatter", "gather", "scatter", "alltoall"]

# In "mixed", the even tasks share memory and each odd task acts as a separate host.
LAYOUTS = ["shm", "tcp", "mixed"]

_seeds = itertools.count(1)


def build_call(kind, count=0, dtype="float32", op="sum", **fields):
    """Returns a call command with a new seed. collective_case.h describes the fields."""
    numbers = {"kind": KINDS.index(kind), "dtype": DTYPES[dtype], "op": OPS.index(op)}
    return {"action": "call", "count": count, "seed": next(_seeds), **numbers, **fields}


def build_random_call(rng, size, kind, count, *arguments):
    """Returns a call with a random root, placement, block sizes, alignment and thread."""
    return build_call(
        kind,
        count,
        *arguments,
        root=rng.randrange(size),
        in_place=rng.random() < 0.5,
        unequal=kind in BLOCK_COLLECTIVES and rng.random() < 0.3,
        misalignment=rng.choice([0, 0, 1, 3, 8]),
        queued=rng.random() < 0.1,
    )


def build_command(action, **fields):
    return {"action": action, **fields}


def make_async(command, request=0):
    """Returns the non-blocking form of `command`, stored at request index `request`."""
    return command | {"action": "start", "request": request}


def inject_fault(command, stage, signal_number=signal.SIGKILL):
    """Makes the member raise a signal at `stage` of the call, or on return if it has fewer."""
    return command | {"inject": True, "stage": stage, "signal": signal_number}


class ScriptedMember:
    def __init__(self, connection):
        connection.settimeout(TIMEOUT_SECONDS)
        self._connection = connection
        self._lines = connection.makefile("rb")
        self._pending_commands = []
        hello = json.loads(self._lines.readline())
        self.pid, self.role = hello["pid"], hello["role"]
        self.task, self.attempt = int(hello["task"]), int(hello["attempt"])
        self.member = None
        self.open_command = build_command("open")
        self._pidfd = open_pidfd(self.pid)

    def __repr__(self):
        return f"<{self.role} {self.task}, member {self.member}>"

    def send(self, *commands):
        self._pending_commands.append(commands)
        self._connection.sendall(json.dumps(commands).encode() + b"\n")

    def read_replies(self):
        """Reads the replies to the oldest unanswered `send`."""
        line = self._lines.readline()
        assert line, f"{self} died during {self._pending_commands[0][:3]}"
        commands = self._pending_commands.pop(0)
        replies = [
            SimpleNamespace(command=command, process=self, **fields)
            for command, fields in zip(commands, json.loads(line), strict=True)
        ]
        for reply in replies:
            assert getattr(reply, "violation", None) is None, reply
            if reply.command["action"] == "open" and reply.code == "OK":
                self.member = reply.member
        return replies

    def read_reply(self):
        return self.read_replies()[-1]

    def request(self, *commands):
        self.send(*commands)
        return self.read_reply()

    def is_busy(self, seconds=0.1):
        """Returns whether no reply arrives within `seconds`."""
        return not select.select([self._connection], [], [], seconds)[0]

    def send_signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            send_pidfd_signal(self._pidfd, number)

    def wait_for_exit(self):
        assert select.select([self._pidfd], [], [], TIMEOUT_SECONDS)[0], f"{self} is still running"

    def kill(self):
        self.send_signal(signal.SIGKILL)
        self.wait_for_exit()

    def freeze(self):
        self.send_signal(signal.SIGSTOP)
        wait_until(lambda: self.read_status_field("State").startswith("T"), f"{self} is stopped")

    def close_input(self):
        """Makes the member close the group and exit 0 after its pending commands."""
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)

    def get_proc_path(self, name):
        return Path(f"/proc/{self.pid}/{name}")

    def read_status_field(self, field):
        lines = self.get_proc_path("status").read_text().splitlines()
        return next(line for line in lines if line.startswith(f"{field}:")).split(None, 1)[1]

    def read_environment(self):
        entries = os.fsdecode(self.get_proc_path("environ").read_bytes()).split("\0")
        return dict(entry.split("=", 1) for entry in entries if entry)

    def close(self):
        if self._pidfd is not None:
            self.send_signal(signal.SIGKILL)
            self._lines.close()
            self._connection.close()
            os.close(self._pidfd)
            self._pidfd = None


def assert_same_reply(replies):
    """Asserts that one call had the same outcome on all members. Returns the first reply."""

    def get_shared_fields(reply):
        if reply.code not in ("OK", "ABORTED") or not hasattr(reply, "lost"):
            return reply.code
        is_allreduce = reply.command.get("kind") == KINDS.index("allreduce")
        return reply.code, reply.epoch, reply.members, reply.joined, is_allreduce and reply.digest

    for reply in replies:
        assert get_shared_fields(reply) == get_shared_fields(replies[0]), (reply, replies[0])
        if reply.code == "OK" and hasattr(reply, "lost"):
            assert reply.members[reply.rank] == reply.process.member, reply
            assert reply.joined or reply.lost == replies[0].lost, (reply, replies[0])
    return replies[0]


def send_all(processes, *commands):
    for process in processes:
        process.send(*commands)


def collect_replies(processes):
    """Returns one reply for each command of the oldest `send_all`; all members must match."""
    return [
        assert_same_reply(column)
        for column in zip(*(p.read_replies() for p in processes), strict=True)
    ]


def run_and_assert_ok(processes, *commands):
    """Runs the commands on all members, and asserts success. Returns the last reply."""
    send_all(processes, *commands)
    replies = collect_replies(processes)
    for reply in replies:
        assert reply.code == "OK", reply
    return replies[-1]


def assert_fails(processes, command, code):
    """Runs a call on all members, and asserts that it fails with `code`. Returns the replies."""
    send_all(processes, command)
    replies = [process.read_reply() for process in processes]
    assert assert_same_reply(replies).code == code, replies
    return replies


def get_ids(processes):
    return [process.member for process in processes]


def exclude(processes, *removed):
    return [process for process in processes if process not in removed]


def run_first_sync(processes, count=100):
    """Runs the job's first sync, which copies rank 0's state to the other members."""
    sync = build_call("sync", count)
    for process in processes:
        process.send(sync | {"lacks_state": process is not processes[0]})
    assert collect_replies(processes)[0].code == "OK"


def admit_joiners(members, joiners, count=100):
    """Runs steps until all of `joiners` are in the view. Returns all members by rank."""
    sync = build_call("sync", count)
    for joiner in joiners:
        joiner.send(joiner.open_command, sync | {"lacks_state": True})
    members, waiting = list(members), list(joiners)

    def run_step():
        run_and_assert_ok(members, build_call("allreduce", 3))
        outcome = run_and_assert_ok(members, sync)
        for _ in range(outcome.joined):
            wait_until(lambda: not all(p.is_busy(0) for p in waiting), "a joiner replies")
            joiner = next(p for p in waiting if not p.is_busy(0))
            reply = joiner.read_reply()
            assert (reply.code, reply.members) == ("OK", outcome.members), reply
            waiting.remove(joiner)
            members.append(joiner)
        return not waiting

    wait_until(run_step, f"{joiners} have joined")
    return sorted(members, key=lambda process: process.member)


class Job:
    """`shoal run OPTIONS -- scripted_member`. `prefix` wraps the launcher, as for a test host."""

    def __init__(self, bin_dir, size, *options, layout="shm", prefix=(), env=None):
        self.bin_dir, self.layout = bin_dir, layout
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="shoal-")
        self.directory = Path(self._temporary_directory.name) / "job"
        self._output = Path(self._temporary_directory.name) / "output"
        self._program = [bin_dir / "scripted_member", f"{self._temporary_directory.name}/socket"]
        self._listener = socket.create_server(self._program[1], family=socket.AF_UNIX)
        self._listener.settimeout(TIMEOUT_SECONDS)
        self._processes, self._children = [], []
        self._max_size = int(str(size).split(":")[-1])
        if layout == "tcp":
            options += ("--env", "SHOAL_TRANSPORT=tcp")
        launcher = [bin_dir / "shoal", "run", "--dir", self.directory, "-n", size, *options]
        self.launcher = self.spawn([*prefix, *launcher, "--", *self._program], env)

    def spawn(self, command, env=None):
        """Starts a process that writes to the job's output, and does not outlive the test."""
        with self._output.open("ab") as output:
            self._children.append(
                subprocess.Popen(
                    list(map(str, command)),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=env,
                )
            )
        return self._children[-1]

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if failure:
            print(self.read_output())
        for process in self._children:
            process.kill()
            process.wait()
        for process in self._processes:
            process.close()
        self._listener.close()
        self._temporary_directory.cleanup()

    def accept_task(self):
        process = ScriptedMember(self._listener.accept()[0])
        if self.layout == "mixed" and process.task % 2:
            process.open_command["transport"] = "tcp"
        self._processes.append(process)
        return process

    def accept_tasks(self, count=None):
        """Waits for `count` tasks to start, by default all."""
        accepted = [self.accept_task() for _ in range(count or self._max_size)]
        return sorted(accepted, key=lambda process: (process.role, process.task))

    def accept_new_tasks(self, at_least):
        """Returns the newly started tasks, waiting until there are `at_least` of them."""
        accepted = []
        while len(accepted) < at_least or select.select([self._listener], [], [], 0)[0]:
            accepted.append(self.accept_task())
        return accepted

    def open(self, processes=None, **options):
        """Opens the group on these tasks, by default all. Returns them by rank."""
        processes = processes or self.accept_tasks()
        for process in processes:
            process.send(process.open_command | options)
        replies = [process.read_reply() for process in processes]
        for rank, reply in enumerate(replies):
            assert reply.code == "OK", reply
            assert (reply.rank, reply.members) == (rank, get_ids(processes)), reply
        return processes

    def clone_task(self, process):
        """Starts a process with the same task identity that the launcher does not supervise."""
        self.spawn(self._program, process.read_environment())
        return self.accept_task()

    def run_command(self, action, *arguments):
        command = [self.bin_dir / "shoal", action, self.directory, *map(str, arguments)]
        subprocess.run(command, check=True, timeout=TIMEOUT_SECONDS)

    def read_output(self):
        return self._output.read_text(errors="replace")

    def wait_for_output(self, text):
        wait_until(lambda: text in self.read_output(), f'the output contains "{text}"')

    def read_status(self):
        """Returns the job's status document, which is empty until the driver has written one."""
        try:
            return json.loads((self.directory / "status.json").read_text())
        except FileNotFoundError:
            return {}

    def wait_for_state(self, process, state):
        def has_state():
            tasks = self.read_status().get("tasks")
            return tasks and tasks[process.task]["state"] == state

        wait_until(has_state, f"{process} is {state}")

    def finish(self):
        """Closes the group on every member, and returns the launcher's exit status."""
        for process in self._processes:
            process.close_input()
        return self.launcher.wait(TIMEOUT_SECONDS)
