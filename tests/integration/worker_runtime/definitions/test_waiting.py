"""A run's status says what its steps wait for."""

import time

import pytest

from perdure_model.presentation.status import summarize_status
from perdure_protocol import calls
from perdure_protocol.proto.worker_pb2 import WatchRunRequest


@pytest.mark.parametrize(
    ("step", "waiting_for", "reason"),
    [
        ("waitForSignal: {name: go, timeout: 1h}", "Signal", "WaitingForSignal"),
        ("sleep: 1h", "Timer", "WaitingForTimer"),
        ("fail: {message: Broken}, retry: {initialInterval: 1h}", "Timer", "WaitingForTimer"),
        ("workflow: {name: shout, taskQueue: nobody}", "Child", "WaitingForChild"),
    ],
)
async def test_the_reason_follows_from_the_summary(engine, step, waiting_for, reason):
    handle = await engine.start(f"steps: [{{name: a, {step}}}]")
    assert (await engine.summary(handle)).steps[0].waiting_for == waiting_for
    request = WatchRunRequest(namespace="default", workflow_id=handle.id)
    assert (
        summarize_status(await engine.client.connection.call(calls.WATCH_RUN, request), time.time_ns()).reason == reason
    )
