import os
import sys

import pytest

from tests.e2e import cluster as clusters
from tests.e2e.stack import crds, namespace, stack, worker  # noqa: F401 (fixtures)


@pytest.fixture(scope="session")
def cluster(request, tmp_path_factory):
    """A real Kubernetes cluster: the one that PERDURE_TEST_CLUSTER names, or a new one."""
    if directory := os.environ.get(clusters.REUSE_VARIABLE):
        found = clusters.Cluster.load(directory)
    else:
        found = start_cluster(request, tmp_path_factory)
    print(f"Testing on {found.description}", file=sys.stderr)
    if os.environ.get("CI") and not found.has_node:
        cannot_run(clusters.NO_NODE)
    return found


@pytest.fixture(scope="session")
def node(cluster):
    """For tests that need pods to run."""
    if not cluster.has_node:
        cannot_run(clusters.NO_NODE)


def start_cluster(request, tmp_path_factory):
    """It lasts as long as the fixture that asks for it."""
    directory = tmp_path_factory.mktemp("cluster")
    request.addfinalizer(lambda: clusters.down(directory))
    try:
        return clusters.up(directory, outlive_caller=False)
    except clusters.NoCluster as error:
        cannot_run(str(error))


def cannot_run(reason):
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)
