"""Spans from client to activity, and the fields of log records."""

import asyncio
import json
import logging
import subprocess
import sys
from collections import Counter
from datetime import timedelta

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ParentBased
from temporalio import activity as temporal_activity
from temporalio.client import Client as TemporalClient
from temporalio.contrib.opentelemetry import TracingInterceptor
from temporalio.worker import Worker as TemporalWorker

import perdure
from perdure.encryption import EncryptionCodec
from perdure.testing import Environment
from tests.integration import sample_app
from tests.integration.sample_app import QUEUE
from tests.support.processes import Process, eventually
from tests.support.tools import REPOSITORY


class UnhashableProvider(TracerProvider):
    """As logfire's is."""

    __hash__ = None


@pytest.fixture
def provider(monkeypatch):
    # Setting the global provider could not be undone for the other tests.
    provided = UnhashableProvider(shutdown_on_exit=False)
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provided)
    return provided


@pytest.fixture
def spans(provider):
    exporter = InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return exporter.get_finished_spans


def lineage(spans, name):
    """The names from the root down to the last span of this name."""
    by_id = {span.context.span_id: span for span in spans}
    span, names = [each for each in spans if each.name == name][-1], []
    while span:
        names.insert(0, span.name)
        span = span.parent and by_id.get(span.parent.span_id)
    return names


@perdure.activity
def look_up(card: str) -> None:
    with trace.get_tracer_provider().get_tracer("shop").start_as_current_span("SELECT"):
        logging.getLogger("shop").warning("Looked a card up", extra={"table": "cards"})


@perdure.workflow
async def audit(card: str) -> None:
    perdure.logger.warning("Auditing")
    await look_up(card)
    await asyncio.sleep(0.001)
    await perdure.activity_named("archive", task_queue="records", timeout=timedelta(seconds=60))(card)


@pytest.mark.parametrize("cached_runs", [100, 0])
async def test_one_trace_from_client_to_activity_however_often_the_run_is_replayed(
    client, provider, spans, cached_runs
):
    async with sample_app.serving(client, cached_runs=cached_runs):
        with provider.get_tracer("shop").start_as_current_span("POST /orders"):
            handle = await client.start(sample_app.checkout, sample_app.order("flaky", ["desk"]), task_queue=QUEUE)
        await handle.result()

    assert lineage(spans(), "RunActivity:ship") == [
        *("POST /orders", "StartWorkflow:checkout", "RunWorkflow:checkout", "RunWorkflow:delivery", "RunActivity:ship")
    ]
    assert len({span.context.trace_id for span in spans()}) == 1
    counts = Counter(span.name for span in spans())
    tasks = sum(it.HasField("workflow_task_completed_event_attributes") for it in (await handle.history()).events)
    assert [counts[f"RunActivity:{name}"] for name in ("reserve", "charge", "ship")] == [1, 3, 1]
    # A task that the child's end overtakes is tried again.
    assert tasks <= counts["RunWorkflow:checkout"] <= tasks + 1
    assert [span.status.is_ok for span in spans() if span.name == "RunActivity:charge"] == [False, False, True]


async def test_a_trace_crosses_to_and_from_temporals_sdk(server, client, provider, spans):
    @temporal_activity.defn
    async def archive(card: str) -> None:
        return

    theirs = await TemporalClient.connect(server.address, interceptors=[TracingInterceptor(provider.get_tracer("sdk"))])
    async with (
        TemporalWorker(theirs, task_queue="records", activities=[archive]),
        perdure.Worker(client, task_queue=QUEUE, workflows=[audit], activities=[look_up], grace=0),
    ):
        await theirs.execute_workflow("audit", "visa", id="audit", task_queue=QUEUE)
    assert lineage(spans(), "RunActivity:archive") == [
        "StartWorkflow:audit",
        "RunWorkflow:audit",
        "RunActivity:archive",
    ]
    assert lineage(spans(), "SELECT") == ["StartWorkflow:audit", "RunWorkflow:audit", "RunActivity:look_up", "SELECT"]


