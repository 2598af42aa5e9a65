"""The package works where users put it: in a clean environment, away from the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.tools import REPOSITORY, find_program

# `make test` sets the variable.
UV = os.environ.get("UV") or find_program("uv") or REPOSITORY / ".tools/uv/bin/uv"


def wheel(directory):
    subprocess.run([UV, "build", "--quiet", "--wheel", "--out-dir", directory, REPOSITORY], check=True)
    [built] = directory.glob("*.whl")
    return built


def git_url(directory):
    if not (REPOSITORY / ".git").exists():
        pytest.skip("This is not a git checkout.")
    return f"git+{REPOSITORY.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_perdure_runs_the_examples(source, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}

    def run(*command):
        return subprocess.run(
            command, cwd=tmp_path, env=environment, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    shutil.copytree(REPOSITORY / "examples", tmp_path / "examples")
    run(UV, "venv", "--quiet", "--python", sys.executable, "venv")
    run(UV, "pip", "install", "--quiet", "--python", "venv/bin/python", source(tmp_path / "dist"))

    hello, order = "examples/hello", "examples/order-approval"
    assert run("venv/bin/perdure", "run", hello, "--worker", f"{hello}/workflows.py") == '"Hello, Ada"\n'
    files = (f"{order}/order.yaml", f"{order}/approve.yaml")
    assert "parcel-desk" in run("venv/bin/perdure", "run", *files, "--worker", f"{order}/activities.py")
    assert run("venv/bin/python", "-c", "import perdure; print(perdure.__file__)").startswith(str(tmp_path.resolve()))
