"""On a real etcd, a namespace that passes its budget is refused, and the others go on."""

import itertools

import pytest
from temporalio.api.workflowservice import v1 as api

import perdure
from perdure_cluster.store.interface import Put
from perdure_protocol import calls
from perdure_protocol.errors import ResourceExhausted
from perdure_protocol.limits import MIB
from perdure_protocol.storage_limit import is_storage_limit
from perdure_server.serve import serve
from perdure_server.settings import Settings
from tests.integration import workflows as w
from tests.integration.controller import hogs
from tests.integration.harness import finished, keys_in, start, until, until_counted
from tests.integration.telemetry.test_metrics import scrape, scrape_until
from tests.support.etcd import Etcd
from tests.support.processes import eventually

QUOTA = 32 * MIB
ANY_PORT = "127.0.0.1:0"
NUMBERS = itertools.count()


@pytest.fixture
def etcd(tmp_path):
    with Etcd(tmp_path, f"--quota-backend-bytes={QUOTA}", fsync=False) as running:
        yield running
        assert "space exceeded" not in running.output()


def options(etcd, *budgets):
    return {"etcd": (etcd.url,), "etcd_quota": QUOTA, "namespace_budgets": budgets, "health": ANY_PORT}


async def store_run(frontend, namespace, size=100_000):
    """Starts a run and terminates it, or returns the refusal."""
    number = next(NUMBERS)
    request = api.StartWorkflowExecutionRequest(namespace=namespace, workflow_id=f"run-{number}")
    request.workflow_type.name, request.task_queue.name = "keep", "nobody"
    request.input.payloads.add(data=hogs.noise(size, number))
    try:
        await frontend.call(calls.START, request)
    except ResourceExhausted as refusal:
        return refusal
    await perdure.Client(frontend, namespace).handle(request.workflow_id).terminate()
    return None


async def fill(frontend, namespace, cause):
    """Old revisions count until they are compacted, so a first refusal may lift again."""
    refusals = []

    async def stays_refused():
        while not (refusal := await store_run(frontend, namespace)):
            refusals.clear()
        refusals.append(refusal)
        return len(refusals) > 30 and cause in refusal.message and refusal

    return await eventually(stays_refused)


async def top_up(server, fraction):
    """Adds another program's keys, until etcd is that full with no old revisions to drop."""
    space, settled = server.space, []

    async def stays_full():
        if space.used() < space.capacity * fraction:
            settled.clear()
            await server.store.commit([Put(b"/other/%d" % next(NUMBERS), hogs.noise(100_000))])
        settled.append(True)
        return len(settled) > 30

    await eventually(stays_full)


def signal(id, request_id):
    execution = {"workflow_id": id}
    return api.SignalWorkflowExecutionRequest(
        namespace="shop", workflow_execution=execution, signal_name="other", request_id=request_id
    )


async def test_a_namespace_past_its_budget_is_refused_until_it_purges(harness, etcd):
    neighbour = await harness.start(**options(etcd, "shop=2Mi"))
    shop = await harness.namespace("shop")
    waiting, parent = await start(shop, w.collect, 1), await start(shop, w.tree, 1, 2, delay=3600)
    await harness.call(calls.SIGNAL, signal(waiting.id, "first"))

    refusal = await fill(harness, "shop", "Namespace shop has used its budget")
    assert is_storage_limit(refusal) and "of 2.0 MiB" in refusal.message
    with_start = api.SignalWithStartWorkflowExecutionRequest(
        namespace="shop",
        workflow_id=waiting.id,
        signal_name="other",
        workflow_type={"name": "collect"},
        task_queue={"name": w.QUEUE},
    )
    update = api.UpdateWorkflowExecutionRequest(
        namespace="shop",
        workflow_execution={"workflow_id": waiting.id},
        request={"meta": {"update_id": "u"}, "input": {"name": "change"}},
    )
    messages = {calls.SIGNAL: signal(waiting.id, "second"), calls.SIGNAL_WITH_START: with_start, calls.UPDATE: update}
    for call, request in messages.items():
        with pytest.raises(ResourceExhausted, match="Namespace shop has used its budget"):
            await harness.call(call, request)
    # A repeat of a signal that was taken is not refused, and an open run starts its children.
    await harness.call(calls.SIGNAL, signal(waiting.id, "first"))
    harness.skip(3600)
    assert await parent.result() == 3
    assert await (await finished(neighbour, w.steps, 2)).result() == [0, 1]
    read = await scrape_until(harness.server.health_address, lambda read: read("namespace_over_budget"))
    assert read("namespace_over_budget", namespace="default") == 0
    assert (
        read("namespace_stored_bytes", namespace="shop") > read("namespace_budget_bytes", namespace="shop") == 2 * MIB
    )

    await until_counted(shop, "WorkflowType = 'keep'", len(await harness.keys("/ids/shop/run-")))
    await shop.matching("WorkflowType = 'keep'").purge(force=True)
    await waiting.signal(w.message, "went on")
    assert await waiting.result() == ["went on"]


