"""Test hosts: network namespaces on one bridge, which need no root and reach nothing else.

Each namespace belongs to a process that exits when its stdin closes, so none outlives the test.
"""

import subprocess
from pathlib import Path


class Host:
    """A namespace. `command` is the prefix that runs a program in it."""

    def __init__(self, unshare_command, name, number, has_user_namespace=True):
        self.name = name
        self.address = f"10.0.0.{number}"
        self.address6 = f"fd00::{number}"
        self._namespace_process = subprocess.Popen(
            [*unshare_command, "--net", "--uts", "sh", "-c", f"hostname {name}; echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        if not self._namespace_process.stdout.readline():
            raise RuntimeError(f"cannot create the network namespace of {name}")
        self.pid = self._namespace_process.pid
        self.command = ["nsenter", f"--target={self.pid}", "-n", "-u"]
        if has_user_namespace:
            self.command += ["-U", "--preserve-credentials"]
        self.run_shell("ip link set lo up")

    def run_shell(self, script):
        path = "PATH=$PATH:/usr/sbin:/sbin"
        subprocess.run([*self.command, "sh", "-ec", f"{path}\n{script}"], check=True)

    def configure_device(self, device):
        self.run_shell(f"""
            ip address add {self.address}/24 dev {device}
            ip address add {self.address6}/64 dev {device} nodad
            ip link set {device} up""")

    def read_sent_bytes(self, device="eth0"):
        rows = Path(f"/proc/{self.pid}/net/dev").read_text().replace(":", " ").splitlines()
        return next(int(row.split()[9]) for row in rows if row.split()[0] == device)

    def close(self):
        self._namespace_process.communicate()


class Network:
    """`switch` holds the bridge and is a host too. Each of `hosts` has the interface eth0.

    The hosts have only the user root, unless `multi_user` is true, which needs real root.
    """

    def __init__(self, host_count, multi_user=False):
        unshare = ["unshare"] if multi_user else ["unshare", "--map-root-user"]
        self.switch = Host(unshare, "switch", 254, not multi_user)
        self.switch.run_shell("ip link add bridge0 type bridge")
        self.switch.configure_device("bridge0")
        self.hosts = []
        for number in range(1, host_count + 1):
            host = Host([*self.switch.command, "unshare"], f"host{number}", number, not multi_user)
            self.hosts.append(host)
            self.switch.run_shell(f"""
                ip link add {host.name} type veth peer name eth0 netns {host.pid}
                ip link set {host.name} master bridge0 up""")
            host.configure_device("eth0")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for host in [*self.hosts, self.switch]:
            host.close()

    def limit_bandwidth(self, rate):
        """Limits each host's egress and ingress to `rate`, such as "1gbit"."""
        limit = f"root tbf rate {rate} burst 256kb latency 50ms"
        for host in self.hosts:
            host.run_shell(f"tc qdisc replace dev eth0 {limit}")
            self.switch.run_shell(f"tc qdisc replace dev {host.name} {limit}")

    def partition_host(self, host):
        """Drops all of a host's packets, without notifying either end."""
        self.switch.run_shell(f"bridge link set dev {host.name} state 0")

    def reconnect_host(self, host):
        self.switch.run_shell(f"bridge link set dev {host.name} state 3")

    def isolate_hosts(self, *hosts):
        """Drops only the packets that pass between two of `hosts`."""
        for host in hosts:
            self.switch.run_shell(f"bridge link set dev {host.name} isolated on")
