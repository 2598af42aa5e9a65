import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulation.run import simulate


@pytest.mark.parametrize("seed", range(120))
def test_nothing_is_lost(seed):
    violation = simulate(seed).violation
    assert not violation, f"To replay it: python -m tests.simulation --seeds {seed} --trace\n{violation}"


def test_one_seed_gives_one_trace():
    traces = [simulate(seed).trace for seed in (1, 2, 3, 2, 1)]
    assert traces[:2] == traces[:2:-1]
    assert len(set(traces)) == 3


def test_another_process_gives_the_same_trace():
    def trace(hash_seed):
        printed = subprocess.check_output(
            [sys.executable, "-m", "tests.simulation", "--seeds", "0-3", "--trace"],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "PYTHONHASHSEED": hash_seed},
            text=True,
        )
        return [line for line in printed.splitlines() if "CPU" not in line]

    first = trace("1")
    assert sum("FAULT" in line for line in first) > 10
    assert trace("2") == first
