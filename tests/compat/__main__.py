"""Runs a short workflow on releases of Temporal's SDKs, against one server on loopback. See `make compat`."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from tests.support.processes import Process, free_port

HERE = Path(__file__).parent
INSTALLS = HERE.parents[1] / ".tools" / "compat"
# From the oldest release of the last two years, with each one at which a worker's start or shutdown changed.
RELEASES = {
    "python": "1.9.0 1.13.0 1.18.0 1.23.0 1.24.0 1.25.0 1.26.0 1.27.0 1.28.0 1.31.0 latest",
    "typescript": "1.11.5 1.13.2 1.15.0 1.16.0 1.17.0 1.18.1 1.22.0 latest",
}
MAX_SECONDS = 180


def install_python(version, folder):
    """Returns the command that runs the scenario, as does the next."""
    requirement = "temporalio" if version == "latest" else f"temporalio=={version}"
    uv = os.environ.get("UV", "uv")
    run([uv, "venv", "--allow-existing", "--python", sys.executable, folder], folder)
    python = folder / "bin" / "python"
    run([uv, "pip", "install", "--python", python, "--upgrade-package", "temporalio", requirement], folder)
    return [python, HERE / "python_scenario.py"]


def install_typescript(version, folder):
    packages = [f"@temporalio/{name}@{version}" for name in ("client", "worker", "workflow")]
    run(["npm", "install", "--prefix", folder, "--save-exact", "--ignore-scripts", "--no-audit", *packages], folder)
    # Node finds packages from where a script lies.
    shutil.copytree(HERE / "typescript", folder, dirs_exist_ok=True)
    return ["node", folder / "scenario.js"]


INSTALLERS = {"python": install_python, "typescript": install_typescript}


def run(command, folder, timeout=None):
    done = subprocess.run(command, cwd=folder, timeout=timeout, check=True, capture_output=True)
    return done.stdout.decode().strip()


def passes(release, address):
    language, _, version = release.partition("@")
    folder = INSTALLS / release
    folder.mkdir(parents=True, exist_ok=True)
    try:
        command = INSTALLERS[language](version, folder)
        report = run([*command, address, release], folder, MAX_SECONDS)
    except subprocess.SubprocessError as error:
        click.echo(f"{release}: FAILED. {error}\n{(error.stderr or b'').decode()}")
        return False
    click.echo(f"{release}: {report}")
    return True


@click.command()
@click.argument("releases", nargs=-1)
def main(releases):
    """RELEASES are such as python@1.24.0 or typescript@latest. The default is a spread of both."""
    spread = [f"{language}@{version}" for language, versions in RELEASES.items() for version in versions.split()]
    for release in releases:
        language, _, version = release.partition("@")
        if language not in INSTALLERS or not version:
            raise click.BadParameter(f"{release} is neither python@VERSION nor typescript@VERSION.")
    address = f"127.0.0.1:{free_port()}"
    with tempfile.TemporaryDirectory() as folder:
        command = [Path(sys.executable).with_name("perdure"), "server", "--listen", address, "--data-dir", folder]
        with Process(command, Path(folder, "server.log"), ready=address):
            results = [passes(release, address) for release in releases or spread]
    click.echo(f"{results.count(True)} passed, {results.count(False)} failed")
    sys.exit(not all(results))


main()
