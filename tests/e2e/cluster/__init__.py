"""A real Kubernetes cluster for tests: kind where it can run, else Kubernetes' own programs on this machine."""

from pathlib import Path

from tests.e2e.cluster import kind, local
from tests.e2e.cluster.handle import Cluster

__all__ = ["NO_NODE", "REUSE_VARIABLE", "Cluster", "NoCluster", "down", "provider", "up"]

REUSE_VARIABLE = "PERDURE_TEST_CLUSTER"
NO_NODE = (
    "The test cluster runs no pods. Install kind, kubectl and Docker, or run `make test` as root on a Debian host "
    "with cgroup v1."
)


class NoCluster(Exception):
    pass


def up(directory, *, outlive_caller):
    """Starts a cluster whose files, its kubeconfig among them, are all in that empty directory."""
    directory = Path(directory).resolve()
    if not (kind.available() or local.available()):
        raise NoCluster(
            "There is no way to start a Kubernetes cluster. Install kind, kubectl and Docker; or, on Linux, install "
            "micromamba and run `make tools`."
        )
    try:
        if kind.available():
            kind.up(directory)
        else:
            local.up(directory, outlive_caller)
        return Cluster.load(directory)
    except BaseException:
        down(directory)
        raise


def provider(cluster):
    """The module that started it, for `prepare_install` and for `token_key`, which signs ServiceAccounts' tokens."""
    return kind if kind.owns(cluster.directory) else local


def down(directory):
    """Stops whatever `up` started there. The logs stay."""
    directory = Path(directory).resolve()
    kind.down(directory)
    local.down(directory)
    Cluster.forget(directory)
