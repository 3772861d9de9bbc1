"""The test node, which stands in for a kubelet: python -m kubernetes.node BIN_DIRECTORY

It runs in the cluster's directory and network namespace. Each pod's first container becomes a
process with its own network, mount and PID namespaces, on the host's file system.
"""

import base64
import contextlib
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

from kubernetes import dns, port_forward
from kubernetes.api import IMAGE, POD_GATEWAY, PORT, Api
from polling import wait_until

NAME = "test-node"
KUBELET_PORT = 10250
CAPACITY = {"cpu": "64", "memory": "256Gi", "pods": "250", "nvidia.com/gpu": "2"}
POLL_INTERVAL_SECONDS = 0.05
BYTES_BY_UNIT = {"Mi": 2**20, "Gi": 2**30}


class Pod:
    """Runs the pod of `manifest` on a thread. `number` is the last byte of its address."""

    def __init__(self, api, bin_directory, manifest, number):
        self._api, self._bin_directory, self.number = api, bin_directory, number
        self._spec, metadata = manifest["spec"], manifest["metadata"]
        self._container = self._spec["containers"][0]
        self.namespace, self.name, self._uid = (
            metadata[key] for key in ("namespace", "name", "uid")
        )
        self._api_prefix = f"/api/v1/namespaces/{self.namespace}"
        self._directory = Path("pods", self._uid).resolve()
        self.address = f"10.0.0.{number}"
        self.kill_time = None  # Set once the pod is deleted.
        self.deleted = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def delete(self, grace_seconds):
        self.kill_time = min(self.kill_time or float("inf"), time.monotonic() + grace_seconds)
        self.deleted.set()

    def _report_status(self, phase, state, is_ready=False, **container_fields):
        container = {"name": self._container["name"], "image": self._container["image"]}
        status = {
            "phase": phase,
            "podIP": self.address,
            "podIPs": [{"ip": self.address}],
            "conditions": [{"type": "Ready", "status": str(is_ready)}],
            "containerStatuses": [
                container | {"state": state, "ready": is_ready} | container_fields
            ],
        }
        self._api.send_request(
            "PATCH", f"{self._api_prefix}/pods/{self.name}/status", {"status": status}
        )

    def _fill_volume(self, volume):
        """Returns the directory of `volume`."""
        directory = self._directory / volume["name"]
        directory.mkdir(parents=True, exist_ok=True)
        if "secret" in volume:
            path = f"{self._api_prefix}/secrets/{volume['secret']['secretName']}"
            for key, value in (self._api.send_request("GET", path) or {"data": {}})["data"].items():
                (directory / key).write_bytes(base64.b64decode(value))
        elif "projected" in volume:
            path = f"{self._api_prefix}/serviceaccounts/{self._spec['serviceAccountName']}/token"
            response = self._api.send_request("POST", path, {"spec": {}})
            (directory / "token").write_text(response["status"]["token"] if response else "")
            (directory / "namespace").write_text(self.namespace)
            (directory / "ca.crt").write_bytes(self._api.certificate.read_bytes())
        return directory

    def _build_script(self):
        """Returns the container's script, which waits for a line that says its link exists."""
        volumes = {volume["name"]: self._fill_volume(volume) for volume in self._spec["volumes"]}
        resolver = self._directory / "resolv.conf"
        domain = f"{self.namespace}.svc.cluster.local"
        resolver.write_text(f"nameserver {POD_GATEWAY}\nsearch {domain}\noptions ndots:5\n")
        lines = [
            "echo >&0; read -r _; exec </dev/null",
            f"hostname {self._spec['hostname']}",
            "ip link set lo up; ip link set eth0 up",
            f"ip address add {self.address}/24 dev eth0",
            f"mount --no-mtab --bind {resolver} /etc/resolv.conf",
            "mount --no-mtab -t tmpfs tmpfs /var/run/",
        ]
        for mount in self._container["volumeMounts"]:
            path = mount["mountPath"]
            lines.append(f"mkdir -p {path}; mount --no-mtab --bind {volumes[mount['name']]} {path}")
        return "\n".join([*lines, f"cd /; exec {shlex.join(self._container['command'])}"])

    def _build_environment(self):
        python_directory = Path(sys.executable).parent
        environment = {
            "PATH": f"{self._bin_directory}:{python_directory}:/usr/sbin:/usr/bin:/sbin:/bin",
            "KUBERNETES_SERVICE_HOST": POD_GATEWAY,
            "KUBERNETES_SERVICE_PORT": str(PORT),
        }
        for variable in self._container["env"]:
            is_name = (
                variable.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
                == "metadata.name"
            )
            environment[variable["name"]] = self.name if is_name else variable["value"]
        return environment

    def _start_container(self, device):
        """Returns the `unshare` process, and the pid of its child: the container's PID 1."""
        unshare = (
            "setpriv --pdeathsig=KILL unshare --net --uts --ipc --pid --mount-proc --kill-child"
        )
        script = self._build_script()
        control, container_control = socket.socketpair()
        with control, container_control, (self._directory / "log").open("w") as log:
            process = subprocess.Popen(
                [*unshare.split(), "sh", "-ec", script],
                env=self._build_environment(),
                stdin=container_control,
                stdout=log,
                stderr=log,
            )
            control.recv(1)
            pid = int(subprocess.check_output(["pgrep", "--parent", str(process.pid)]))
            commands = (
                f"link add {device} type veth peer name eth0 netns {pid}\n"
                f"link set {device} master bridge0 up\n"
            )
            subprocess.run(["ip", "-batch", "-"], input=commands, text=True, check=True)
            control.sendall(b"\n")
        return process, pid

    def _exceeds_memory_limit(self, pid):
        limit = self._container["resources"].get("limits", {}).get("memory")
        if not limit:
            return False
        page_count = 0
        with contextlib.suppress(OSError):
            for path in Path(f"/proc/{pid}/root/proc").glob("[0-9]*/statm"):
                page_count += int(path.read_text().split()[1])
        return page_count * os.sysconf("SC_PAGE_SIZE") > int(limit[:-2]) * BYTES_BY_UNIT[limit[-2:]]

    def _has_started(self):
        probe = self._container.get("startupProbe")
        with socket.socket() as connection:
            connection.settimeout(1)
            return (
                not probe or connection.connect_ex((self.address, probe["tcpSocket"]["port"])) == 0
            )

    def _run_container(self, restart_count):
        """Returns the container's state after it has exited."""
        process, pid = self._start_container(f"pod{self.number}-{restart_count}")
        reason, is_ready, is_terminating = None, False, False
        while process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                if self.deleted.is_set() and not is_terminating:
                    is_terminating = True
                    os.kill(pid, signal.SIGTERM)
                if self._exceeds_memory_limit(pid):
                    reason = "OOMKilled"
                if reason or (is_terminating and time.monotonic() >= self.kill_time):
                    os.kill(pid, signal.SIGKILL)
            if not is_ready and self._has_started():
                is_ready = True
                self._report_status("Running", {"running": {}, "waiting": None}, True)
            time.sleep(POLL_INTERVAL_SECONDS)
        exit_code = process.returncode if process.returncode >= 0 else 128 - process.returncode
        return {
            "exitCode": exit_code,
            "reason": reason or ("Error" if exit_code else "Completed"),
            "message": (self._directory / "log").read_text(errors="replace")[-2000:]
            if exit_code
            else "",
        }

    def _run_with_restarts(self):
        for restart_count in range(1000):
            result = self._run_container(restart_count)
            if self._spec["restartPolicy"] == "Never" or self.deleted.is_set():
                break
            waiting = {"running": None, "waiting": {"reason": "CrashLoopBackOff"}}
            self._report_status("Running", waiting, lastState={"terminated": result})
            if self.deleted.wait(restart_count):
                break
        phase = "Failed" if result["exitCode"] else "Succeeded"
        self._report_status(phase, {"running": None, "waiting": None, "terminated": result})

    def _run(self):
        image = self._container["image"]
        if image == IMAGE:
            self._run_with_restarts()
        else:
            message = f'failed to pull and unpack image "{image}": {image}: not found'
            self._report_status(
                "Pending", {"waiting": {"reason": "ErrImagePull", "message": message}}
            )
        self.deleted.wait()
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": self._uid}}
        self._api.send_request("DELETE", f"{self._api_prefix}/pods/{self.name}", options)


