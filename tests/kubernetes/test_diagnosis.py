"""Pods that cannot start, or are killed."""

import os
import signal
import sys

import pytest

UNSCHEDULABLE_POD = "apiVersion: v1\nkind: Pod\nspec: {nodeSelector: {a: b}}"


@pytest.mark.parametrize(
    ("request_option", "expected"),
    [
        ("--gpus 3", "Insufficient nvidia.com/gpu; lower --gpus"),
        ("--memory 900G", "lower --memory"),
    ],
)
def test_an_unschedulable_request_names_its_option(shoal, request_option, expected):
    job = shoal.start_job(request_option, "true")
    job.wait_for_output(f"a pod of worker cannot be scheduled: .*{expected}")
    assert expected in shoal("status").out
    shoal("stop", shoal.get_status()["id"])
    job.assert_exit(143)
    shoal.wait_for_cleanup()


def test_an_unschedulable_job_fails_after_the_start_timeout(shoal):
    (shoal.home / "pod.yaml").write_text(UNSCHEDULABLE_POD)
    job = shoal.start_job("--submit-option pod-template=pod.yaml --start-timeout 1s", "true")
    assert "(--start-timeout)" in job.assert_exit(1).err
    shoal.wait_for_cleanup()


def test_ctrl_c_removes_a_job_whose_driver_cannot_be_scheduled(shoal):
    (shoal.home / "pod.yaml").write_text(UNSCHEDULABLE_POD)
    job = shoal.start_job("--submit-option pod-template=pod.yaml", "true")
    job.wait_for_output("the driver's pod cannot be scheduled: .*node selector")
    assert "cannot be scheduled" in shoal("status").out
    os.killpg(job.popen.pid, signal.SIGINT)
    job.assert_exit(130)
    shoal.wait_for_cleanup()


def test_an_exceeded_quota_is_reported(shoal):
    quota = {"metadata": {"name": "gpus"}, "spec": {"hard": {"requests.nvidia.com/gpu": "1"}}}
    shoal.api.send_request("POST", f"{shoal.api_prefix}/resourcequotas", quota)
    job = shoal.start_job("--gpus 2", "true")
    job.wait_for_output("a pod of worker cannot be created: exceeded quota: gpus.*--gpus")


def test_a_missing_image_fails_the_job(shoal):
    job = shoal.start_job("--image missing:1", "true").assert_exit(1)
    assert "cannot pull its image" in job.err
    assert "check --image" in job.err
    shoal.wait_for_cleanup()


def test_a_pod_that_exceeds_its_memory_fails_the_job(shoal):
    program = "import time; data = b'x' * 300 * 2**20; time.sleep(1000)"
    job = shoal.start_job("--memory 200M", sys.executable, "-c", program).assert_exit(1)
    assert "exceeding its memory limit of 200Mi; raise --memory worker=" in job.err
    shoal.wait_for_cleanup()
