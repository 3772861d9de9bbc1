"""Which Unix users a server admits, on test hosts in network namespaces. It needs root."""

import contextlib
import json
import os
import pwd
import secrets
import signal
import subprocess
import sys

import pytest
from hosts.network import Network
from polling import wait_until

PORT = 2222
ROOT, OWNER, GUEST, OTHER = 0, 61001, 61002, 61003
NOBODY = pwd.getpwnam("nobody").pw_uid

# Prints whether the server sends its HTTP/2 settings.
PROBE_PROGRAM = r"""
import socket, sys
host, port = sys.argv[1].rsplit(":", 1)
try:
    with socket.create_connection((host.strip("[]"), int(port))) as connection:
        connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0")
        print("served" if connection.recv(1) else "refused")
except ConnectionRefusedError:
    print("not listening")
except ConnectionError:
    print("refused")
"""

# Prints each way in which it can listen on a port.
LISTEN_PROGRAM = """
import contextlib, itertools, socket, sys
for (family, host), options in itertools.product(
    [(socket.AF_INET, "127.0.0.1"), (socket.AF_INET, ""), (socket.AF_INET6, "::")],
    [["SO_REUSEADDR"], ["SO_REUSEPORT"], ["SO_REUSEADDR", "SO_REUSEPORT"]],
):
    with socket.socket(family) as listener, contextlib.suppress(OSError):
        for option in options:
            listener.setsockopt(socket.SOL_SOCKET, getattr(socket, option), 1)
        listener.bind((host, int(sys.argv[1])))
        listener.listen()
        print(host, options)
"""

PYTHON_SERVER_PROGRAM = f"""
import shoal, signal
server = shoal.Server({{"ps": ["127.0.0.1:{PORT}"]}}, allow_users=[{GUEST}, "nobody"])
print("serving", flush=True)
signal.pause()
"""


def build_user_prefix(uid):
    """The capability lets the user reach the build and the test's directory, which are root's."""
    capability = ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
    capability.append("--securebits=+no_setuid_fixup")  # Makes it apply to access() too.
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", *capability]


def run_program(host, uid, program, argument):
    command = [*host.command, *build_user_prefix(uid), sys.executable, "-SIc", program, argument]
    return subprocess.check_output(command, text=True, timeout=60).strip()


def probe_server(host, uid, address):
    return run_program(host, uid, PROBE_PROGRAM, address)


def find_admitted_users(host, address, uids=(ROOT, OWNER, GUEST, OTHER)):
    results = {uid: probe_server(host, uid, address) for uid in uids}
    assert set(results.values()) <= {"served", "refused"}
    return {uid for uid, result in results.items() if result == "served"}


class Processes:
    """Runs commands on test hosts, with all of their output in one log."""

    def __init__(self, shoal, directory, stack):
        self.shoal = shoal
        self.directory = directory
        self._stack = stack
        self._log = stack.enter_context((directory / "log").open("a"))
        self._environment = os.environ | {
            "SHOAL_SECRET": secrets.token_hex(32),
            "XDG_STATE_HOME": str(directory / "state"),
        }

    def start(self, host, uid, *command, users=None):
        """`users` maps names to ids, and replaces /etc/passwd for the command."""
        prefix = list(host.command)
        if users is not None:
            passwd = self.directory / f"passwd-{host.name}"
            passwd.write_text("".join(f"{name}:x:{id_}:1::/:\n" for name, id_ in users.items()))
            script = 'mount --bind "$0" /etc/passwd; exec "$@"'
            prefix += ["unshare", "--mount", "sh", "-ec", script, passwd]
        process = subprocess.Popen(
            [*prefix, *build_user_prefix(uid), *command],
            cwd=self.directory,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
        )
        self._stack.enter_context(process)
        self._stack.callback(process.terminate)
        return process

    def read_log(self):
        return (self.directory / "log").read_text()

    def wait_for_log(self, text):
        wait_until(lambda: text in self.read_log(), f"the log has {text!r}")

    def wait_for_job_server(self):
        """Returns the address of the job's only server."""
        self.wait_for_log(" engine\n")
        return self.read_log().split("grpc://")[1].split()[0]


@pytest.fixture(scope="module")
def network():
    with Network(4, multi_user=True) as network:
        yield network


@pytest.fixture
def processes(bin_dir, tmp_path):
    with contextlib.ExitStack() as stack:
        processes = Processes(bin_dir / "shoal", tmp_path, stack)
        yield processes
        print(processes.read_log())


