"""Real programs on YARN, and the environment of their containers."""

import base64
import contextlib
import http.client
import json
import re
import shutil
import subprocess
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest
from task_servers import QUIET_TENSORFLOW

TEST_DIRECTORY = Path(__file__).parent

SPECIAL_STRINGS = [
    "two words",
    "",
    "'single' \"double\" \\",
    "$HOME `id` $(id) ${PWD}",
    '{"a": {"b": 1}} {{PWD}} <LOG_DIR>',
    "one\ntwo\r\n",
    "naïve ✓ \udcff",
]

# The agent is the parent of the task's supervisor.
KILL_OWN_CONTAINER = """
if [ "$SHOAL_TASK_INDEX.$SHOAL_ATTEMPT" = 2.0 ]; then
    "$@" | { read -r line; read -r _ _ _ agent _ < /proc/$PPID/stat; kill -KILL "$agent"; cat; }
else
    echo "in $CONTAINER_ID on $NM_PORT"; exec "$@"
fi
"""


def read_weights(path):
    return [float(line) for line in path.read_text().split()]


def test_elastic_example_recovers_from_a_killed_container(shoal, cluster, bin_dir, tmp_path):
    example = ["./logistic_regression", "--steps", "150", "--model"]
    job = shoal(
        *("run", "--on", "yarn", "-n", "3:3", "--restarts", "0"),
        *("--file", bin_dir / "logistic_regression"),
        *("--", "sh", "-c", KILL_OWN_CONTAINER, "sh", *example, tmp_path / "group"),
    )
    assert "lost member 2" in job.out
    assert "member 3 has joined, continuing with 3" in job.out
    cluster.get_application(job).assert_ended("SUCCEEDED")

    subprocess.run([*example, tmp_path / "single"], cwd=bin_dir, check=True)
    assert read_weights(tmp_path / "group") == pytest.approx(
        read_weights(tmp_path / "single"), abs=1e-9
    )


def test_pytorch_trains(shoal, cluster):
    job = shoal(
        *("run", "--on", "yarn", "-n", "2", "--memory", "3G", "--env", "GLOO_SOCKET_IFNAME=lo"),
        *("--file", TEST_DIRECTORY / "train.py", "--", sys.executable, "train.py"),
    )
    weights = re.findall(r"rank (\d) of 2 has the weight (\S+)", job.out)
    assert sorted(weights) == [("0", "1.500"), ("1", "1.500")]
    cluster.get_application(job).assert_ended("SUCCEEDED")


TENSORFLOW_CLIENT = """
import json, sys, tensorflow as tf
tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec(json.loads(sys.argv[1])))
for task in 0, 1:
    with tf.device(f"/job:ps/task:{task}"):
        total = tf.Variable([1.0, 2.0])
        total.assign_add([task, 10.0])
    print(total.device, total.numpy().tolist())
"""


def get_http_status(port, path="/", method="GET", source="127.0.0.1"):
    connection = http.client.HTTPConnection("127.0.0.1", port, source_address=(source, 0))
    with contextlib.closing(connection):
        connection.request(method, path)
        return connection.getresponse().status


def test_up_serves_a_stock_tensorflow_client_until_it_is_stopped(shoal, cluster):
    up = shoal("up", "--on", "yarn", "--name", "<lab> ✓", "--serve", "ps=2")
    description, application = json.loads(up.out), cluster.get_application(up)
    client = shoal.spawn(
        *(sys.executable, "-c", TENSORFLOW_CLIENT, json.dumps(description["cluster"])),
        env=QUIET_TENSORFLOW,
    )
    assert client.assert_exit().lines == [
        "/job:ps/replica:0/task:0/device:CPU:0 [1.0, 12.0]",
        "/job:ps/replica:0/task:1/device:CPU:0 [2.0, 12.0]",
    ]
    assert re.search(rf"{description['job']} +<lab> ✓ +running +yarn +2", shoal("list").out)
    assert application.name in shoal("status").out
    assert application["name"] == "<lab> ✓"

    # The report is at the tracking URL, and its own port accepts only the proxy.
    assert up.wait_for_output(r"report is at (\S+)") == [application["url"]]
    with cluster.open_url(application["url"]) as page:
        report = page.read().decode()
    assert description["job"] in report
    assert "<lab>" not in report
    log = application.find_logs("job.json")[0].with_name("stderr").read_text()
    port = int(re.search(r"proxy at http://127\.0\.0\.1:(\d+)/", log)[1])
    assert get_http_status(port) == 200
    assert get_http_status(port, source="127.0.0.2") == 403
    assert get_http_status(port, method="POST") == 405
    assert get_http_status(port, "/job.json") == 404

    shoal("stop", "<lab> ✓")
    application.assert_ended("KILLED")
    status = shoal.get_status()
    assert (status["state"], status["exit_status"], len(status["tasks"])) == ("stopped", 0, 2)
    shoal.wait_for_no_processes()