def is_api_ready(api):
    time.sleep(0.2)
    with contextlib.suppress(OSError), api.open_request("GET", "/readyz"):
        return True
    return False


def register_node(api):
    status = {
        "capacity": CAPACITY,
        "allocatable": CAPACITY,
        "addresses": [{"type": "InternalIP", "address": POD_GATEWAY}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": KUBELET_PORT}},
        "conditions": [{"type": "Ready", "status": "True"}],
    }
    metadata = {"name": NAME, "labels": {"kubernetes.io/hostname": NAME}}
    api.send_request("POST", "/api/v1/nodes", {"metadata": metadata, "status": status})
    api.create_namespace("training")


def are_controllers_ready(api):
    time.sleep(0.2)
    role = api.send_request("GET", "/apis/rbac.authorization.k8s.io/v1/clusterroles/admin")
    resources = {resource for rule in role["rules"] or [] for resource in rule["resources"]}
    has_account = api.send_request("GET", "/api/v1/namespaces/training/serviceaccounts/default")
    return has_account and {"roles", "secrets", "pods/log"} <= resources


def run_pods(api, bin_directory, pods):
    """Keeps `pods`, a dictionary by uid, in step with those that are bound to this node."""
    path = f"/api/v1/pods?watch=true&resourceVersion=0&fieldSelector=spec.nodeName={NAME}"
    with api.open_request("GET", path) as events:
        for line in events:
            event = json.loads(line)
            if event["type"] == "ERROR":
                print(event, flush=True)
                return
            metadata = event["object"]["metadata"]
            if metadata["uid"] not in pods:
                pods[metadata["uid"]] = Pod(
                    api, bin_directory, event["object"], len(pods) % 250 + 1
                )
            if "deletionTimestamp" in metadata or event["type"] == "DELETED":
                pods[metadata["uid"]].delete(metadata.get("deletionGracePeriodSeconds", 0))


def main():
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    api = Api(Path.cwd(), "127.0.0.1")
    wait_until(lambda: is_api_ready(api), "the API server", timeout_seconds=240)
    register_node(api)
    Path("node-registered").touch()
    pods = {}

    def find_address(namespace, name):
        return next(
            pod.address
            for pod in list(pods.values())
            if (pod.namespace, pod.name) == (namespace, name)
        )

    threading.Thread(target=dns.serve_names, args=(api, POD_GATEWAY), daemon=True).start()
    threading.Thread(
        target=port_forward.serve_forwards,
        args=((POD_GATEWAY, KUBELET_PORT), find_address),
        daemon=True,
    ).start()
    wait_until(lambda: are_controllers_ready(api), "the controllers", timeout_seconds=240)
    Path("ready").touch()
    while True:
        run_pods(api, sys.argv[1], pods)


if __name__ == "__main__":
    main()
