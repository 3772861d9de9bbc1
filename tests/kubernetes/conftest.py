import os
import secrets
import time

import pytest
from kubernetes.api import IMAGE, USER_GATEWAY, Api
from launch.jobs import User
from polling import wait_until

RESOURCES_BY_GROUP = {
    "/api/v1": ["services", "secrets", "serviceaccounts", "pods"],
    "/apis/apps/v1": ["replicasets"],
    "/apis/batch/v1": ["jobs"],
    "/apis/rbac.authorization.k8s.io/v1": ["roles", "rolebindings"],
}
API_POLL_INTERVAL_SECONDS = 0.1


class KubernetesUser(User):
    """A user whose only rights are `cluster_role` in a new namespace."""

    def __init__(self, bin_dir, home, cluster_role):
        super().__init__(bin_dir, home)
        self.api = Api(os.environ["SHOAL_TEST_CLUSTER"], USER_GATEWAY)
        self.namespace = f"test-{secrets.token_hex(4)}"
        self.api_prefix = f"/api/v1/namespaces/{self.namespace}"
        self.api.create_namespace(self.namespace, cluster_role)
        self.api.write_kubeconfig(home / "kubeconfig", "owner", self.namespace)
        self.env["KUBECONFIG"] = str(home / "kubeconfig")

    def start_job(self, options, *program, **popen):
        arguments = ["run", "--on=kubernetes", f"--image={IMAGE}", *options.split()]
        return self.start(*arguments, "--", *program, **popen)

    def list_objects(self, resource):
        group = next(group for group, names in RESOURCES_BY_GROUP.items() if resource in names)
        selector = "labelSelector=app.kubernetes.io/name=shoal"
        return self.api.list_objects(f"{group}/namespaces/{self.namespace}/{resource}?{selector}")

    def get_pod(self, host_name):
        (pod,) = (
            pod
            for pod in self.list_objects("pods")
            if pod["spec"]["hostname"] == host_name and "deletionTimestamp" not in pod["metadata"]
        )
        return pod

    def delete_pod(self, host_name, **options):
        name = self.get_pod(host_name)["metadata"]["name"]
        self.api.send_request("DELETE", f"{self.api_prefix}/pods/{name}", options)

    def wait_for_count(self, resource, count):
        def has_count():
            time.sleep(API_POLL_INTERVAL_SECONDS)
            return len(self.list_objects(resource)) == count

        wait_until(has_count, f"{count} {resource}")

    def wait_for_cleanup(self):
        for resources in RESOURCES_BY_GROUP.values():
            for resource in resources:
                self.wait_for_count(resource, 0)
        self.wait_for_no_processes()

    def close(self):
        for service in self.list_objects("services"):
            self.api.send_request(
                "DELETE", f"{self.api_prefix}/services/{service['metadata']['name']}"
            )
        super().close()


@pytest.fixture
def shoal(bin_dir, tmp_path, request):
    """An indirect parameter replaces the user's role, which is "admin"."""
    assert "SHOAL_TEST_CLUSTER" in os.environ, "run these tests with 'scripts/test kubernetes'"
    user = KubernetesUser(bin_dir, tmp_path, getattr(request, "param", "admin"))
    yield user
    user.close()
