"""Seeded random concurrent workflows give the same commands live and on replay, in any process and Python version."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import perdure
from tests.support.programs import digest, every_feature, random_program, record

HISTORIES = sorted((Path(__file__).parent / "histories").glob("*/*.json"))

# Of the commands of seeds 0 to 299. If it changes, runs that are open in production will no longer replay.
DIGEST = "b525a95c40f91055"


@pytest.mark.parametrize("first", range(1000, 1400, 100))
def test_a_random_program_replays(first):
    for seed in range(first, first + 100):
        perdure.check_replay(record(seed)[0], [random_program])


def test_the_commands_are_those_of_every_other_python_version():
    assert digest(range(300)) == DIGEST


def test_the_commands_do_not_depend_on_the_hash_seed_or_on_what_is_imported_first():
    script = "from tests.support.programs import digest; print(digest(range(300)))"
    printed = subprocess.check_output(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[3], env=os.environ | {"PYTHONHASHSEED": "7"}
    )
    assert printed.decode().strip() == DIGEST


def test_histories_recorded_on_each_supported_python_replay():
    assert {path.parent.name for path in HISTORIES} == {"3.11", "3.12", "3.13", "3.14"}
    for path in HISTORIES:
        perdure.check_replay(path.read_bytes(), [random_program, every_feature])


def test_a_history_in_which_outcomes_came_in_another_order_is_noticed():
    history, _ = record(0)
    completions = [
        event.activity_task_completed_event_attributes
        for event in history.events
        if event.HasField("activity_task_completed_event_attributes")
    ]
    first, second = completions[:2]
    first.scheduled_event_id, second.scheduled_event_id = second.scheduled_event_id, first.scheduled_event_id
    with pytest.raises(perdure.NondeterminismError):
        perdure.check_replay(history, [random_program])
