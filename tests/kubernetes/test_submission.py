"""Manifests, what reaches the tasks, rights, and cleanup."""

import base64
import json
import os
import signal
import subprocess
import tarfile
from pathlib import Path

import pytest
from launch.jobs import IDLE_SCRIPT
from polling import wait_until

POD_TEMPLATE = """
apiVersion: v1
kind: Pod
metadata:
  labels: {team: vision}
spec:
  serviceAccountName: trainer
  tolerations: [{key: spot, operator: Exists}]
  volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]
  containers:
    - name: main
      volumeMounts: [{name: data, mountPath: /data}]
      resources: {limits: {cpu: "9", example.com/rdma: "1"}}
"""


def test_a_dry_run_prints_valid_manifests_and_creates_nothing(shoal):
    (shoal.home / "pod.yaml").write_text(POD_TEMPLATE)
    options = (
        "-n 2 --serve My_Server=1 --cpus worker=3 --memory 2G --gpus worker=1 --env TOKEN=hunter2 "
        "--submit-option dry-run --submit-option=--pod-template=pod.yaml "
        "--submit-option driver-service-account=own"
    )
    dry_run = shoal.start_job(options, "train").assert_exit()
    assert "the printed Secret holds the job's secret" in dry_run.err
    text = dry_run.out
    assert "hunter2" not in text
    items = json.loads(text)["items"]
    assert b"TOKEN=hunter2" in base64.b64decode(items[1]["data"]["bundle"])
    worker, _, server = (item["spec"]["template"] for item in items if item["kind"] == "Job")
    (container,) = worker["spec"]["containers"]
    amounts = {"cpu": "3", "memory": "2048Mi", "nvidia.com/gpu": "1"}
    assert container["resources"] == {
        "requests": amounts,
        "limits": amounts | {"example.com/rdma": "1"},
    }
    assert {"name": "data", "mountPath": "/data"} in container["volumeMounts"]
    assert worker["metadata"]["labels"]["team"] == "vision"
    assert worker["spec"]["serviceAccountName"] == "trainer"
    assert server["spec"]["hostname"] == "role-1-0"
    driver = items[-1]["spec"]["template"]["spec"]
    assert driver["tolerations"] == worker["spec"]["tolerations"]
    assert "data" not in [volume["name"] for volume in driver["volumes"]]

    (shoal.home / "manifests.json").write_text(text)
    validation = shoal.spawn("kubectl", "create", "--dry-run=server", "-f", "manifests.json")
    assert validation.assert_exit().err == ""
    assert shoal.list_objects("services") == []
    assert not (shoal.home / "state").exists()


def test_a_template_with_null_fields_and_other_containers_is_restricted(shoal):
    template = """# A comment.
apiVersion: v1
kind: Pod
spec:
  serviceAccountName:
  securityContext:
  volumes:
    # - name: data
  initContainers: [{name: prepare, image: busybox}]
  containers:
    - env:
    - {name: sidecar, image: busybox, securityContext: {runAsUser: 7}}
"""
    (shoal.home / 'a,"b".yaml').write_text(template, newline="\r\n")
    options = '--submit-option dry-run --submit-option pod-template=a,"b".yaml'
    items = json.loads(shoal.start_job(options, "train").assert_exit().out)["items"]
    (spec,) = (item["spec"]["template"]["spec"] for item in items if item["kind"] == "Job")
    task, sidecar = spec["containers"]
    assert [variable["name"] for variable in task["env"]] == ["SHOAL_POD_NAME"]
    assert sidecar["securityContext"]["runAsUser"] == 7
    assert spec["automountServiceAccountToken"] is False

    # The namespace enforces the standard, so the request fails for a pod that violates it.
    account_path = f"{shoal.api_prefix}/serviceaccounts/default"
    wait_until(lambda: shoal.api.send_request("GET", account_path), "the default service account")
    pod = {"metadata": {"name": "test"}, "spec": spec}
    assert shoal.api.send_request("POST", f"{shoal.api_prefix}/pods?dryRun=All", pod)


@pytest.mark.parametrize(
    ("options", "status", "expected"),
    [
        ("--on kubernetes", 2, "needs --image"),
        ("--image x", 2, "--image is for a job with --on kubernetes"),
        ("--on kubernetes --image x --submit-option namespaces=a", 2, "takes namespace=NAME"),
        ("--on kubernetes --image x --submit-option namespace=\udcff", 2, "may contain only a-z"),
        ("--on kubernetes --image x --file large", 1, "put large files in the image"),
        ("--on kubernetes --image x --submit-option pod-template=none", 1, "pod template none"),
        ("--on kubernetes --image x --submit-option context=none", 1, '"none" does not exist'),
        (
            "--on kubernetes --image x --submit-option namespace=default",
            1,
            "cannot create resource",
        ),
    ],
)
def test_bad_input_is_named(shoal, options, status, expected):
    (shoal.home / "large").write_bytes(bytes(2**20 + 1))
    assert expected in shoal("run", *options.split(), "--", "true", status=status).err