def pack_python_environment(path):
    """Archives a virtual environment with a link to its interpreter, a module and a library."""
    root = path.with_name("unpacked")
    venv.create(root, symlinks=True)
    next(root.glob("lib/*/site-packages")).joinpath("packed.py").write_text("ANSWER = 42")
    shutil.copy(find_shared_library(), root / "lib" / "libpacked.so")
    with tarfile.open(path, "w:gz") as archive:
        archive.add(root, ".")


def find_shared_library():
    return re.search(r"/\S+/libdl\.so\S*|/\S+/libm\.so\S*", Path("/proc/self/maps").read_text())[0]


def write_token_file(path):
    """Writes Hadoop credentials in the Writable format: one token, and no keys."""
    fields = [b"alias", b"identifier", b"password-of-the-token", b"TEST_TOKEN", b"service"]
    path.write_bytes(b"HDTS\0\1" + b"".join(bytes([len(f)]) + f for f in fields) + b"\0")
    return str(path)


def test_tasks_receive_their_inputs_and_no_secret_is_exposed(shoal, cluster, tmp_path):
    pack_python_environment(tmp_path / "python env.bin")
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr("rows", "zipped")
    (tmp_path / "helper.py").write_text("ANSWER = 7")
    (tmp_path / 'a "$b" }} ✓:').write_text("special")
    (tmp_path / "tf").mkdir()
    for name in "libgiven.so", "tf/libtensorflow_cc.so.2", "tf/libtensorflow_framework.so.2":
        shutil.copy(find_shared_library(), tmp_path / name)
    files = [TEST_DIRECTORY / "dump_container.py", "helper.py", 'a "$b" }} ✓:', "libgiven.so"]

    job = shoal.start(
        *("run", "--on", "yarn", "--role", "chief=1", "-n", "2", "--no-prefix"),
        *("--memory", "256M", "--memory", "chief=512M", "--cpus", "chief=3", "--gpus", "worker=1"),
        *("--submit-option", "tags=one,two", "--libtensorflow", "tf"),
        *("--archive", "python env.bin#env", "--archive", "data.zip"),
        *(f"--file={file}" for file in files),
        *(
            "--env",
            "SPECIAL_STRINGS=" + "|".join(SPECIAL_STRINGS),
            "--env",
            "LD_LIBRARY_PATH=/custom",
        ),
        *("--", "env/bin/python", "dump_container.py", tmp_path / "end", *SPECIAL_STRINGS),
        env={"HADOOP_TOKEN_FILE_LOCATION": write_token_file(tmp_path / "tokens")},
    )
    dumps = [json.loads(line) for line in job.wait_for_output(r"^\{.*\}$", 3)]
    application = cluster.get_application(job)
    assert application.staging.stat().st_mode & 0o777 == 0o700
    assert application["resources"] == "<memory:2048, vCores:6, yarn.io/gpu: 2>"
    assert sorted(application["tags"].split(",")) == ["one", "two"]
    secret = (shoal.get_directory() / "secret").read_text().strip()
    for process in Path("/proc").iterdir():
        with contextlib.suppress(OSError):
            assert secret.encode() not in (process / "cmdline").read_bytes()
    (tmp_path / "end").touch()
    job.assert_exit()
    application.assert_ended("SUCCEEDED")

    tasks = sorted(tuple(task["config"]["task"].values()) for task in dumps)
    assert tasks == [("chief", 0), ("worker", 0), ("worker", 1)]
    for task in dumps:
        assert task["arguments"] == SPECIAL_STRINGS
        assert task["variable"] == "|".join(SPECIAL_STRINGS)
        assert task["config"]["cluster"] == dumps[0]["config"]["cluster"]
        assert task["port_is_reserved"]
        assert task["contents"] == [42, 7, "zipped", "special"]
        assert task["library_path"][0] == "/custom"
        assert task["libtensorflow_is_shipped"]
        assert task["own_libraries_are_shipped"]
        tokens = base64.b64decode(task["tokens"])
        assert b"password-of-the-token" in tokens
        assert b"YARN_AM_RM_TOKEN" not in tokens

    assert application.find_logs("worker-1.0.stdout")[0].read_text() in job.out
    assert application.find_logs("chief-0.0.stderr")[0].read_text() == "to stderr\n"
    assert job.err.count("to stderr") == 3
    # A NodeManager that runs as another user reads these through their group.
    for name in "worker-1.0.stdout", "report.html", "events.jsonl", "status.json":
        assert application.find_logs(name)[0].stat().st_mode & 0o777 == 0o640, name
    scripts = application.find_logs("launch_container.sh")
    assert len(scripts) == 4
    for script in scripts:
        assert not re.search("two words|python env|dump_container|✓", script.read_text())
    for log in [cluster.directory / "cluster.log", *application.find_logs("**/*")]:
        assert log.is_dir() or secret.encode() not in log.read_bytes()
