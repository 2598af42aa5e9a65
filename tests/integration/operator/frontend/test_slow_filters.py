"""Slow filters on a whole server. Here a filter is slow because its search is made to wait."""

import asyncio
import threading

import pytest
from temporalio.api.workflowservice import v1 as api
from temporalio.client import Schedule, ScheduleActionStartWorkflow, ScheduleSpec

from perdure_cluster.database.query_pool import MAX_SLOW_QUERIES
from perdure_cluster.database.sqlite import SqliteConnection
from tests.integration.operator.frontend.workflows import listed
from tests.support.processes import eventually


@pytest.mark.parametrize(
    ("call", "request_type"),
    [
        ("count_workflow_executions", api.CountWorkflowExecutionsRequest),
        ("count_schedules", api.CountSchedulesRequest),
    ],
)
async def test_runs_start_and_are_listed_while_slow_filters_run(client, monkeypatch, call, request_type):
    await client.create_schedule(
        "s", Schedule(ScheduleActionStartWorkflow("w", id="w", task_queue="q"), ScheduleSpec())
    )
    released, waiting, real_search = threading.Event(), [], SqliteConnection.read

    def slow_search(connection, sql, parameters=()):
        if b"absent" in parameters:
            waiting.append(None)
            assert released.wait(60)
        return real_search(connection, sql, parameters)

    monkeypatch.setattr(SqliteConnection, "read", slow_search)
    request = request_type(namespace="default", query="WorkflowType = 'absent'")
    slow = asyncio.gather(*(getattr(client.workflow_service, call)(request) for _ in range(MAX_SLOW_QUERIES)))
    try:
        await eventually(lambda: len(waiting) == MAX_SLOW_QUERIES)
        await client.start_workflow("w", id="new", task_queue="q")
        await listed(client, "WorkflowId = 'new'", 1)
    finally:
        released.set()
    assert [answer.count for answer in await slow] == [0] * MAX_SLOW_QUERIES
