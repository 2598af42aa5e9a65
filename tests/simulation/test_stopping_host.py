"""A host that stops leaves no caller waiting."""

import asyncio

from temporalio.api.workflowservice import v1 as api

from perdure_protocol.calls import schedules
from tests.simulation.scripted import kill_and_restart, run_script


def test_calls_that_queue_on_one_schedule_all_end_when_history_closes():
    async def close_during_calls(history, request, unanswered):
        calls = [asyncio.ensure_future(history.handlers.call(schedules.DESCRIBE_SCHEDULE, request)) for _ in range(3)]
        await asyncio.sleep(0)
        await history.close()
        await asyncio.sleep(10)
        unanswered.append(sum(not call.done() for call in calls))
        for call in calls:
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)

    async def script(cluster, client):
        request = api.DescribeScheduleRequest(namespace=client.namespace, schedule_id="nightly")
        (server,), unanswered = cluster.servers, []
        server.machine.create_task(close_during_calls(cluster.hosts[-1].history, request, unanswered))
        await asyncio.sleep(11)
        kill_and_restart(cluster, server)
        assert unanswered == [0]

    run_script(script, hosts=1)
