"""Perdure's worker sends an activity's result and the next commands in one call, and Temporal's SDKs in three.

Either way, the server must refuse the same inputs and leave the same history.
"""

import pytest
from temporalio.api.workflowservice import v1 as api

from perdure_protocol import calls, limits
from perdure_protocol.errors import InvalidArgument
from perdure_protocol.proto.worker_pb2 import CompleteAndContinueRequest
from tests.support import temporal_messages as messages
from tests.support.temporal_messages import attributes, names, payload, payloads, schedule_activity

WORKER = {"namespace": "default", "identity": "worker"}
QUEUE = {"name": "steps"}
TOO_LARGE = payloads("x" * (limits.PAYLOAD_BYTES + limits.PAYLOAD_FRAMING_BYTES))
FIRST_STEP = [schedule_activity("first", request_eager_execution=True)]


def completion(commands, token=b""):
    return api.RespondWorkflowTaskCompletedRequest(
        **WORKER, task_token=token, commands=commands, sdk_metadata={"lang_used_flags": [1]}
    )


def report(token, result):
    return api.RespondActivityTaskCompletedRequest(**WORKER, task_token=token, result=result)


def poll(harness):
    return harness.call(calls.POLL_WORKFLOW_TASK, api.PollWorkflowTaskQueueRequest(**WORKER, task_queue=QUEUE))


async def as_temporal(harness, token, result, commands):
    reply = await harness.call(calls.COMPLETE_WORKFLOW_TASK, completion(FIRST_STEP, token))
    await harness.call(calls.COMPLETE_ACTIVITY, report(reply.activity_tasks[0].task_token, result))
    task = await poll(harness)
    await harness.call(calls.COMPLETE_WORKFLOW_TASK, completion(commands, task.task_token))


async def as_perdure(harness, token, result, commands):
    first = CompleteAndContinueRequest(workflow_task=completion(FIRST_STEP, token), accepts_eager=True)
    reply = await harness.call(calls.COMPLETE_AND_CONTINUE, first)
    step = CompleteAndContinueRequest(
        activity=report(reply.eager[0].task_token, result), position=reply.position, workflow_task=completion(commands)
    )
    reply = await harness.call(calls.COMPLETE_AND_CONTINUE, step)
    assert reply.conflict == (result is TOO_LARGE)
    if reply.conflict:
        again = CompleteAndContinueRequest(workflow_task=completion(commands, (await poll(harness)).task_token))
        await harness.call(calls.COMPLETE_AND_CONTINUE, again)


async def outcome_of(path, harness, result, commands):
    """The refusal, if there is one, and the events after the first, without what differs between any two runs."""
    id = path.__name__
    start = api.StartWorkflowExecutionRequest(**WORKER, workflow_id=id, workflow_type={"name": "w"}, task_queue=QUEUE)
    await harness.call(calls.START, start)
    refusal = ""
    try:
        await path(harness, (await poll(harness)).task_token, result, commands)
    except InvalidArgument as error:
        refusal = error.message
    execution = {"workflow_id": id}
    read = api.GetWorkflowExecutionHistoryRequest(namespace="default", execution=execution)
    events = (await harness.call(calls.GET_HISTORY, read)).history.events[1:]
    for event in events:
        event.ClearField("event_time")
        if hasattr(attributes(event), "history_size_bytes"):
            attributes(event).history_size_bytes = 0
    # So that the other path does not poll this run's task.
    await harness.call(
        calls.DELETE, api.DeleteWorkflowExecutionRequest(namespace="default", workflow_execution=execution)
    )
    return refusal, events


def annotated(command):
    command.user_metadata.summary.CopyFrom(payload("A summary"))
    return command


CASES = {
    "an activity": ([schedule_activity("next", input=payloads(1))], "ActivityTaskScheduled"),
    "a header and a summary": (
        [annotated(schedule_activity("next", header={"fields": {"trace": payload("t")}}, heartbeat_timeout=900))],
        "ActivityTaskScheduled",
    ),
    "the id of the activity that just closed": ([schedule_activity("first")], "ActivityTaskScheduled"),
    "several commands": ([messages.marker(), schedule_activity(), annotated(messages.start_timer())], "TimerStarted"),
    "the run's result": ([messages.complete_workflow(1)], "ExecutionCompleted"),
    "the run's failure": ([messages.fail_workflow()], "ExecutionFailed"),
    "no id": ([schedule_activity("")], "activity_id is not set"),
    "one id twice": ([schedule_activity("a"), schedule_activity("a")], "is in use"),
    "no timeout": ([schedule_activity(start_to_close_timeout=0)], "ScheduleToCloseTimeout is not set"),
    "a negative timeout": ([schedule_activity(heartbeat_timeout=-1)], "is negative"),
    "a long type name": ([schedule_activity(activity_type={"name": "n" * 5000})], "longer than the limit"),
    "a bad retry policy": ([schedule_activity(retry_policy={"backoff_coefficient": 0.5})], "less than 1"),
    "too large an input": ([schedule_activity(input=TOO_LARGE)], "exceeds the size limit"),
    "a command after the close": ([messages.complete_workflow(), schedule_activity()], "No command may follow"),
}


@pytest.mark.parametrize(("commands", "expected"), CASES.values(), ids=CASES)
async def test_commands_have_the_same_outcome(harness, commands, expected):
    await harness.start(worker=False)
    refusal, events = await outcome_of(as_temporal, harness, payloads("done"), commands)
    assert expected in (refusal or names(events[-1:]))
    assert await outcome_of(as_perdure, harness, payloads("done"), commands) == (refusal, events)


@pytest.mark.parametrize(
    ("result", "expected"), [(None, "ActivityTaskCompleted"), (TOO_LARGE, "ActivityTaskFailed")], ids=["none", "large"]
)
async def test_results_have_the_same_outcome(harness, result, expected):
    await harness.start(worker=False)
    commands = [messages.complete_workflow()]
    refusal, events = await outcome_of(as_temporal, harness, result, commands)
    assert expected in names(events)
    assert await outcome_of(as_perdure, harness, result, commands) == (refusal, events)


async def test_a_worker_of_version_0_1_gets_its_eager_activity_as_a_whole_task(harness):
    await harness.start(worker=False)
    start = api.StartWorkflowExecutionRequest(
        **WORKER, workflow_id="old", workflow_type={"name": "w"}, task_queue=QUEUE
    )
    await harness.call(calls.START, start)
    commands = [schedule_activity("first", input=payloads(1), request_eager_execution=True)]

    request = CompleteAndContinueRequest(workflow_task=completion(commands, (await poll(harness)).task_token))
    reply = await harness.call(calls.COMPLETE_AND_CONTINUE, request)

    (task,) = reply.completed.activity_tasks
    assert (task.activity_id, task.input, task.workflow_execution.workflow_id) == ("first", payloads(1), "old")
    assert not reply.eager
