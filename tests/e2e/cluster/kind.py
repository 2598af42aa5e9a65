"""A cluster in Docker, as most users have."""

import secrets
import subprocess
import sys
from pathlib import Path

from tests.e2e.cluster.handle import KUBECONFIG, Cluster
from tests.support.tools import find_program

IMAGE = "docker.io/library/python:3.13-slim"
_NAME_FILE = "kind-name"


def available():
    if not all(map(find_program, ["kind", "kubectl", "docker"])):
        return False
    return subprocess.run([find_program("docker"), "info"], capture_output=True).returncode == 0


def up(directory):
    name = f"perdure-test-{secrets.token_hex(4)}"
    (directory / _NAME_FILE).write_text(name)
    _kind(directory, "create", f"--config={Path(__file__).with_name('kind.yaml')}", "--wait=3m")
    # Now, so that no test's time goes on the download.
    _run("docker", "exec", f"{name}-control-plane", "crictl", "pull", IMAGE)
    Cluster(directory, f"kind cluster {name}", IMAGE).save()


def down(directory):
    if (directory / _NAME_FILE).exists():
        _kind(directory, "delete")


def _kind(directory, verb, *flags):
    name = (directory / _NAME_FILE).read_text()
    _run("kind", verb, "cluster", f"--name={name}", f"--kubeconfig={directory / KUBECONFIG}", *flags)


def _run(program, *args):
    subprocess.run([find_program(program), *args], stdout=sys.stderr, check=True)
