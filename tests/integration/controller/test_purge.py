import pytest

import perdure
from perdure_cluster.store.etcd import EtcdStore
from perdure_cluster.store.interface import Delete
from perdure_protocol.calls.admin import PURGE
from perdure_protocol.errors import FailedPrecondition, InvalidArgument
from tests.integration import workflows as w
from tests.integration.controller.crashing_server import CrashingServer
from tests.integration.harness import finished, keys_in, start, until, until_counted, until_events, worker_for
from tests.support.processes import eventually


async def test_every_run_of_an_id_goes_and_no_key_is_left(harness, client):
    handle = await finished(client, w.chain, 3, id="doomed")
    other = await finished(client, w.steps, 2, id="doomed-not")

    assert await handle.purge(dry_run=True) == 3
    await harness.until_stored("/doomed/")
    assert await handle.purge() == 3

    assert not [key for key in await harness.keys("doomed") if b"doomed-not" not in key]
    with pytest.raises(perdure.NotFound):
        await handle.describe()
    assert await handle.purge() == 0
    assert await other.result() == [0, 1]
    await until_counted(client, "", 1)


async def test_one_run_of_an_id_can_go_alone(client):
    handle = await finished(client, w.chain, 3, id="chain")
    assert await client.handle("chain", run_id=handle.run_id).purge() == 1
    assert (await handle.describe()).status == "completed"
    assert await handle.purge(dry_run=True) == 2


async def test_an_open_run_goes_only_by_force(harness, client):
    handle = await start(client, w.sleeper, 3600, id="doomed")
    await until_events(handle, "TIMER_STARTED")
    await eventually(lambda: harness.keys("/due/", "doomed"))

    with pytest.raises(FailedPrecondition, match="still open"):
        await handle.purge()
    assert (await handle.describe()).status == "running"
    assert await handle.purge(force=True) == 1
    assert not await harness.keys("doomed")


async def test_children_go_only_if_it_is_recursive(harness, client):
    shallow, deep = [await finished(client, w.tree, 2, 2, id=id) for id in ("shallow", "deep")]
    assert await shallow.purge() == 1
    assert await client.handle("shallow.1").result() == 3
    assert await deep.purge(recursive=True) == 7
    assert not await harness.keys("deep")


async def test_children_in_another_namespace_go_too(harness, client):
    await (await harness.namespace("other")).set_access_policy(
        "open", {"rules": [{"namespaces": ["*"], "names": ["*"]}]}
    )
    handle = await finished(client, w.tree, 2, 2, "other", id="doomed")
    assert await handle.result() == 7
    await harness.until_stored("other/doomed.1.1")

    assert await handle.purge(recursive=True) == 7
    assert not await harness.keys("doomed")


async def test_an_open_child_refuses_the_whole_purge_unless_it_is_forced(harness, client):
    handle = await finished(client, w.abandon, id="doomed")
    with pytest.raises(FailedPrecondition, match=r"doomed\.child is still open"):
        await handle.purge(recursive=True)
    assert (await handle.describe()).status == "completed"
    assert await handle.purge(recursive=True, force=True) == 2
    assert not await harness.keys("doomed")


async def test_a_stranger_that_took_a_childs_id_is_spared(client):
    parent = await finished(client, w.tree, 1, 1, id="parent")
    stranger = await finished(client, w.steps, 1, id="parent.0")
    assert await parent.purge(recursive=True) == 2
    assert await stranger.result() == [0]


async def test_a_parent_hears_of_a_child_that_is_purged_by_force(client):
    parent = await start(client, w.supervise, id="parent")
    await until_events(parent, "CHILD_WORKFLOW_EXECUTION_STARTED")
    assert await client.handle("parent.child").purge(force=True) == 1
    assert await parent.result() == "Terminated"


async def test_a_purge_that_is_killed_halfway_finishes_by_itself(etcd, tmp_path):
    store = EtcdStore([etcd.url])

    async def left():
        return len(await keys_in(store, "/ids/", "doomed"))

    async def all_stored():
        return await left() == 21

    with CrashingServer(tmp_path, etcd) as server:
        async with await perdure.Client.connect(server.address) as client:
            async with worker_for(client):
                handle = await start(client, w.tree, 2, 4, id="doomed")
                assert await handle.result() == 21
            # A child gets its keys only once it has reported to its parent.
            await eventually(all_stored)
            server.die_after(1, Delete, "/ids/default/doomed.")
            with pytest.raises(perdure.Unavailable):
                request = PURGE.request(namespace="default", workflow_id="doomed", recursive=True)
                await client.connection.endpoint.call(PURGE, request)
        assert server.wait() == -9
        assert 0 < await left() < 21

        server.start()

        async def gone():
            return not await keys_in(store, "doomed")

        await eventually(gone)
    await store.close()


async def test_by_filter_a_dry_run_changes_nothing_and_open_runs_are_spared(harness, client):
    for number in range(5):
        await finished(client, w.tree, 1, 1, id=f"doomed-{number}")
    kept = await start(client, w.collect, 1, id="doomed-but-open")
    await until_counted(client, "CloseTime IS NOT NULL", 10)
    await until_counted(client, "", 11)
    doomed = client.matching("WorkflowId STARTS_WITH 'doomed'")

    assert await doomed.purge(dry_run=True) == perdure.Tally(matched=10)
    assert await doomed.purge(recursive=True) == perdure.Tally(matched=10, done=10)
    assert (await kept.describe()).status == "running"
    await until_counted(client, "", 1)
    assert (await doomed.purge(force=True)).done == 1
    assert not await harness.keys("doomed")


async def test_by_filter_runs_are_signaled_canceled_and_terminated(client):
    groups = {
        name: [await start(client, w.collect, 1, id=f"{name}-{number}") for number in range(3)]
        for name in ("signal", "cancel", "terminate", "spare")
    }
    await until_counted(client, "", 12)

    def group(name):
        return client.matching(f"WorkflowId STARTS_WITH '{name}'")

    all_three = perdure.Tally(matched=3, done=3)
    assert await group("spare").terminate(dry_run=True) == perdure.Tally(matched=3)
    assert await group("signal").signal(w.message, "hello") == all_three
    assert await group("cancel").cancel() == all_three
    assert await group("terminate").terminate() == all_three

    assert [await handle.result() for handle in groups["signal"]] == [["hello"]] * 3
    for name, status in (("cancel", "canceled"), ("terminate", "terminated"), ("spare", "running")):
        for handle in groups[name]:
            await until(handle, lambda now, status=status: now.status == status)


async def test_a_filter_can_be_neither_empty_nor_escape_its_parentheses(client):
    with pytest.raises(InvalidArgument, match="Give a filter"):
        client.matching(" ")
    with pytest.raises(InvalidArgument):
        await client.matching("WorkflowId = 'a') OR (WorkflowId != 'a'").purge()
