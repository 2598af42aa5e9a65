"""Runs that Perdure 0.1.0 recorded replay under revision 1 of the language."""

import json
from pathlib import Path

import pytest

import perdure
from perdure.definitions.loading import load
from perdure.replay.errors import NondeterminismError
from perdure.replayer import parse_history
from perdure_model.definition import DefinitionSpec
from perdure_model.definition.revision import Revision
from perdure_model.definition.start import definition_header, read_header
from perdure_protocol.names import DEFINITION_HEADER

HISTORIES = Path(__file__).parent / "histories" / "v1"


@pytest.mark.parametrize("path", sorted(HISTORIES.glob("*.json")), ids=lambda path: path.stem)
def test_it_replays(path):
    perdure.check_replay(path.read_text(), [])


@pytest.mark.parametrize("name", ["jobs", "timeouts", "rerun", "later-refused", "expressions", "expression-cost"])
def test_it_would_not_replay_under_revision_2(name):
    history = parse_history((HISTORIES / f"{name}.json").read_text())
    header = history.events[0].workflow_execution_started_event_attributes.header.fields[DEFINITION_HEADER]
    header.data = json.dumps(json.loads(header.data) | {"format": 2}).encode()
    with pytest.raises(NondeterminismError):
        perdure.check_replay(history, [])


@pytest.mark.parametrize("revision", Revision)
def test_a_child_has_its_parents_revision(revision):
    child = DefinitionSpec.model_validate({"steps": [{"name": "a", "sleep": "1s"}]})
    parent = DefinitionSpec.model_validate({"steps": [{"name": "a", "workflow": {"definitionRef": {"name": "child"}}}]})
    definition = load(definition_header(parent, {"child": child}, revision).data)
    assert read_header(definition.header_for("child").data).revision == revision
