"""Starts or stops a test cluster that several runs of pytest can share."""

import argparse
import os
import shlex
import sys
import tempfile

from tests.e2e.cluster import REUSE_VARIABLE, NoCluster, down, up

parser = argparse.ArgumentParser(prog="python -m tests.e2e.cluster", description=__doc__)
parser.add_argument("action", choices=["up", "down"], help=f"up prints {REUSE_VARIABLE}; down reads it")

if parser.parse_args().action == "up":
    try:
        cluster = up(tempfile.mkdtemp(prefix="perdure-cluster-"), outlive_caller=True)
    except NoCluster as error:
        sys.exit(str(error))
    print(f"Started {cluster.description}. Its kubeconfig is {cluster.kubeconfig}", file=sys.stderr)
    print(f"export {REUSE_VARIABLE}={shlex.quote(str(cluster.directory))}")
elif directory := os.environ.get(REUSE_VARIABLE):
    down(directory)
else:
    sys.exit(f"Set {REUSE_VARIABLE} to the directory that `up` printed.")