async def test_a_run_that_was_started_with_no_trace_has_one_if_it_is_sampled(client, provider, spans, monkeypatch):
    async def run_untraced(id):
        with monkeypatch.context() as untraced:
            untraced.setattr(trace, "get_tracer_provider", trace.NoOpTracerProvider)
            handle = await client.start(sample_app.invoice, {}, id=id, task_queue=QUEUE, header={"_tracer-data": [1]})
        async with sample_app.serving(client, replay_gate=False):
            await sample_app.until(handle, lambda run: run.stalled)
        await handle.terminate()

    await run_untraced("sampled")
    assert [span.name for span in spans()][:2] == ["RunWorkflow:invoice", "RunActivity:reserve"]
    assert len({span.context.trace_id for span in spans()}) == 1
    assert spans()[-1].status.description == "KeyError: 'total'"

    quiet, exporter = TracerProvider(ParentBased(ALWAYS_OFF), shutdown_on_exit=False), InMemorySpanExporter()
    quiet.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: quiet)
    await run_untraced("unsampled")
    assert not exporter.get_finished_spans()


@pytest.mark.parametrize("codec", [EncryptionCodec({"key": b"k" * 32}), None], ids=["encrypted", "in the clear"])
async def test_with_encryption_a_span_has_only_the_type_of_an_error(spans, codec):
    balance = perdure.Query[[], int]("balance")

    @perdure.activity(retry=perdure.RetryPolicy(max_attempts=1))
    async def decline(card: str) -> None:
        raise ValueError(card)

    @perdure.workflow
    async def paying(card: str, stalls: bool) -> None:
        balance.handler(lambda: int(card))
        try:
            await decline(card)
        except perdure.ActivityError:
            raise (KeyError if stalls else perdure.ApplicationError)(card) from None

    async with Environment(codec=codec, skip_time=False) as env:
        await env.serve(paying, decline)
        handle = await env.start(paying, "Private4111", False)
        with pytest.raises(perdure.WorkflowFailed):
            await handle.result()
        with pytest.raises(perdure.QueryFailed):
            await handle.query(balance)
        await env.stall_of(await env.start(paying, "Private4111", True))
    failed = [span for span in spans() if not span.status.is_ok]
    assert {span.name for span in failed} == {"RunActivity:decline", "RunWorkflow:paying", "QueryWorkflow:balance"}
    assert {"ValueError", "KeyError"} <= {span.status.description.partition(":")[0] for span in failed}
    assert {"Private4111" in span.to_json() for span in failed} == {codec is None}


async def test_with_no_provider_nothing_is_loaded_or_sent(client, worker):
    handle = await client.start(sample_app.delivery, "desk", task_queue=QUEUE)
    await handle.result()
    assert b"_tracer-data" not in (await handle.history()).SerializeToString()
    code = "import sys, perdure; print({'opentelemetry', 'prometheus_client'} & set(sys.modules))"
    assert (await asyncio.to_thread(subprocess.check_output, [sys.executable, "-c", code])) == b"set()\n"


async def test_a_workers_log_has_ids_and_no_payloads(server, client, tmp_path):
    secret = "4111-1111-1111-1111"
    command = [sys.executable, "-m", "perdure_cli", "worker", __name__, sample_app.__name__, "--task-queue", QUEUE]
    command += ["--address", server.address, "--cached-runs", "0", "--log-level", "debug"]
    with Process(command, tmp_path / "log", cwd=REPOSITORY, env={"PERDURE_LOG_FORMAT": "json"}) as worker:
        audited = await client.start(audit, secret, id="audit", task_queue=QUEUE)
        await client.start(sample_app.newsletter, secret, id="retried", task_queue=QUEUE)
        await client.start(sample_app.invoice, {"card": secret}, id="stalled", task_queue=QUEUE)
        await sample_app.until(audited, lambda run: "records" in run.awaited_queues)
        await eventually(lambda: "is stalled" in worker.output() and "Attempt 1" in worker.output())
        output = worker.output()
    assert secret not in output
    records = [json.loads(line) for line in output.split("\n")[:-1] if not line.startswith("Serving")]

    def only(words):
        (record,) = [each for each in records if words in each["message"]]
        return record

    ids = {"workflow_id": "audit", "run_id": audited.run_id, "level": "warning"}
    assert ids.items() <= only("Auditing").items()
    assert (ids | {"activity": "look_up", "attempt": 1, "table": "cards"}).items() <= only("Looked a card up").items()
    assert only("Attempt 1")["workflow_id"] == "retried"
    assert only("is stalled")["workflow_id"] == "stalled" and "KeyError" in only("is stalled")["exception"]
