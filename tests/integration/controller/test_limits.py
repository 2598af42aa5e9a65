"""Limits on a run, on how many are under way, and on rates."""

import asyncio

import pytest
from temporalio.api.enums.v1 import ResourceExhaustedCause
from temporalio.api.errordetails.v1 import ResourceExhaustedFailure

import perdure
from perdure_protocol import calls, limits
from perdure_protocol.errors import FailedPrecondition, InvalidArgument, ResourceExhausted
from tests.integration import workflows as w
from tests.integration.harness import events_of, finished, start, until, until_counted, until_events
from tests.support.processes import eventually

ONE_AT_A_TIME = {"concurrency": [{"name": "one", "workflowType": "turn", "maxRunning": 1}]}


@pytest.mark.parametrize(
    ("limit", "workflow", "args", "reason"),
    [
        ({"historyEvents": 30}, w.steps, [10], "limit of 30 events"),
        ({"historyBytes": 2000}, w.steps, [10], "2000 bytes"),
        ({"pending": 3}, w.side_by_side, ["a", "b", "c", "d"], "3 pending activities"),
        ({"pending": 3}, w.tree, [1, 4], "3 pending children"),
    ],
)
async def test_a_run_that_would_pass_a_limit_stalls_alone_until_it_is_raised(
    harness, client, limit, workflow, args, reason
):
    await client.set_policy("tight", {"limits": limit})
    handle = await start(client, workflow, *args)

    assert reason in str((await until(handle, lambda now: now.stalled)).stalled)
    await until_counted(client, "TemporalReportedProblems IS NOT NULL", 1)
    assert await (await start(client, w.steps, 1)).result() == [0]

    await client.set_policy("tight", None)
    harness.skip(60)
    assert await handle.result()


async def test_nesting_stalls_the_deepest_run(harness, client):
    await client.set_policy("tight", {"limits": {"childDepth": 2}})
    root = await start(client, w.tree, 3, 1, id="root")
    assert "nested 2 deep" in str((await until(client.handle("root.0.0"), lambda now: now.stalled)).stalled)
    await client.set_policy("tight", {"limits": {"childDepth": 3}})
    harness.skip(60)
    assert await root.result() == 4


async def test_a_run_is_warned_at_four_fifths_and_its_signals_are_refused_past_the_limit(client):
    await client.set_policy("tight", {"limits": {"historyEvents": 20}})
    handle = await start(client, w.collect, 1, id="nobody-reads")
    await handle.suspend()
    warnings = {}
    with pytest.raises(FailedPrecondition, match="limit of 20 events"):
        for _ in range(30):
            await handle.signal("other")
            now = await handle.describe()
            warnings[now.history_length] = now.warning
    assert not warnings[15]
    assert warnings[16] == "The run has 16 events in its history, and stalls past 20."
    await handle.terminate()


async def test_a_request_past_a_limit_is_refused_with_its_name(client):
    with pytest.raises(InvalidArgument, match=f"workflow_id.*{limits.NAME_BYTES}"):
        await start(client, w.steps, 1, id="x" * (limits.NAME_BYTES + 1))
    request = calls.START.request(namespace="default", workflow_id="large")
    request.workflow_type.name = request.task_queue.name = "any"
    request.input.payloads.add(data=bytes(limits.PAYLOAD_BYTES + 4096))
    with pytest.raises(InvalidArgument, match=str(limits.PAYLOAD_BYTES)):
        await client.connection.call(calls.START, request)


async def test_a_history_larger_than_a_message_is_paged(harness):
    await harness.start(worker=False)
    async with await perdure.Client.connect(harness.server.address) as client:
        handle = await start(client, w.collect, 1)
        for _ in range(9):
            await handle.signal("other", "x" * 2_000_000)
        assert (await handle.history()).ByteSize() > limits.MESSAGE_BYTES


async def test_requests_past_the_namespaces_rate_are_refused_and_no_others(harness, client):
    other = await harness.namespace("other", worker=False)
    await client.set_policy("slow", {"limits": {"requestsPerSecond": 5}})

    async def refusals(namespace):
        request = calls.DESCRIBE.request(namespace=namespace, execution={"workflow_id": "absent"})
        endpoint = remote.connection.endpoint
        answers = await asyncio.gather(
            *(endpoint.call(calls.DESCRIBE, request) for _ in range(50)), return_exceptions=True
        )
        return [each for each in answers if isinstance(each, ResourceExhausted)]

    async with await perdure.Client.connect(harness.server.address) as remote:
        refused = await refusals(client.namespace)
        assert 0 < len(refused) <= 45
        assert "5 requests a second" in refused[0].message
        cause = refused[0].detail(ResourceExhaustedFailure).cause
        assert cause == ResourceExhaustedCause.RESOURCE_EXHAUSTED_CAUSE_RPS_LIMIT
        assert not await refusals(other.namespace)
        # The client waits its turn, and workers are not counted.
        assert await (await start(remote, w.steps, 30)).result() == list(range(30))


async def until_begun(*names):
    await eventually(lambda: len(w.performed) >= len(names))
    assert w.performed == list(names)


async def test_runs_past_a_concurrency_limit_wait_in_order(client):
    await client.set_policy("fleet", {"concurrency": [{"name": "two", "workflowType": "tu*", "maxRunning": 2}]})
    names = list("abcde")
    handles = []
    for name in names:
        handles.append(await start(client, w.turn, name, id=name))
        await until_begun(*names[: min(len(handles), 2)])
    assert (await handles[4].describe()).queued_by == "WorkflowPolicy/fleet:two"
    assert await (await start(client, w.sleeper, 0.2)).result() == "awake"

    for index, handle in enumerate(handles):
        await until_begun(*names[: index + 2])
        await handle.signal(w.message, None)
        await handle.result()


