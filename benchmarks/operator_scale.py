"""Times the operator on a real cluster: `python -m benchmarks.operator_scale`.

It starts a cluster of its own, as the end-to-end tests do, and takes it down afterwards.
"""

import json
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http import HTTPStatus
from pathlib import Path

import click
from kubernetes.client import ApiException

from perdure_operator.kube.api import FINALIZER
from tests.e2e import cluster as clusters
from tests.e2e.stack import EXECUTION, Namespace, Stack, install_crds, manifest, run_of
from tests.support.processes import wait_until

SPEC = run_of("run_id")


def seconds_until_complete(namespace, name, finish=lambda created: None):
    """From the request to create it until a watch shows it Complete."""
    listed = namespace.call("list", EXECUTION, field_selector=f"metadata.name={name}")
    events = namespace.call(
        "list",
        EXECUTION,
        watch=True,
        field_selector=f"metadata.name={name}",
        resource_version=listed["metadata"]["resourceVersion"],
        _preload_content=False,
    )
    began = time.perf_counter()
    finish(namespace.create(EXECUTION, name, SPEC))
    with events:
        for line in events:
            if json.loads(line)["object"]["status"].get("phase") == "Complete":
                return time.perf_counter() - began
    raise click.ClickException(f"The watch on {name} ended before it was Complete.")


def same_writes_by_hand(namespace, status):
    def finish(created):
        name = created["metadata"]["name"]
        with_finalizer = namespace.patch(EXECUTION, name, metadata={"finalizers": [FINALIZER]})
        namespace.call("replace", EXECUTION, name, with_finalizer | {"status": status}, part="_status")

    return finish


def fill(cluster, namespace, count, status):
    """One write each: for the moment, the CRD lets a resource be created with its status."""
    patch = [{"op": "remove", "path": "/spec/versions/0/subresources"}]
    cluster.kubectl("patch", "crd", "workflowexecutions.perdure.io", "--type=json", "-p", json.dumps(patch))

    def create(name, **options):
        return namespace.call("create", EXECUTION, manifest(EXECUTION, name, SPEC) | {"status": status}, **options)

    wait_until(lambda: create("probe", dry_run="All")["status"].get("phase"))
    with ThreadPoolExecutor(4) as pool, click.progressbar(length=count, label="Creating finished resources") as bar:
        for _ in pool.map(create, (f"finished-{index}" for index in range(count))):
            bar.update(1)
    install_crds(cluster)
    wait_until(lambda: not create("probe", dry_run="All")["status"].get("phase"), timeout=600)
    # The change of the CRD emptied the API server's cache, which the operator's restart would not do.
    wait_until(lambda: cache_is_filled(namespace), timeout=600)


def cache_is_filled(namespace):
    try:
        namespace.list(EXECUTION, resource_version="0", field_selector="status.phase=Pending")
    except ApiException as error:
        if error.status != HTTPStatus.TOO_MANY_REQUESTS:
            raise
        return False
    return True


def milliseconds(samples):
    return f"median {statistics.median(samples) * 1000:.0f} ms, slowest {max(samples) * 1000:.0f} ms"


@click.command()
@click.option("--finished", default=10_000, show_default=True, help="Finished resources to restart among.")
@click.option("--samples", default=30, show_default=True, help="Executions to time, one after another.")
def main(finished, samples):
    with ExitStack() as cleanup:
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        (directory / "cluster").mkdir()
        cluster = clusters.up(directory / "cluster", outlive_caller=False)
        cleanup.callback(clusters.down, directory / "cluster")
        click.echo(cluster.description)
        install_crds(cluster)
        namespace, stack = Namespace(cluster), Stack(cluster, directory)
        cleanup.enter_context(stack.etcd)
        cleanup.callback(stack.kill_server)
        stack.start_server()
        cleanup.enter_context(stack.worker(namespace))
        for index in range(5):
            seconds_until_complete(namespace, f"warm-up-{index}")
        status = namespace.get(EXECUTION, "warm-up-4")["status"]

        def timed(name, *finish):
            # The operator's last write, which removes the finalizer, must not overlap the next sample.
            time.sleep(0.3)
            return seconds_until_complete(namespace, name, *finish)

        operated = [timed(f"timed-{index}") for index in range(samples)]
        stack.kill_server()
        alone = [timed(f"by-hand-{index}", same_writes_by_hand(namespace, status)) for index in range(samples)]
        click.echo(f"Create to Complete: {milliseconds(operated)}")
        click.echo(f"The same three writes with no operator: {milliseconds(alone)}")

        fill(cluster, namespace, finished, status)
        for attempt in range(3):
            stack.kill_server()
            namespace.create(EXECUTION, f"new-{attempt}", SPEC)
            began = time.perf_counter()
            stack.start_server()
            namespace.wait_for(f"new-{attempt}", "Complete", timeout=600)
            restart = time.perf_counter() - began
            namespace.create(EXECUTION, f"next-{attempt}", SPEC)
            namespace.wait_for(f"next-{attempt}", "Complete", timeout=600)
            following = time.perf_counter() - began - restart
            click.echo(
                f"Among {finished}: from restart to a new one Complete, {restart:.1f} s; the next, {following:.1f} s"
            )


if __name__ == "__main__":
    main()
