"""Times a rebuild of the visibility index, and queries on it: python benchmarks/visibility.py [RUNS]."""

import asyncio
import statistics
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.api.workflowservice import v1 as api

from perdure_cluster import keys
from perdure_cluster.registry.namespaces import Namespace, NamespaceRegistry
from perdure_cluster.store.interface import BATCH_OPERATIONS, Put
from perdure_cluster.store.sqlite import SqliteStore
from perdure_operator.frontend.visibility import THREADS, QueryPool, VisibilityService
from perdure_protocol import calls
from perdure_protocol.endpoint import Handlers
from perdure_protocol.search_attributes import INT, KEYWORD, payload_of

QUERIES = [
    "",
    "WorkflowId = 'order-777'",
    "WorkflowId STARTS_WITH 'order-77'",
    "ExecutionStatus = 'Running'",
    "WorkflowType = 'type-3' AND ExecutionStatus = 'Failed'",
    "Customer = 'customer-42'",
    "Amount > 10",
    "HistoryLength = 1",
]


def summary(number):
    info = WorkflowExecutionInfo(
        execution={"workflow_id": f"order-{number}", "run_id": str(uuid.uuid4())},
        type={"name": f"type-{number % 7}"},
        task_queue="orders",
        start_time={"seconds": 1_700_000_000 + number},
        status="WORKFLOW_EXECUTION_STATUS_" + {0: "RUNNING", 1: "FAILED"}.get(number % 20, "COMPLETED"),
        close_time={"seconds": 1_700_000_060 + number} if number % 20 else None,
    )
    info.search_attributes.indexed_fields["Customer"].CopyFrom(payload_of(f"customer-{number % 1000}", KEYWORD))
    info.search_attributes.indexed_fields["Amount"].CopyFrom(payload_of(number % 500, INT))
    return Put(keys.SUMMARIES + f"default/order-{number}/{info.execution.run_id}".encode(), info.SerializeToString())


async def median_ms(handlers, call, request):
    times = []
    for _ in range(9):
        began = time.perf_counter()
        await handlers.call(call, request)
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1000


async def measure(store, executor, runs):
    namespaces = NamespaceRegistry(store, lambda: "id")
    await namespaces.create(Namespace(name="default", search_attributes={"Customer": KEYWORD, "Amount": INT}))
    for start in range(0, runs, BATCH_OPERATIONS):
        await store.commit([summary(number) for number in range(start, min(start + BATCH_OPERATIONS, runs))])
    handlers, visibility = Handlers(), VisibilityService(store, namespaces, QueryPool(executor))
    visibility.register(handlers)

    began, longest_turn = time.perf_counter(), 0
    first = asyncio.ensure_future(handlers.call(calls.COUNT, api.CountWorkflowExecutionsRequest(namespace="default")))
    while not first.done():
        turn = time.perf_counter()
        await asyncio.sleep(0.001)
        longest_turn = max(longest_turn, time.perf_counter() - turn)
    print(f"Indexed {first.result().count} runs in {time.perf_counter() - began:.1f} s")
    print(f"The event loop's longest turn meanwhile: {longest_turn * 1000:.0f} ms")

    print(f"{'list 100, ms':>12} {'count, ms':>10}  filter")
    for query in QUERIES:
        page = api.ListWorkflowExecutionsRequest(namespace="default", query=query, page_size=100)
        count = api.CountWorkflowExecutionsRequest(namespace="default", query=query)
        listed, counted = await median_ms(handlers, calls.LIST, page), await median_ms(handlers, calls.COUNT, count)
        print(f"{listed:12.1f} {counted:10.1f}  {query}")
    await visibility.close()


async def main(runs):
    with (
        tempfile.TemporaryDirectory() as folder,
        ThreadPoolExecutor(1) as writes,
        ThreadPoolExecutor(THREADS) as queries,
    ):
        store = SqliteStore(Path(folder, "perdure.db"), writes)
        await measure(store, queries, runs)
        await store.close()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if len(sys.argv) > 1 else 100_000))