async def test_a_limit_with_a_key_holds_for_each_value(client):
    await client.set_policy("fleet", {"concurrency": [{"name": "each", "key": "customer", "maxRunning": 1}]})

    def start_for(name, *labels):
        return start(client, w.turn, name, search_attributes={"PerdureLabels": list(labels)})

    first = await start_for("ada 1", "customer=ada")
    await until_begun("ada 1")
    await start_for("ada 2", "customer=ada")
    await start_for("bob", "customer=bob")
    await until_begun("ada 1", "bob")
    await start_for("nobody", "team=a")
    await until_begun("ada 1", "bob", "nobody")
    await first.terminate()
    await until_begun("ada 1", "bob", "nobody", "ada 2")


@pytest.mark.parametrize("restart_first", [False, True])
async def test_when_the_holder_is_deleted_and_the_host_restarts_the_next_runs_and_never_two(
    harness, client, restart_first
):
    await client.set_policy("fleet", ONE_AT_A_TIME)
    a, b, c = [await start(client, w.turn, name, id=name) for name in "abc"]
    await until_begun("a")
    await until_events(a, "ACTIVITY_TASK_COMPLETED")
    await harness.start(worker=False) if restart_first else None
    await a.purge(force=True)
    await harness.start()

    await until_events(b, "ACTIVITY_TASK_COMPLETED")
    await finished(client, w.sleeper, 0.2)
    assert (await c.describe()).queued_by
    assert "c" not in w.performed
    await b.signal(w.message, None)
    await c.signal(w.message, None)
    await c.result()
    assert list(await harness.keys("/places/", "/default/")) == []


async def test_a_place_is_kept_through_continue_as_new_and_given_up_by_a_cancel(client):
    await client.set_policy("fleet", ONE_AT_A_TIME)
    a, b, _ = [await start(client, w.turn, name, 2, id=name) for name in "abc"]
    await until_begun("a")
    await a.signal(w.message, None)
    await until_begun("a", "a")
    await b.cancel()
    await until(b, lambda now: now.status == "canceled")
    await a.signal(w.message, None)
    await until_begun("a", "a", "c")


async def test_removing_a_limit_lets_those_that_wait_begin(client):
    await client.set_policy("fleet", ONE_AT_A_TIME)
    for name in "abc":
        await start(client, w.turn, name)
    await until_begun("a")
    await client.set_policy("fleet", None)
    await eventually(lambda: sorted(w.performed) == ["a", "b", "c"])


async def test_a_concurrency_limit_holds_across_hosts(harness, etcd, tmp_path):
    client = await harness.start(etcd=(etcd.url,))
    await client.set_policy("fleet", {"concurrency": [{"name": "three", "maxRunning": 3}]})
    async with type(harness)(tmp_path) as second:
        await second.start(etcd=(etcd.url,), worker=False)
        handles = await asyncio.gather(*(start(client, w.steps, 2) for _ in range(30)))
        await asyncio.gather(*(handle.result() for handle in handles))
    changes = []
    for handle in handles:
        began, *_ = await events_of(handle, "WORKFLOW_TASK_STARTED")
        (ended,) = await events_of(handle, "WORKFLOW_EXECUTION_COMPLETED")
        changes += [(began.event_time.ToNanoseconds(), 1), (ended.event_time.ToNanoseconds(), -1)]
    under_way = [sum(change for _, change in sorted(changes)[:count]) for count in range(len(changes))]
    assert 1 <= max(under_way) <= 3


@pytest.mark.parametrize(("workflow", "args"), [(w.steps, [11]), (w.side_by_side, list("abcdefghijk"))])
async def test_a_task_queue_hands_out_activities_no_faster_than_its_rate(client, workflow, args):
    await client.set_policy("gentle", {"taskQueues": [{"name": w.QUEUE, "activitiesPerSecond": 10}]})
    handle = await finished(client, workflow, *args)
    first, *_ = await events_of(handle, "ACTIVITY_TASK_SCHEDULED")
    times = [event.event_time.ToNanoseconds() for event in await events_of(handle, "ACTIVITY_TASK_STARTED")]
    assert len(times) == 11
    # One more may go at once after a pause.
    assert max(times) - first.event_time.ToNanoseconds() > 0.85e9


async def test_a_rate_of_zero_holds_activities_back_until_it_is_lifted(client):
    await client.set_policy("gentle", {"taskQueues": [{"name": w.QUEUE, "activitiesPerSecond": 0}]})
    handle = await start(client, w.steps, 1)
    await until_events(handle, "ACTIVITY_TASK_SCHEDULED")
    await finished(client, w.sleeper, 0.3)
    assert not w.performed
    await client.set_policy("gentle", None)
    assert await handle.result() == [0]


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"retention": {"complete": "1h"}}, "did you mean completed"),
        ({"limits": {"pending": 0}}, "spec.limits.pending"),
        ({"concurrency": [{"name": "a", "maxRunning": 1}] * 2}, "a name of its own"),
    ],
)
async def test_a_bad_policy_is_refused_with_the_cause(client, spec, cause):
    with pytest.raises(InvalidArgument, match=cause):
        await client.set_policy("bad", spec)
