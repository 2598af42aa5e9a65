"""What a run that finishes quickly leaves in a store that has no database."""

import pytest

from perdure_controller.storage.reader import RunReader
from perdure_protocol import calls
from perdure_protocol.tuning import Tuning
from tests.integration import workflows as w
from tests.integration.harness import finished, until_counted
from tests.support.processes import eventually

pytestmark = pytest.mark.usefixtures("no_database")


async def test_it_has_four_keys_and_is_not_read_again_to_be_packed(harness, monkeypatch):
    # However slow the machine, the run is then not checkpointed before it closes.
    monkeypatch.setattr("perdure_controller.queues.visibility.TICK_SECONDS", 600)
    monkeypatch.setattr("perdure_controller.queues.eviction._IDLE_SECONDS", 600)
    client = await harness.start(tuning=Tuning(log_seconds=600))
    await finished(client, w.steps, 0, id="short")
    await harness.until_gone("/active/")
    assert len(await harness.keys("/default/short")) == 4

    await harness.start()
    loaded, load = [], RunReader.load
    monkeypatch.setattr(RunReader, "load", lambda *arguments: loaded.append(arguments) or load(*arguments))
    harness.skip(60)
    await eventually(lambda: harness.keys("/packed/"))
    assert not loaded


async def test_a_list_shows_the_fields_that_its_summary_leaves_out(harness):
    client = await harness.start()
    handle = await finished(client, w.steps, 0, id="short")
    await until_counted(client, "ExecutionStatus = 'Completed'", 1)

    (listed,) = (await harness.call(calls.LIST, calls.LIST.request(namespace="default"))).executions

    assert listed == (await handle.describe()).raw
    assert (listed.first_run_id, listed.root_execution) == (handle.run_id, listed.execution)
    assert listed.execution_time == listed.start_time
