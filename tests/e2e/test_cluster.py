import secrets

from kubernetes.client import CoreV1Api

from tests.e2e.stack import client_of
from tests.support.processes import wait_until


def test_a_pod_runs_python_from_a_shell_as_an_ordinary_user(cluster, node):
    name = f"check-{secrets.token_hex(4)}"
    container = {
        "name": "main",
        "image": cluster.image,
        "command": ["/bin/sh", "-c", "python -c 'import os, ssl, sqlite3; print(os.getuid())'"],
        "securityContext": {"runAsUser": 1000},
    }
    spec = {"restartPolicy": "Never", "containers": [container]}
    with client_of(cluster) as api:
        core = CoreV1Api(api)
        core.create_namespaced_pod("default", {"metadata": {"name": name}, "spec": spec})

        wait_until(lambda: core.read_namespaced_pod(name, "default").status.phase in ("Succeeded", "Failed"), pause=0.2)

        assert cluster.kubectl("logs", name) == "1000\n"
        core.delete_namespaced_pod(name, "default")
