"""Slow filters on a whole server. Here a filter is slow because its search is made to wait."""

import asyncio
import threading

import pytest
from temporalio.api.workflowservice import v1 as api
from temporalio.client import Schedule, ScheduleActionStartWorkflow, ScheduleSpec

from perdure_operator.frontend.visibility.index import IndexReader
from perdure_operator.frontend.visibility.query_pool import MAX_SLOW_QUERIES
from tests.integration.operator.frontend.workflows import listed
from tests.support.processes import eventually


@pytest.mark.parametrize(
    ("search", "call", "request_type"),
    [
        ("count", "count_workflow_executions", api.CountWorkflowExecutionsRequest),
        ("matching_keys", "count_schedules", api.CountSchedulesRequest),
    ],
)
async def test_runs_start_and_are_listed_while_slow_filters_run(client, monkeypatch, search, call, request_type):
    await client.create_schedule(
        "s", Schedule(ScheduleActionStartWorkflow("w", id="w", task_queue="q"), ScheduleSpec())
    )
    released, waiting, real_search = threading.Event(), [], getattr(IndexReader, search)

    def slow_search(*arguments):
        waiting.append(None)
        assert released.wait(60)
        return real_search(*arguments)

    monkeypatch.setattr(IndexReader, search, slow_search)
    request = request_type(namespace="default", query="WorkflowType = 'absent'")
    slow = asyncio.gather(*(getattr(client.workflow_service, call)(request) for _ in range(MAX_SLOW_QUERIES)))
    try:
        await eventually(lambda: len(waiting) == MAX_SLOW_QUERIES)
        await client.start_workflow("w", id="new", task_queue="q")
        await listed(client, "WorkflowId = 'new'", 1)
    finally:
        released.set()
    assert [answer.count for answer in await slow] == [0] * MAX_SLOW_QUERIES