def start_server(processes, host, *flags, prefix=(), uid=OWNER):
    spec = json.dumps({"ps": [f"[::]:{PORT}"], "worker": ["10.0.0.2:1"]})
    command = [processes.shoal, "serve", "--cluster-spec", spec, "--job-name=ps", *flags]
    processes.start(host, uid, *prefix, *command)
    processes.wait_for_log("serving")


# ---- One host ----


@pytest.mark.parametrize("engine", ["native", "tensorflow"])
def test_only_the_owner_is_admitted_at_any_address_of_the_host(processes, network, engine):
    host = network.hosts[0]
    start_server(processes, host, f"--engine={engine}", "--allow=::/0")
    for name in ["127.0.0.1", "127.0.0.9", "[::1]", host.address, f"[{host.address6}]"]:
        assert find_admitted_users(host, f"{name}:{PORT}", [ROOT, OWNER, OTHER]) == {OWNER}
    assert f"--allow-user {OTHER} admits" in processes.read_log()
    assert "--allow-user root admits" in processes.read_log()


def test_allow_user_takes_a_name_or_an_id(processes, network):
    host = network.hosts[0]
    start_server(processes, host, "--allow-user=root", f"--allow-user={GUEST}")
    assert find_admitted_users(host, f"127.0.0.1:{PORT}") == {ROOT, OWNER, GUEST}


def test_python_server_admits_allow_users(processes, network, bin_dir):
    host = network.hosts[0]
    python = ["env", f"PYTHONPATH={bin_dir.parent / 'python'}", sys.executable, "-B"]
    processes.start(host, OWNER, *python, "-c", PYTHON_SERVER_PROGRAM)
    processes.wait_for_log("serving")
    admitted = find_admitted_users(host, f"127.0.0.1:{PORT}", [OWNER, GUEST, NOBODY, OTHER])
    assert admitted == {OWNER, GUEST, NOBODY}


def test_users_outside_the_user_namespace_are_not_taken_for_nobody(processes, network):
    host = network.hosts[0]
    start_server(processes, host, uid=ROOT, prefix=["unshare", f"--map-user={NOBODY}"])
    assert probe_server(host, OTHER, f"127.0.0.1:{PORT}") == "refused"
    assert "user namespace" in processes.read_log()


@pytest.mark.parametrize(
    "command", [["serve", '--cluster-spec={"ps": ["localhost:0"]}'], ["up", "--serve=ps=1"]]
)
@pytest.mark.parametrize("user", ["no-such-user", "-1", "4294967295"])
def test_an_unknown_user_is_a_usage_error(bin_dir, command, user):
    arguments = [bin_dir / "shoal", *command, f"--allow-user={user}"]
    result = subprocess.run(arguments, capture_output=True, text=True, timeout=60, check=False)
    assert result.returncode == 2
    assert f'no user "{user}"' in result.stderr


def test_up_passes_allow_user_to_its_servers(processes, network):
    host = network.hosts[0]
    up = [processes.shoal, "up", "--name=lab", "--serve=ps=1", f"--allow-user={GUEST}"]
    assert processes.start(host, OWNER, *up).wait() == 0
    try:
        address = json.loads(processes.read_log().splitlines()[-1])["cluster"]["ps"][0]
        assert find_admitted_users(host, address) == {OWNER, GUEST}
    finally:
        processes.start(host, OWNER, processes.shoal, "stop", "lab").wait()


def test_other_users_cannot_listen_on_the_port_of_a_restarting_server(processes, network):
    host = network.hosts[0]
    run = [processes.shoal, "run", "--dir=job", "--serve=ps=1", "--restarts=1", "--grace=1s"]
    launcher = processes.start(host, OWNER, *run, "--", "sleep", "600")
    address = processes.wait_for_job_server()
    port = address.rsplit(":", 1)[1]
    assert probe_server(host, OWNER, address) == "served"
    status_command = [*host.command, *build_user_prefix(OWNER), processes.shoal, "status", "--json"]
    status = json.loads(subprocess.check_output([*status_command, processes.directory / "job"]))
    (server_pid,) = (task["pid"] for task in status["tasks"] if task["role"] == "ps")

    launcher.send_signal(signal.SIGSTOP)  # Delays the restart.
    try:
        os.kill(server_pid, signal.SIGKILL)
        wait_until(lambda: probe_server(host, OWNER, address) == "not listening", "it has exited")
        assert run_program(host, OTHER, LISTEN_PROGRAM, port) == ""
        assert "SO_REUSEPORT" in run_program(host, OWNER, LISTEN_PROGRAM, port)
    finally:
        launcher.send_signal(signal.SIGCONT)
    wait_until(lambda: probe_server(host, OWNER, address) == "served", "it has restarted")
    assert run_program(host, OTHER, LISTEN_PROGRAM, port) == ""


