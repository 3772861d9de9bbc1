"""Tests that modify the cluster's nodes. They run serially, in this order."""

import re
import socket
import subprocess

from polling import TIMEOUT_SECONDS, wait_until

TASK_SCRIPT = 'echo "up in $CONTAINER_ID on $NM_PORT"; until [ -e "%s" ]; do sleep 0.1; done'


def test_cluster_listens_only_on_loopback(cluster):
    sockets = subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines()
    admin_socket = next(line for line in sockets if cluster.admin_url.rsplit(":")[-1] + " " in line)
    pid = re.search(r"pid=\d+,", admin_socket)[0]
    assert {line.split()[3].split(":")[0] for line in sockets if pid in line} == {"127.0.0.1"}


def test_report_is_served_under_a_strict_https_policy(shoal, cluster, tmp_path):
    cluster.send_action("set-https-policy", "STRICT")
    try:
        script = 'echo "key store: ${KEYSTORE_FILE_LOCATION:-none}"; ' + TASK_SCRIPT
        job = shoal.start_script("--on yarn", script % (tmp_path / "end"))
        assert job.wait_for_output(r"key store: (\S+)") == ["none"]
        with cluster.open_url(cluster.get_application(job)["url"]) as page:
            assert shoal.get_status()["id"] in page.read().decode()
    finally:
        cluster.send_action("set-https-policy", "NONE")
    (tmp_path / "end").touch()
    job.assert_exit()


def test_unresponsive_node_delays_no_other_and_is_blacklisted(shoal, cluster, tmp_path):
    # The real nodes have 4 GPUs, and the mock node has the other 12.
    job = shoal.start_script(
        "--on yarn -n 1:16 --gpus 1 --restarts 0", TASK_SCRIPT % (tmp_path / "end")
    )
    containers = job.wait_for_output(r"up in (\w+)", 4)
    application = cluster.get_application(job)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        cluster.send_action("add-mock-node", port)
        try:
            listener.settimeout(TIMEOUT_SECONDS)
            with listener.accept()[0]:
                application.wait_for_containers(17)
                cluster.send_action("preempt", containers[0])
                job.wait_for_output("up in", 5)
                assert f"localhost:{port} failed" not in job.err
                listener.close()

            job.wait_for_output(f"blacklisted the node localhost:{port}")
            wait_until(
                lambda: f"localhost:{port}" in cluster.send_action("blacklist", application.name),
                "the ResourceManager's blacklist",
            )
            application.wait_for_containers(5)
        finally:
            cluster.send_action("remove-mock-node", port)
    (tmp_path / "end").touch()
    job.assert_exit()
    application.assert_ended("SUCCEEDED")


def test_decommissioning_terminates_and_moves_a_task(shoal, cluster, tmp_path):
    script = "trap 'echo saved; exit 1' TERM; " + TASK_SCRIPT % (tmp_path / "end")
    job = shoal.start_script("--on yarn --restarts 0", script)
    [port] = job.wait_for_output(r"up in \w+ on (\d+)")
    cluster.send_action("decommission", f"localhost:{port}")
    try:
        job.wait_for_output("is on a node that is being decommissioned")
        job.wait_for_output("saved")
        assert job.wait_for_output(r"up in \w+ on (\d+)", 2)[1] != port
    finally:
        cluster.send_action("recommission", f"localhost:{port}")
    (tmp_path / "end").touch()
    job.assert_exit()


def test_node_loss_counts_no_restart_and_node_labels_apply(shoal, cluster, tmp_path):
    # No node has more than two GPUs, so the tasks are on both.
    job = shoal.start_script("--on yarn -n 4 --gpus 1", TASK_SCRIPT % (tmp_path / "end"))
    tasks = job.wait_for_output(r"up in (\w+) on (\d+)", 4)
    application = cluster.get_application(job)
    master_node = application.find_logs("job.json")[0].parents[2]
    container = next(
        log.parent.name
        for log in application.find_logs("worker-*")
        if log.parents[2] != master_node
    )
    port = dict(tasks)[container]

    # The node registers again, with no containers.
    cluster.send_action("lose-node", container)
    job.wait_for_output("was reclaimed: .*lost")
    tasks = job.wait_for_output(r"up in (\w+) on (\d+)", 8)
    cluster.send_action(
        "label-node", next(name for name, node_port in tasks[4:] if node_port == port)
    )
    (tmp_path / "end").touch()
    job.assert_exit()
    application.assert_ended("SUCCEEDED")

    rejected = shoal.start_script("--on yarn --submit-option node-label=slow", "true")
    labelled = shoal.start_script(
        "--on yarn -n 3 --submit-option=--node-label=fast", "echo $NM_PORT"
    )
    labelled_queue = shoal.start_script(
        "--on yarn --queue labelled --submit-option node-label=fast", "true"
    )
    assert cluster.get_application(labelled_queue.assert_exit())["master-label"] == "fast"
    assert cluster.get_application(labelled)["master-label"] != "fast"
    assert [line.split()[-1] for line in labelled.assert_exit().lines] == [port] * 3
    assert "no node has the label slow" in rejected.assert_exit(1).err
