"""A server's listen addresses and address allowlist, on test hosts in network namespaces."""

import contextlib
import json
import subprocess

import pytest
from hosts.network import Network
from hosts.probe import PORT, probe_server
from polling import wait_until


@pytest.fixture(scope="module")
def hosts():
    with Network(3) as network:
        yield network.hosts


@pytest.fixture
def hosts_file(tmp_path):
    """The file mounted as the server's /etc/hosts, its only source of host names."""
    (tmp_path / "nsswitch.conf").write_text("hosts: files\n")
    (tmp_path / "host.conf").write_text("multi on\n")
    (tmp_path / "hosts").write_text("127.0.0.1 localhost\n")
    return tmp_path / "hosts"


@pytest.fixture
def start_server(bin_dir, hosts, hosts_file):
    """Starts a server on the first host, and returns its stderr."""

    def start(own_host, *worker_hosts, flags=()):
        cluster = {"ps": [f"{own_host}:{PORT}"], "worker": [f"{host}:1" for host in worker_hosts]}
        script = 'for f in host* nsswitch.conf; do mount --bind $f /etc/$f; done; exec "$@"'
        command = [*hosts[0].command, "unshare", "--mount", "sh", "-ec", script, "sh"]
        command += [bin_dir / "shoal", "serve", "--job-name", "ps", *flags]
        command += ["--cluster-spec", json.dumps(cluster)]
        process = subprocess.Popen(
            command, cwd=hosts_file.parent, stderr=subprocess.PIPE, text=True
        )
        stack.enter_context(process)
        stack.callback(process.terminate)
        assert "serving" in process.stderr.readline()
        return process.stderr

    with contextlib.ExitStack() as stack:
        yield start


def test_unlisted_address_is_rejected_and_the_log_suggests_allow(start_server, hosts):
    server, worker, unlisted = hosts
    log = start_server(server.address, worker.address)
    assert probe_server(server, server.address) == probe_server(worker, server.address) == "served"
    assert probe_server(unlisted, server.address) == "refused"
    assert f"--allow {unlisted.address}" in log.readline()


def test_allow_flag_accepts_a_cidr_block(start_server, hosts):
    server, inside, outside = hosts
    start_server(f"[{server.address6}]", flags=["--allow", "fd00::2/128", "--allow", "10.0.0.0/8"])
    assert probe_server(inside, server.address6) == "served"
    assert probe_server(outside, server.address6) == "refused"


def test_only_the_defined_address_is_bound(start_server, hosts):
    server, worker, _ = hosts
    start_server("localhost", worker.address)
    assert probe_server(server, "127.0.0.1") == "served"
    assert probe_server(worker, server.address) == "not listening"


def test_a_name_that_is_listed_twice_is_bound_once(start_server, hosts, hosts_file):
    server, worker, _ = hosts
    hosts_file.write_text(f"{server.address} twice\n" * 2)
    start_server("twice", worker.address)
    assert probe_server(worker, server.address) == "served"


@pytest.mark.parametrize("own_host", ["10.0.9.9", "debian", "not-yet-known"])
def test_all_interfaces_are_bound_when_the_address_is_not_local_and_routable(
    start_server, hosts, hosts_file, own_host
):
    server, worker, unlisted = hosts
    hosts_file.write_text("127.0.1.1 debian\n")
    start_server(own_host, worker.address)
    assert probe_server(server, "127.0.0.1") == probe_server(worker, server.address) == "served"
    assert probe_server(unlisted, server.address) == "refused"


def test_allowlist_follows_changes_in_name_resolution(start_server, hosts, hosts_file):
    server, first, second = hosts
    start_server(server.address, "worker-0.pods")
    assert probe_server(first, server.address) == "refused"
    hosts_file.write_text(f"{first.address} worker-0.pods\n")
    assert probe_server(first, server.address) == "served"
    hosts_file.write_text(f"{second.address} worker-0.pods\n")
    assert probe_server(second, server.address) == "served"
    wait_until(lambda: probe_server(first, server.address) == "refused", "the old address expires")
