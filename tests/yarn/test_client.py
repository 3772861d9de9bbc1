"""The JVMs that the command starts: their jar, their options and their connections."""

import http.client
import os
import re
import select
import shutil
import signal
import socket
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from xml.etree import ElementTree
from zipfile import ZipFile

import pytest


class TcpProxy:
    """Forwards loopback connections to `target_port`, and drops them unless `is_available`."""

    def __init__(self, target_port):
        self.target_port = target_port
        self.is_available = True
        self.listener = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self.accept_connections, daemon=True).start()

    def accept_connections(self):
        with suppress(OSError):
            while True:
                client = self.listener.accept()[0]
                threading.Thread(target=self.forward_bytes, args=(client,), daemon=True).start()

    def forward_bytes(self, client):
        target = ("127.0.0.1", self.target_port)
        with suppress(OSError), client, socket.create_connection(target) as server:
            while True:
                source = select.select([client, server], [], [])[0][0]
                data = source.recv(65536)
                if not data or not self.is_available:
                    return
                (server if source is client else client).sendall(data)

    def close(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()


@pytest.fixture
def queued_job(shoal, cluster, tmp_path):
    """A job in a queue without capacity, and the proxy between it and the ResourceManager."""
    site = ElementTree.parse(cluster.directory / "conf" / "yarn-site.xml")
    address = site.find("property[name='yarn.resourcemanager.address']/value")
    proxy = TcpProxy(int(address.text.rsplit(":")[-1]))
    address.text = f"127.0.0.1:{proxy.listener.getsockname()[1]}"
    # An interval above the client's 10 s timeout disables Hadoop's own retries.
    name = "yarn.resourcemanager.connect.retry-interval.ms"
    ElementTree.SubElement(site.getroot(), "property", name=name, value="20000")
    site.write(tmp_path / "yarn-site.xml")
    env = {"HADOOP_CONF_DIR": str(tmp_path)}
    yield shoal.start_script("--on yarn --queue labelled", "true", env=env), proxy
    proxy.close()


def test_queued_job_survives_a_resource_manager_outage(cluster, queued_job):
    job, proxy = queued_job
    application = cluster.get_application(job)
    proxy.is_available = False
    job.wait_for_output("waiting for the ResourceManager")
    proxy.is_available = True
    cluster.send_action("move-to-default-queue", application.name)
    job.assert_exit()
    application.assert_ended("SUCCEEDED")


def test_job_that_is_cancelled_during_an_outage_cannot_start(cluster, queued_job):
    job, proxy = queued_job
    application = cluster.get_application(job)
    proxy.is_available = False
    job.wait_for_output("waiting for the ResourceManager")
    job.send_signal(signal.SIGINT)
    assert f"cannot kill {application.name}" in job.assert_exit(128 + signal.SIGINT).err
    assert not application.staging.exists()
    cluster.send_action("kill", application.name)


@pytest.mark.parametrize("has_main_class", [False, True])
def test_jar_of_another_version_is_rejected(shoal, tmp_path, has_main_class):
    """Release 0.1.0 has no class Main. Later ones differ in its PROTOCOL_VERSION."""
    jar = tmp_path / "stale.jar"
    with ZipFile(os.environ["SHOAL_YARN_JAR"]) as current, ZipFile(jar, "w") as stale:
        for name in current.namelist():
            if not name.endswith("/Main.class"):
                stale.writestr(name, current.read(name))
            elif has_main_class:
                # A string constant is the tag 1, a 16-bit length and the text.
                stale.writestr(name, re.sub(b"(?<=\1\0\1)[1-9]", b"0", current.read(name)))
    job = shoal.start_script("--on yarn", "true", env={"SHOAL_YARN_JAR": str(jar)}).assert_exit(1)
    assert f"{jar} is not the shoal-yarn.jar of this shoal command" in job.err
    assert "application_" not in job.err


def test_hadoop_options_reach_both_jvms(shoal, cluster, tmp_path):
    def format_log_option(name):
        return f"-Xlog:arguments:file={tmp_path / name}"

    conf = shutil.copytree(cluster.directory / "conf", tmp_path / "conf")
    (conf / "hadoop-env.sh").write_text('printf noise; HADOOP_OPTS+=" -Dfrom.script=1"')
    env = {
        "HADOOP_CONF_DIR": str(conf),
        "HADOOP_OPTS": "-XX:+UseParallelGC  -Xms400m",
        "HADOOP_CLIENT_OPTS": format_log_option("client.log"),
    }
    options = f"--on yarn --env HADOOP_OPTS={format_log_option('master.log')}"
    shoal.start_script(options, "true", env=env).assert_exit()
    client, master = ((tmp_path / name).read_text() for name in ("client.log", "master.log"))
    assert "-XX:+UseParallelGC -Xms400m -Dfrom.script=1" in client
    assert "-Xms400m" not in master
    for arguments in client, master:
        assert "--add-opens=java.base/java.lang=ALL-UNNAMED" in arguments


def test_report_owner_is_compared_in_the_encoding_of_the_proxy(shoal, tmp_path):
    jar = Path(os.environ["SHOAL_YARN_JAR"])
    class_path = [jar, jar.with_name("test-classes"), os.environ["HADOOP_CONF_DIR"]]
    report = tmp_path / "report.html"
    report.write_text("report")
    server = shoal.spawn(
        *("java", "-cp", ":".join([*map(str, class_path), os.environ["HADOOP_CLASSPATH"]])),
        *("dev.shoal.yarn.ReportServerMain", report, "ann@example.org"),
    )
    with ExitStack() as cleanup:
        cleanup.callback(server.popen.kill)
        port = int(server.wait_for_output(r"http://127\.0\.0\.1:(\d+)/")[0])
        for user, expected_status in ("ann%40example.org", 200), ("ann", 403):
            connection = http.client.HTTPConnection("127.0.0.1", port)
            cleanup.callback(connection.close)
            connection.request("GET", "/", headers={"Cookie": f"proxy-user={user}"})
            assert connection.getresponse().status == expected_status
