"""Runs the cases in cases.tsv from a checkout of Temporal's Python SDK, on a new server. See `make conformance`."""

import contextlib
import os
import subprocess
import sys
import tempfile
import tomllib
from collections import Counter
from pathlib import Path

import click

from tests.support.etcd import Etcd
from tests.support.tools import REPOSITORY
from tests.workload.processes import Server

HERE = Path(__file__).parent
ENVIRONMENT = REPOSITORY / ".tools" / "conformance"
SDK_VERSION = "1.31.0"
# The group of each case, by its pytest node id.
CASES = dict(line.split("\t") for line in (HERE / "cases.tsv").read_text().splitlines())


def check_checkout(sdk):
    project = sdk / "pyproject.toml"
    if not project.is_file() or not (sdk / "tests").is_dir():
        raise click.UsageError(f"{sdk} is not a checkout of temporalio/sdk-python: it needs tests/ and pyproject.toml.")
    version = tomllib.loads(project.read_text()).get("project", {}).get("version")
    if version != SDK_VERSION:
        raise click.UsageError(f"{sdk} is at version {version}. Check out the tag {SDK_VERSION}.")


def install_environment():
    uv, python = os.environ.get("UV", "uv"), ENVIRONMENT / "bin" / "python"
    subprocess.check_call([uv, "venv", "--quiet", "--allow-existing", "--python", sys.executable, ENVIRONMENT])
    subprocess.check_call([uv, "pip", "install", "--quiet", "--python", python, "-r", HERE / "requirements.txt"])


def start_server(stack, store, directory):
    if store == "sqlite":
        return stack.enter_context(Server(directory, "--data-dir", directory / "data"))
    etcd = stack.enter_context(Etcd(directory / "etcd"))
    return stack.enter_context(Server(directory, "--etcd", etcd.url))


def run_cases(sdk, cases, address, timeout, directory):
    """Returns the cases that passed."""
    # The SDK must come from the released wheel. In a full checkout, its unbuilt source would be imported instead.
    suite = directory / "suite"
    suite.mkdir()
    for name in ("tests", "pyproject.toml"):
        (suite / name).symlink_to(sdk / name)
    wanted, passed = directory / "cases", directory / "passed"
    wanted.write_text("\n".join(cases))
    passed.touch()
    # Sorted, as upstream runs them: test_client.py expects no schedules, and test_workflow.py leaves some behind.
    files = sorted({case.partition("::")[0] for case in cases})
    command = [
        *(ENVIRONMENT / "bin" / "python", "-m", "pytest", "-p", "conformance_plugin", "-p", "no:cacheprovider"),
        *(f"--cases={wanted}", f"--passed={passed}", f"--workflow-environment={address}", f"--timeout={timeout}"),
        *("--tb=short", "--show-capture=no", "--disable-warnings", *files),
    ]
    # The SDK's sandbox imports modules again for each run, which is several times slower without cached bytecode.
    bytecode = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(ENVIRONMENT / "pycache")}
    subprocess.run(command, cwd=suite, env=os.environ | bytecode | {"PYTHONPATH": str(HERE)})
    return set(passed.read_text().splitlines())


@click.command(context_settings={"show_default": True})
@click.argument("sdk", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path))
@click.argument("groups", nargs=-1, type=click.Choice(sorted(set(CASES.values()))), metavar="[GROUP]...")
@click.option("--store", type=click.Choice(["sqlite", "etcd"]), default="sqlite")
@click.option("--timeout", default=60, metavar="SECONDS", help="For each case.")
def main(sdk, groups, store, timeout):
    """SDK is a checkout of temporalio/sdk-python. A case that is skipped or not run counts as failed."""
    check_checkout(sdk)
    install_environment()
    cases = [case for case, group in CASES.items() if not groups or group in groups]
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="perdure-conformance-")))
        server = start_server(stack, store, directory)
        passed = run_cases(sdk, cases, server.address, timeout, directory)
    click.echo()
    for case in cases:
        if case not in passed:
            click.echo(f"Not passed: {case}")
    passed_by_group = Counter(CASES[case] for case in passed)
    for group, total in Counter(CASES[case] for case in cases).most_common():
        click.echo(f"{group}: {passed_by_group[group]} of {total}")
    click.echo(f"{len(passed)} of {len(cases)} passed on {store}")
    sys.exit(len(passed) != len(cases))


if __name__ == "__main__":
    main()
