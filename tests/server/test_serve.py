"""The command `shoal serve`."""

import json
import os
import signal
import subprocess

import pytest
from task_servers import TaskServer, is_listening, make_cluster


def start_server(bin_dir, *flags, config=None):
    environment = {name: value for name, value in os.environ.items() if name != "TF_CONFIG"}
    if config is not None:
        environment["TF_CONFIG"] = json.dumps(config)
    command = [bin_dir / "shoal", "serve", *flags]
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)


def assert_serves(process, cluster, index, stop_signal=signal.SIGTERM):
    with process:
        line = process.stderr.readline()
        was_listening = is_listening(cluster["ps"][index])
        process.send_signal(stop_signal)
    task = f"/job:ps/task:{index} at grpc://{cluster['ps'][index]}"
    assert line == f"shoal: serving {task} with the native engine\n"
    assert was_listening
    assert process.returncode == 0


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT])
def test_starts_from_tf_config_and_exits_with_0_on_a_signal(bin_dir, stop_signal):
    cluster = make_cluster(ps=2, worker=1)
    config = {"cluster": cluster, "task": {"type": "ps", "index": 1}}
    assert_serves(start_server(bin_dir, config=config), cluster, 1, stop_signal)


def test_signal_during_startup_exits_with_0(bin_dir, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with (
        start_server(bin_dir, "--cluster-spec", f"@{tmp_path}/pipe") as process,
        open(tmp_path / "pipe", "w"),
    ):
        process.terminate()
        assert process.wait() == 0


def test_each_flag_replaces_its_own_part_of_tf_config(bin_dir):
    cluster, other = make_cluster(ps=2, worker=1), make_cluster(ps=2, worker=1)
    config = {"cluster": cluster, "task": {"type": "ps", "index": 1}}
    assert_serves(start_server(bin_dir, "--task-index", "0", config=config), cluster, 0)
    assert_serves(
        start_server(bin_dir, "--cluster-spec", json.dumps(other), config=config), other, 1
    )


def test_spec_file_with_a_byte_order_mark_and_crlf(bin_dir, tmp_path):
    cluster, path = make_cluster(ps=1), tmp_path / "cluster.json"
    path.write_text(json.dumps(cluster, indent="\t") + "\n\n", "utf-8-sig", newline="\r\n")
    assert_serves(start_server(bin_dir, "--cluster-spec", f"@{path}"), cluster, 0)

    path.write_text(json.dumps(cluster), "utf-16")
    assert (
        "save it as UTF-8" in start_server(bin_dir, "--cluster-spec", f"@{path}").communicate()[1]
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "TF_CONFIG"),
        (["--cluster-spec", __file__], f"write @{__file__}"),
        (["--cluster-spec", "@absent.json"], "absent.json"),
        (["--cluster-spec", '{"ps": ["a:1"]}', "--job-name", "worker"], '"worker"'),
        (["--cluster-spec", '{"ps": ["a:1"]}', "--engine", "fast"], '"fast"'),
    ],
)
def test_usage_error_states_its_cause(bin_dir, flags, cause):
    process = start_server(bin_dir, *flags)
    assert cause in process.communicate()[1]
    assert process.returncode == 2


def test_port_in_use_error_states_the_address(bin_dir):
    cluster = make_cluster(ps=1)
    with TaskServer("shoal", cluster, bin_dir=bin_dir) as first:
        first.wait_until_ready()
        second = start_server(bin_dir, "--cluster-spec", json.dumps(cluster))
        assert first.address in second.communicate()[1]
        assert second.returncode == 1
