"""Sends the messages in runs' outboxes to other runs, once the events that cause them are durable."""

import logging
from typing import Any
from weakref import WeakSet

from perdure_controller.machine import outbox
from perdure_controller.machine.state import is_close_policy_key
from perdure_controller.shard.cached_run import CachedRun
from perdure_controller.shard.runs import Runs
from perdure_protocol import calls
from perdure_protocol.calls import nexus
from perdure_protocol.endpoint import Call, Endpoint, Routes
from perdure_protocol.errors import (
    AlreadyExists,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
)
from perdure_protocol.storage_limit import is_storage_limit
from perdure_protocol.util.background import Background, log_failure
from perdure_protocol.util.backoff import Backoff

log = logging.getLogger(__name__)

_REFUSALS = (AlreadyExists, FailedPrecondition, InvalidArgument, NotFound, PermissionDenied)
_INITIAL_BACKOFF_SECONDS = 0.05
_MAX_BACKOFF_SECONDS = 5
_SENT: list[Call[Any, Any]] = [
    calls.START_CHILD,
    calls.DELIVER,
    calls.REPORT_CHILD_CLOSED,
    calls.VERIFY_CHILD_COMPLETION,
    calls.SIGNAL_WITH_START,
    nexus.COMPLETE_OPERATION,
    nexus.REPEAT_CALLBACK,
]
_CALLS = {call.request: call for call in _SENT}


class OutboxQueue:
    """Messages to one workflow go in order. A workflow that cannot be reached holds up no other."""

    def __init__(self, runs: Runs, routes: Routes, background: Background) -> None:
        self._runs = runs
        self._routes = routes
        self._background = background
        # The keys of the outbox entries that are being sent, by sender and target.
        self._sending: dict[tuple[CachedRun, tuple[str, str]], list[int]] = {}
        # The runs whose messages wait for their import to finish.
        self._staged: WeakSet[CachedRun] = WeakSet()

    def send_from(self, cached: CachedRun, first_event_id: int) -> None:
        """Sends the messages that durable events from this id on have caused."""
        run = cached.run
        if not run.outbox:
            return
        if run.staged:
            self._staged.add(cached)
            return
        if cached in self._staged:
            self._staged.remove(cached)
            first_event_id = 0
        for key in _keys_from(cached, first_event_id):
            target = outbox.target(run, key)
            if (cached, target) not in self._sending:
                self._sending[cached, target] = []
                self._background.spawn(self._drain(cached, target))
            self._sending[cached, target].append(key)

    async def _drain(self, cached: CachedRun, target: tuple[str, str]) -> None:
        endpoint = self._routes.history(*target)
        # The list grows during the loop.
        for key in self._sending[cached, target]:
            backoff = Backoff(_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS)
            while cached.is_still_cached and key in cached.run.outbox:
                try:
                    await self._send(cached, key, endpoint)
                except Exception as error:
                    log_failure(log, error, "Could not send a message to workflow %r", target[1])
                    await backoff.sleep()
        del self._sending[cached, target]

    async def _send(self, cached: CachedRun, key: int, endpoint: Endpoint) -> None:
        message = outbox.message(cached.run, key)
        try:
            answer = await endpoint.call(_CALLS[type(message)], message)
        except _REFUSALS as refusal:
            answer = refusal
        except ResourceExhausted as refusal:
            # A purge makes room, so it cannot wait for room. The run's unsent starts and signals are dropped.
            if not (is_storage_limit(refusal) and cached.run.progress.HasField("purge")):
                raise
            answer = refusal
        if cached.is_still_cached:
            self._runs.apply(cached, lambda run: outbox.record_reply(run, key, answer))


def _keys_from(cached: CachedRun, first_event_id: int) -> list[int]:
    """The outbox is in the order of events, so the search starts at its end."""
    run, found = cached.run, []
    for key, event in reversed(run.outbox.items()):
        cause = run.close.event_id if run.close is not None and is_close_policy_key(key) else event.event_id
        if cause < first_event_id:
            break
        if cause < cached.durable_end_id:
            found.append(key)
    return found[::-1]
