"""Watches a run, and prints its result or its answer to a query or an update."""

import asyncio
import base64
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from google.protobuf import json_format
from temporalio.api.common.v1 import Payloads

import perdure
from perdure_cli.exit_codes import CommandExit, ExitCode
from perdure_cli.output import print_json, progress
from perdure_cli.session import find_run
from perdure_model.presentation.outcome import next_run_id, result_payloads, run_traceback
from perdure_model.presentation.payloads import decode_payloads
from perdure_model.presentation.status import summarize_status
from perdure_protocol import calls
from perdure_protocol.large_values import is_reference
from perdure_protocol.proto.worker_pb2 import RunStatus, WatchRunRequest

_QUIET_SECONDS = 0.25
_SLOW_ANSWER_SECONDS = 2


async def watch_run(client: perdure.Client, run: RunStatus) -> AsyncIterator[RunStatus]:
    """Yields the given status and each later one, through retries and continue-as-new, until the workflow ends."""
    while True:
        yield run
        execution = run.description.workflow_execution_info.execution
        if successor := next_run_id(run):
            run = await find_run(client, execution.workflow_id, successor)
        elif run.HasField("close_event"):
            return
        else:
            request = WatchRunRequest(
                namespace=client.namespace,
                workflow_id=execution.workflow_id,
                run_id=execution.run_id,
                after_version=run.version,
                quiet_seconds=_QUIET_SECONDS,
            )
            run = await client.connection.call(calls.WATCH_RUN, request, "forever")


async def print_result(client: perdure.Client, workflow_id: str, run_id: str) -> None:
    with progress() as show:
        async for run in watch_run(client, await find_run(client, workflow_id, run_id)):
            if not run.HasField("close_event"):
                show(summarize_status(run, time.time_ns()).message)
    if (result := result_payloads(run)) is None:
        cause = summarize_status(run, time.time_ns()).message
        raise CommandExit(ExitCode.FAILED, f"{workflow_id} did not complete. {cause}\n{run_traceback(run)}".rstrip())
    if values := client.connection.values:
        result = await values.load(result)
    elif is_reference(result):
        raise CommandExit(ExitCode.REFUSED, "The result is in object storage. To read it, set PERDURE_STORAGE.")
    print_json(value_of(result))


def value_of(payloads: Payloads) -> object:
    """Payloads that are not JSON are shown as stored: in base64, with their encoding."""
    try:
        return decode_payloads(payloads)
    except (ValueError, RecursionError):
        return json_format.MessageToDict(payloads)


async def print_answer(
    client: perdure.Client, workflow_id: str, run_id: str, ask: Callable[[perdure.Handle[Any]], Awaitable[object]]
) -> None:
    """Sends a query or an update through `ask`, and prints the answer."""
    queue = (await find_run(client, workflow_id, run_id)).description.workflow_execution_info.task_queue
    with progress() as show:
        message = f"Waiting for a worker on the task queue {queue} to answer."
        reminder = asyncio.get_running_loop().call_later(_SLOW_ANSWER_SECONDS, show, message)
        try:
            answer = await ask(client.handle(workflow_id, run_id=run_id))
        finally:
            reminder.cancel()
    print_value(answer)


def print_value(value: object) -> None:
    print_json(base64.b64encode(value).decode() if isinstance(value, bytes) else value)
