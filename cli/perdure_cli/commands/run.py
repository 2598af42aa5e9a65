"""`perdure run`"""

import contextlib
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from perdure_cli import arguments


@click.command()
@arguments.manifest_paths
@click.option("--worker", metavar="FILE_OR_MODULE", help="The Python workflows and activities that the manifests use.")
def command(paths: tuple[Path, ...], worker: str | None) -> None:
    """Run manifests on an embedded engine, with no cluster.

    Each FILE is YAML or JSON, a directory of such files, or - for standard input. Progress goes to stderr, and the
    result to stdout as JSON; the results of several executions make one object, by name. The exit status is 1 unless
    all succeed. Ctrl-C cancels them and waits for their clean-up; a second one does not wait.
    """
    from perdure_cli.local_run import LocalRun
    from perdure_cli.long_running import run
    from perdure_cli.manifests import load_or_exit
    from perdure_cli.output import print_json
    from perdure_cli.session import storage_from_environment
    from perdure_cli.user_code import load_code
    from perdure_model.resources.kinds import EXECUTION

    manifests = load_or_exit(paths, standalone=True)
    if not (executions := manifests.of(EXECUTION)):
        raise click.ClickException("There is no WorkflowExecution to run.")
    # What the user's code prints must not mix with the result.
    with contextlib.redirect_stdout(sys.stderr), TemporaryDirectory(ignore_cleanup_errors=True) as storage:
        # For large values, and for the artifacts of Jobs if KUBECONFIG names a cluster whose node is this machine.
        os.environ.setdefault("PERDURE_STORAGE", storage)
        local = LocalRun(manifests, load_code([worker] if worker else []), storage_from_environment())
        if errors := local.missing_workflows():
            click.echo("\n".join(errors), err=True)
            sys.exit(1)
        run(local.run())
    if len(executions) > 1:
        print_json(local.results)
    elif local.results:
        print_json(*local.results.values())
    sys.exit(0 if len(local.results) == len(executions) else 1)