# ---- Other hosts ----


def test_outside_a_job_other_hosts_are_admitted_by_address(processes, network):
    server, worker, unlisted, _ = network.hosts
    start_server(processes, server)
    assert probe_server(worker, OTHER, f"{server.address}:{PORT}") == "served"
    assert probe_server(unlisted, OWNER, f"{server.address}:{PORT}") == "refused"


class Job:
    """The driver is on the switch, and a ps on the first host. The second host has a worker."""

    def __init__(self, processes, network, *flags, ipv6=False, users=(None, None)):
        shoal, switch = processes.shoal, network.switch
        self.driver = f"[{switch.address6}]:7000" if ipv6 else f"{switch.address}:7000"
        run = [shoal, "run", "--listen", self.driver, "--dir=job", "--serve=ps=1", "-n", "1"]
        run += ["--grace=1s", *flags, "--", "sleep", "600"]
        self.launcher = processes.start(switch, OWNER, *run, users=users[0])
        agent = [shoal, "agent", self.driver, "-n", "1"]
        processes.start(network.hosts[0], OWNER, *agent, "--role=ps", users=users[0])
        processes.start(network.hosts[1], OWNER, *agent, "--role=worker", users=users[1])
        self.address = processes.wait_for_job_server()


@pytest.mark.parametrize("ipv6", [False, True])
def test_in_a_job_each_host_vouches_for_its_users(processes, network, ipv6):
    job = Job(processes, network, f"--allow-user={GUEST}", ipv6=ipv6)
    for host in [*network.hosts[:2], network.switch]:
        assert find_admitted_users(host, job.address) == {OWNER, GUEST}
    worker_address = network.hosts[1].address6 if ipv6 else network.hosts[1].address
    processes.wait_for_log(f"the user {OTHER} at {worker_address}, ")
    assert find_admitted_users(network.hosts[2], job.address) == set()
    processes.wait_for_log("which is not a host of the job; --allow ")


def test_allow_admits_every_user_only_of_hosts_outside_the_job(processes, network):
    job = Job(processes, network, "--allow=10.0.0.0/24")
    for host in [*network.hosts[:2], network.switch]:
        assert find_admitted_users(host, job.address, [OWNER, OTHER]) == {OWNER}
    assert probe_server(network.hosts[2], OTHER, job.address) == "served"


def test_users_of_other_hosts_are_compared_by_name(processes, network):
    server_users = {"owner": OWNER, "guest": GUEST}
    worker_users = {"agent": OWNER, "owner": 61004, "guest": OTHER, "other": GUEST}
    job = Job(processes, network, "--allow-user=guest", users=(server_users, worker_users))
    admitted = find_admitted_users(network.hosts[1], job.address, worker_users.values())
    assert admitted == {worker_users[name] for name in ["agent", "owner", "guest"]}
    processes.wait_for_log("--allow-user other admits")


def test_the_submitting_host_vouches_to_a_remote_driver(processes, network, bin_dir):
    job = Job(processes, network)
    submitter = network.hosts[2]
    follower = processes.start(submitter, GUEST, bin_dir / "launch_follow_job", "job")
    wait_until(lambda: probe_server(submitter, GUEST, job.address) == "served", "it vouches")
    assert probe_server(submitter, OTHER, job.address) == "refused"
    follower.kill()
    follower.wait()
    assert probe_server(submitter, GUEST, job.address) == "refused"


def test_hosts_vouch_through_a_new_driver(processes, network):
    job = Job(processes, network, f"--allow-user={GUEST}")
    worker = network.hosts[1]
    assert find_admitted_users(worker, job.address) == {OWNER, GUEST}
    job.launcher.kill()
    job.launcher.wait()
    processes.start(network.switch, OWNER, processes.shoal, "resume", "job")
    processes.wait_for_log("has taken over")
    for host in [worker, network.switch]:
        assert find_admitted_users(host, job.address) == {OWNER, GUEST}


def test_other_hosts_are_refused_while_the_driver_is_unreachable(processes, network):
    server, worker, *_ = network.hosts
    job_variables = ["env", "SHOAL_JOB=job", f"SHOAL_DRIVER={network.switch.address}:7000"]
    start_server(processes, server, "--allow=10.0.0.0/24", prefix=job_variables)
    assert probe_server(worker, OWNER, f"{server.address}:{PORT}") == "refused"
    assert "cannot query the job's driver" in processes.read_log()
    assert probe_server(server, OWNER, f"{server.address}:{PORT}") == "served"
