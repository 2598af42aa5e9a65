"""Passes a large artifact between two Jobs on a real cluster: `python -m benchmarks.containers`.

It starts a local cluster of its own, as the end-to-end tests do, and takes it down afterwards.
"""

import contextlib
import re
import tempfile
from pathlib import Path

import click
import yaml

from tests.e2e import cluster as clusters
from tests.e2e.cluster import images
from tests.e2e.stack import EXECUTION, QUEUE, Namespace, Stack, install_crds
from tests.e2e.step_support import worker_kubeconfig
from tests.support.processes import wait_until
from tests.support.s3 import s3_arguments, s3_variables, serving_s3
from tests.support.tools import require_program

ARTIFACT = """
steps:
- name: give
  script:
    image: IMAGE
    command: [python]
    source: |
      import hashlib, os, sys
      block, digest = os.urandom(1 << 20), hashlib.sha256()
      with open("/out/data", "wb") as file:
          for _ in range(int(sys.argv[1])):
              file.write(block)
              digest.update(block)
      print(digest.hexdigest())
    args: ["${input}"]
    result: stdout
    outputs: [{name: file, path: /out/data}]
- name: take
  script:
    image: IMAGE
    command: [python, -c, "import hashlib; print(hashlib.file_digest(open('/in/data', 'rb'), 'sha256').hexdigest())"]
    result: stdout
    inputs: [{path: /in/data, from: "${steps.give.output.artifacts.file}"}]
output: ${steps.take.output == steps.give.output.result}
"""


def start(namespace, name, definition, input):
    spec = yaml.safe_load(definition.replace("IMAGE", namespace.cluster.image))
    namespace.create(EXECUTION, name, {"taskQueue": QUEUE, "definition": spec, "input": input})


def peak_megabytes(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 // 10**6


def note_helpers(peaks, bucket):
    """Adds the peak memory of the containers that move artifacts, by verb. Their processes show in the host's /proc."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, TypeError):
            match (process / "cmdline").read_text(errors="replace").split("\0"):
                case [_, _, "-m", "perdure.artifacts", verb, location, *_] if location.startswith(bucket):
                    peaks[verb] = peak_megabytes(process.name)


def serve_s3_to_pods(namespace, directory):
    """The node has no route out, so pods get a second server over the same directory."""
    # rclone may be a script that runs an emulator, so the pod needs all of this machine's files.
    command = ["chroot", "/host", require_program("rclone"), *s3_arguments(directory, ":9000")]
    mount = {"name": "host", "mountPath": "/host"}
    container = {"name": "s3", "image": namespace.cluster.image, "command": command, "volumeMounts": [mount]}
    volumes = [{"name": "host", "hostPath": {"path": "/"}}]
    wait_until(lambda: namespace.core.list_namespaced_service_account(namespace.name).items, pause=0.5)
    pod = {"metadata": {"name": "s3"}, "spec": {"containers": [container], "volumes": volumes}}
    namespace.core.create_namespaced_pod(namespace.name, pod)
    host = wait_until(lambda: namespace.core.read_namespaced_pod("s3", namespace.name).status.pod_ip, pause=0.5)
    secret = {"metadata": {"name": "storage"}, "stringData": s3_variables(f"http://{host}:9000")}
    namespace.core.create_namespaced_secret(namespace.name, secret)


def pass_an_artifact(stack, namespace, rights, mebibytes):
    bucket, peaks = f"s3://bucket/{namespace.name}", {}
    settings = {"PERDURE_STORAGE": bucket, "PERDURE_STORAGE_SECRET": "storage", "PERDURE_HELPER_IMAGE": images.PERDURE}

    def has_begun(verb):
        note_helpers(peaks, bucket)
        return verb in peaks

    def has_ended():
        note_helpers(peaks, bucket)
        return namespace.get(EXECUTION, "artifact")["status"].get("phase") in ("Complete", "Failed")

    with (
        serving_s3(stack.directory / "s3") as variables,
        stack.worker(namespace, None, env=rights | variables | settings) as worker,
    ):
        serve_s3_to_pods(namespace, stack.directory / "s3/data")
        start(namespace, "artifact", ARTIFACT, mebibytes)
        for verb in ("keep", "fetch"):
            wait_until(lambda verb=verb: has_begun(verb), 300, pause=0.2)
            worker.kill()
            worker.start()
        wait_until(has_ended, 300, pause=0.2)
        assert namespace.wait_for("artifact", "Complete")["status"]["result"] is True
        print(f"{mebibytes} MiB passed whole through S3, and the worker was killed during each transfer.")
        print(f"Peak MB: upload {peaks['keep']}, download {peaks['fetch']}, worker {peak_megabytes(worker.pid)}")


def measure(cluster, directory, mebibytes):
    install_crds(cluster)
    stack = Stack(cluster, directory)
    with stack.etcd, contextlib.ExitStack() as cleanup:
        cleanup.callback(stack.kill_server)
        stack.start_server()
        namespace = Namespace(cluster)
        rights = {"KUBECONFIG": worker_kubeconfig(namespace, directory / "worker-kubeconfig", ["none"])}
        pass_an_artifact(stack, namespace, rights, mebibytes)


@click.command(help=__doc__)
@click.option("--mebibytes", default=1024, help="The size of the artifact.")
def main(mebibytes):
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryDirectory() as cluster_directory:
        cluster = clusters.up(cluster_directory, outlive_caller=False)
        try:
            clusters.local.prepare_install(cluster)
            measure(cluster, Path(directory), mebibytes)
        finally:
            clusters.down(cluster_directory)


if __name__ == "__main__":
    main()
