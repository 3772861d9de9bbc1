"""Runs a command beside a test cluster: python -m kubernetes.cluster BIN_DIRECTORY COMMAND...

The control plane and the test node run in one network namespace, and each pod in another. The
command runs in a third, from which it can reach only the API server. It gets the cluster's
directory in SHOAL_TEST_CLUSTER, and in KUBECONFIG a user with rights in one namespace.
"""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from hosts.network import Host, Network
from kubernetes.api import POD_GATEWAY, PORT, USER_GATEWAY, Api

START_TIMEOUT_SECONDS = 240

CONTROLLERS = (
    "job,replicaset,garbagecollector,serviceaccount,endpointslice,resourcequota,"
    "clusterrole-aggregation"
)


def write_credentials(directory):
    subprocess.run(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=test "
        f"-addext subjectAltName=IP:127.0.0.1,IP:{POD_GATEWAY},IP:{USER_GATEWAY} "
        "-keyout tls.key -out tls.crt".split(),
        cwd=directory,
        check=True,
        capture_output=True,
    )
    (directory / "tokens.csv").write_text(
        f"{secrets.token_hex()},admin,1,system:masters\n{secrets.token_hex()},owner,2\n"
    )
    Api(directory, "127.0.0.1").write_kubeconfig(directory / "admin.kubeconfig", "admin")
    Api(directory, USER_GATEWAY).write_kubeconfig(directory / "kubeconfig", "owner", "training")


class ControlPlane(contextlib.ExitStack):
    """Starts processes in the namespace of `host`, and kills them on exit."""

    def __init__(self, host, directory):
        super().__init__()
        self._host, self._directory = host, directory
        self._processes = {}

    def start_process(self, name, *command):
        with (self._directory / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                [*self._host.command, "setpriv", "--pdeathsig=KILL", *command],
                cwd=self._directory,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._processes[name] = process
        self.callback(process.wait)
        self.callback(process.kill)

    def wait_for_file(self, name):
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while not (self._directory / name).exists():
            for process_name, process in self._processes.items():
                if process.poll() is not None or time.monotonic() > deadline:
                    log = (self._directory / f"{process_name}.log").read_text()
                    raise RuntimeError(f"the cluster did not start; {process_name}:\n{log[-3000:]}")
            time.sleep(0.05)

    def start_all(self, bin_directory):
        self.start_process("etcd", "etcd", "--data-dir=etcd", "--unsafe-no-fsync")
        self.start_process(
            "apiserver",
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            f"--secure-port={PORT}",
            f"--advertise-address={POD_GATEWAY}",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--tls-cert-file=tls.crt",
            "--tls-private-key-file=tls.key",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-issuer=test",
            "--service-account-key-file=tls.crt",
            "--service-account-signing-key-file=tls.key",
            "--disable-admission-plugins=TaintNodesByCondition",
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
            "--enable-priority-and-fairness=false",
        )
        self.start_process("node", sys.executable, "-m", "kubernetes.node", bin_directory)
        self.wait_for_file("node-registered")
        options = ["--kubeconfig=admin.kubeconfig", "--leader-elect=false", "--secure-port=0"]
        self.start_process("scheduler", "kube-scheduler", *options)
        self.start_process(
            "controller-manager",
            "kube-controller-manager",
            *options,
            f"--controllers={CONTROLLERS}",
        )
        self.wait_for_file("ready")


@contextlib.contextmanager
def open_user_host(gateway):
    """Yields a host that has a link to `gateway`, and no route to the pods."""
    host = Host([*gateway.command, "unshare"], "laptop", 0)
    try:
        gateway.run_shell(f"""
            echo 0 >/proc/sys/net/ipv4/ip_forward
            ip link add laptop type veth peer name eth0 netns {host.pid}
            ip address add {USER_GATEWAY}/24 dev laptop
            ip link set laptop up""")
        host.run_shell("ip address add 10.1.0.2/24 dev eth0; ip link set eth0 up")
        yield host
    finally:
        host.close()


def main():
    bin_directory, *command = sys.argv[1:]
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith("KUBE"):
            del os.environ[name]
    with (
        tempfile.TemporaryDirectory(prefix="shoal-kubernetes-") as directory,
        Network(0) as network,
        open_user_host(network.switch) as user_host,
        ControlPlane(network.switch, Path(directory)) as control_plane,
    ):
        write_credentials(Path(directory))
        control_plane.start_all(Path(bin_directory).resolve())
        environment = os.environ | {
            "SHOAL_TEST_CLUSTER": directory,
            "KUBECONFIG": f"{directory}/kubeconfig",
            "KUBECACHEDIR": f"{directory}/cache",
            "KUBERC": "off",
        }
        return subprocess.run(
            [*user_host.command, *command], env=environment, check=False
        ).returncode


if __name__ == "__main__":
    sys.exit(main())
