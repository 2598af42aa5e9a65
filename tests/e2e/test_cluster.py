import json
import secrets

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
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
    cluster.kubectl("apply", "-f", "-", input=json.dumps(pod))

    wait_until(lambda: cluster.kubectl("get", "pod", name, "-o=jsonpath={.status.phase}") in ("Succeeded", "Failed"))

    assert cluster.kubectl("logs", name) == "1000\n"
    cluster.kubectl("delete", "pod", name)
