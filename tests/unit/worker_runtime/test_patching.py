"""Outside workflow code, a worker's process behaves as it did before."""

import subprocess
import sys
from pathlib import Path

import pytest


def run_python(*args, cwd=Path(__file__).parents[3]):
    done = subprocess.run([sys.executable, *args], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def run_scenario(*args):
    run_python("-m", "tests.unit.worker_runtime.patching_scenarios", *args)


def test_standard_functions_inspect_pickle_and_fail_as_before():
    run_scenario("unchanged")


def test_references_that_gc_freeze_has_set_aside_replay_too():
    run_scenario("after_gc_freeze")


def test_code_that_ran_often_before_the_worker_started_replays_too():
    run_scenario("after_warming_up")


@pytest.mark.parametrize(
    ("patcher", "first"),
    [
        ("freezegun", "perdure"),
        ("freezegun", "patcher"),
        ("time_machine", "perdure"),
        ("time_machine", "patcher"),
        ("mocks", "patcher"),
    ],
)
def test_another_patcher_works_and_leaves_workflows_guarded(patcher, first):
    run_scenario("beside", patcher, first)


def test_the_pytest_plugin_does_not_import_the_sdk(tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys\n"
        "def test_other(pytestconfig):\n"
        "    assert pytestconfig.pluginmanager.has_plugin('perdure')\n"
        "    assert not {'perdure', 'grpc', 'temporalio'} & sys.modules.keys()\n"
    )
    run_python("-m", "pytest", cwd=tmp_path)