async def test_hosts_agree_on_what_is_really_stored_and_a_restart_keeps_it(etcd):
    settings = Settings(listen=ANY_PORT, **options(etcd, "3Mi"))

    async def counts_match(*servers):
        stored = sum(len(key) + len(value) for key, value in (await keys_in(servers[0].store, "/default/")).items())
        own = [(await scrape(each.health_address))("namespace_stored_bytes") for each in servers]
        totals = [each.history.shares.usage.totals["default"] for each in servers]
        return all(own) and all(stored < figure < stored * 1.02 for figure in (sum(own), *totals))

    async with serve(settings) as first, serve(settings) as second:
        await scrape_until(second.health_address, lambda read: read("history_shards") > 64)
        await fill(first.frontend, "default", "has used its budget")
        await eventually(lambda: counts_match(first, second))

    async with serve(settings) as restarted:
        await eventually(lambda: counts_match(restarted))
        assert "has used its budget" in (await store_run(restarted.frontend, "default")).message


async def test_by_default_the_largest_namespace_leaves_room_for_the_others(harness, etcd):
    await harness.start(worker=False, **options(etcd))
    shop, neighbour = await harness.namespace("shop"), await harness.namespace("reports")
    sleeper = await start(shop, w.sleeper, 3600)
    await fill(harness, "shop", "Namespace shop has used its budget")
    space = harness.server.space
    assert 0.55 < space.used() / space.capacity < 0.7
    assert await (await finished(neighbour, w.steps, 2)).result() == [0, 1]

    await top_up(harness.server, 0.76)
    harness.skip(3600)
    await until(sleeper, lambda now: "namespace shop is past its budget" in now.held)
    assert (await scrape(harness.server.health_address))("runs_held_back", namespace="shop") == 1
    assert await (await finished(neighbour, w.steps, 2)).result() == [0, 1]


async def test_a_lone_namespace_may_use_all_and_a_later_one_still_starts(harness, etcd):
    await harness.start(worker=False, **options(etcd))
    await harness.namespace("shop", worker=False)
    await fill(harness, "shop", "etcd is nearly full")
    late = await harness.namespace("reports")
    assert await (await finished(late, w.steps, 2)).result() == [0, 1]
    assert await store_run(harness, "shop")

    await top_up(harness.server, 0.81)
    assert "etcd is nearly full" in (await eventually(lambda: store_run(harness, "reports", size=1))).message


async def test_the_server_warns_days_before_the_rate_and_retention_fill_etcd(harness, etcd, caplog):
    await harness.start(worker=False, **options(etcd))
    # 25 kB in ten minutes is 3.6 MB a day, which a week's retention lets grow past 70% of 28 MiB.
    await store_run(harness, "default", size=25_000)
    await eventually(lambda: harness.keys("/closed/default/"))
    await eventually(lambda: 25_000 < harness.server.history.shares.usage.totals["default"] < 29_000)
    harness.skip(61)
    address = harness.server.health_address
    read = await scrape_until(address, lambda read: read("store_seconds_until_full") < float("inf"))
    assert 4 < read("store_seconds_until_full") / 86_400 < 6.5
    assert "etcd will be too full for new workflows in about" in caplog.text and "Namespace default" in caplog.text

    await harness.server.host.namespaces.update("default", lambda it: it.retention.FromSeconds(86_400))
    harness.skip(301)
    await scrape_until(address, lambda read: read("store_seconds_until_full") == float("inf"))
