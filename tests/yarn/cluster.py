"""Queries and controls the minicluster that scripts/lib/yarn.sh has started."""

import time
import urllib.request
from pathlib import Path
from xml.etree import ElementTree

from polling import wait_until

# A task that prints its container id and sleeps until it is terminated.
IDLE_SCRIPT = 'echo "up in $CONTAINER_ID"; exec sleep 1000'


class Cluster:
    def __init__(self, directory):
        self.directory = Path(directory)
        site = ElementTree.parse(self.directory / "conf" / "yarn-site.xml")
        settings = {entry.findtext("name"): entry.findtext("value") for entry in site.getroot()}
        self.admin_url = settings["shoal.minicluster.admin-url"]
        self.open_url = urllib.request.build_opener(urllib.request.ProxyHandler({})).open

    def send_action(self, action, target_id):
        """Sends a request to AdminServer.java and returns the response body."""
        with self.open_url(f"{self.admin_url}/{action}/{target_id}") as response:
            return response.read().decode()

    def get_application(self, job):
        """Returns the application of a running or finished `shoal run` or `shoal up`."""
        return Application(self, job.wait_for_output(r"is (application_\d+_\d+)")[0])


class Application:
    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name
        self.staging = cluster.directory / "staging" / name

    def __getitem__(self, key):
        report = self.cluster.send_action("report", self.name)
        return dict(line.split("=", 1) for line in report.splitlines())[key]

    def find_logs(self, pattern):
        """Returns the files that match `pattern` in the containers' log directories."""
        return sorted(
            self.cluster.directory.glob(f"target/test/data/*/*/*logDir*/{self.name}/*/{pattern}")
        )

    def wait_for_containers(self, count):
        def has_expected_count():
            time.sleep(0.1)  # Limits the load on the ResourceManager.
            return max(int(self["containers"]), 0) == count

        wait_until(has_expected_count, f"{count} containers")

    def assert_ended(self, final_status):
        """Asserts that YARN has the final status, and that no staged file or container remains."""
        assert self["status"] == final_status
        assert not self.staging.exists()
        self.wait_for_containers(0)
