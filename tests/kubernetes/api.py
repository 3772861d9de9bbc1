"""A minimal client of the test cluster's API server, with an administrator's rights."""

import json
import ssl
import urllib.error
import urllib.request
from pathlib import Path

PORT = 6443

# The cluster's host, as its pods and as the user's machine see it.
POD_GATEWAY = "10.0.0.254"
USER_GATEWAY = "10.1.0.1"

# The only image that the node has: the host's file system, with the built programs on PATH.
IMAGE = "shoal-test"


class Api:
    """`directory` holds the cluster's certificate and its users' tokens."""

    def __init__(self, directory, host):
        self.certificate = Path(directory, "tls.crt")
        self.url = f"https://{host}:{PORT}"
        rows = (line.split(",") for line in Path(directory, "tokens.csv").read_text().split())
        self.tokens = {row[1]: row[0] for row in rows}
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}),
            urllib.request.HTTPSHandler(
                context=ssl.create_default_context(cafile=self.certificate)
            ),
        )

    def open_request(self, method, path, body=None):
        patch_prefix = "strategic-merge-patch+" if method == "PATCH" else ""
        headers = {
            "Authorization": f"Bearer {self.tokens['admin']}",
            "Content-Type": f"application/{patch_prefix}json",
        }
        data = None if body is None else json.dumps(body).encode()
        return self._opener.open(
            urllib.request.Request(self.url + path, data, headers, method=method)
        )

    def send_request(self, method, path, body=None):
        """Returns the response, or None if the object is missing or has been replaced."""
        try:
            with self.open_request(method, path, body) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            with error:
                if error.code in (404, 409):
                    return None
                raise RuntimeError(f"{method} {path}: {error.read().decode()}") from None

    def list_objects(self, path):
        return self.send_request("GET", path)["items"]

    def write_kubeconfig(self, path, user, namespace="default"):
        cluster = {"server": self.url, "certificate-authority": str(self.certificate)}
        context = {"cluster": "test", "user": user, "namespace": namespace}
        kubeconfig = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": self.tokens[user]}}],
            "contexts": [{"name": "test", "context": context}],
            "current-context": "test",
        }
        Path(path).write_text(json.dumps(kubeconfig))

    def create_namespace(self, name, cluster_role="admin"):
        """Creates a "restricted" namespace, in which the user "owner" has `cluster_role`."""
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.send_request(
            "POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}}
        )
        self.bind_role(name, cluster_role, {"kind": "User", "name": "owner"})

    def bind_role(self, namespace, cluster_role, subject):
        binding = {
            "metadata": {"name": subject["name"]},
            "roleRef": {"kind": "ClusterRole", "name": cluster_role},
            "subjects": [subject],
        }
        path = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace}/rolebindings"
        self.send_request("POST", path, binding)