def test_arguments_variables_and_files_arrive_unchanged(shoal):
    (shoal.home / "package/nested").mkdir(parents=True)
    (shoal.home / "package/nested/data").write_bytes(b"\0\xff\n")
    with tarfile.open(shoal.home / "input.tgz", "w:gz") as archive:
        archive.add(shoal.home / "package/nested/data", "archived")
    script = shoal.home / "show.sh"
    script.write_text(
        '#!/bin/sh\nprintf "%s|" "$@" "$TOKEN"; cat package/nested/data input/archived'
    )
    script.chmod(0o755)
    arguments = [b"$(SHOAL_POD_NAME)", b"$$", b"", b"a 'b'\n\"c\"", b"\xff\xfe"]
    # The option overrides the context's namespace.
    shoal.api.write_kubeconfig(shoal.home / "kubeconfig", "owner", "default")
    options = (
        "--no-prefix --env TOKEN=$(PATH) --file show.sh#run --file package "
        "--archive input.tgz#input "
        f"--submit-option namespace={shoal.namespace}"
    )
    job = shoal.start_job(options, "./run", *arguments).assert_exit()
    assert os.fsencode(job.out) == b"|".join([*arguments, b"$(PATH)", b"\0\xff\n\0\xff\n"])
    shoal.wait_for_cleanup()
    assert shoal.get_status()["state"] == "succeeded"


def test_a_failed_job_has_its_exit_status_and_leaves_nothing(shoal):
    job = shoal.start_job("", "sh", "-c", "echo broken >&2; exit 42").assert_exit(42)
    assert "exited with status 42" in job.err
    shoal.wait_for_cleanup()
    assert "broken" in shoal("logs").out


def test_ctrl_c_stops_the_tasks_and_leaves_nothing(shoal):
    script = "trap 'echo stopping; exit' INT TERM; echo up; sleep 1000 & wait"
    job = shoal.start_job("-n 2", "sh", "-c", script)
    job.wait_for_output("up$", 2)
    pod_address = shoal.get_pod("driver")["status"]["podIP"]
    route = subprocess.run(["ip", "route", "get", pod_address], capture_output=True, check=False)
    assert b"unreachable" in route.stderr
    os.killpg(job.popen.pid, signal.SIGINT)
    assert job.assert_exit(130).out.count("stopping") == 2
    shoal.wait_for_cleanup()


def test_deleting_the_service_ends_the_job(shoal):
    job = shoal.start_job("", "sh", "-c", IDLE_SCRIPT)
    job.wait_for_output("up$")
    shoal.spawn("kubectl", "delete", "service", "--all").assert_exit()
    assert job.popen.wait() != 0
    shoal.wait_for_cleanup()


def test_a_job_is_unreachable_while_the_api_server_rejects_its_client(shoal):
    job = shoal.start_job("", "sh", "-c", IDLE_SCRIPT)
    job.wait_for_output("up$")
    status_file = shoal.get_directory() / "status.json"
    kubeconfig = shoal.home / "kubeconfig"
    valid_text = kubeconfig.read_text()
    kubeconfig.write_text(valid_text.replace(shoal.api.tokens["owner"], "expired"))
    for pid in Path(f"/proc/{job.popen.pid}/task/{job.popen.pid}/children").read_text().split():
        os.kill(int(pid), signal.SIGKILL)  # Each is a `kubectl port-forward`.
    wait_until(
        lambda: (
            status_file.exists() and json.loads(status_file.read_text()).get("driver_deadline_ms")
        ),
        "the log stream to fail",
    )
    assert shoal.get_status()["state"] == "unreachable"
    kubeconfig.write_text(valid_text)
    assert shoal.get_status()["state"] == "running"


def test_the_cluster_keeps_the_result_for_a_client_that_was_killed(shoal):
    script = 'echo up; until [ -e "$0" ]; do sleep 0.1; done; echo last; exit 3'
    job = shoal.start_job("--name orphan", "sh", "-c", script, shoal.home / "end")
    job.wait_for_output("up$")
    job.send_signal(signal.SIGKILL)
    (shoal.home / "end").touch()
    shoal.wait_for_count("jobs", 0)
    assert "last" in shoal("logs", "orphan").out
    assert shoal.get_status("orphan")["exit_status"] == 3
    shoal("stop", "orphan")
    shoal.wait_for_cleanup()


@pytest.mark.parametrize("shoal", ["edit"], indirect=True)
def test_a_user_who_cannot_create_roles_names_an_account(shoal):
    assert "driver-service-account=NAME" in shoal.start_job("", "true").assert_exit(1).err
    shoal.wait_for_cleanup()
    shoal.api.send_request(
        "POST", f"{shoal.api_prefix}/serviceaccounts", {"metadata": {"name": "own"}}
    )
    shoal.api.bind_role(shoal.namespace, "edit", {"kind": "ServiceAccount", "name": "own"})
    shoal.start_job("--submit-option driver-service-account=own", "true").assert_exit()
