"""Sends what runs owe to other runs, once the events that ask for it are durable."""

import asyncio
import logging
from collections import defaultdict
from typing import Any

from perdure_controller.machine import outbox
from perdure_controller.shard.cached_run import CachedRun
from perdure_controller.shard.runs import Runs
from perdure_protocol import calls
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

log = logging.getLogger(__name__)

_REFUSALS = (AlreadyExists, FailedPrecondition, InvalidArgument, NotFound, PermissionDenied)
_MAX_PAUSE = 5
_SENT: list[Call[Any, Any]] = [
    calls.START_CHILD,
    calls.DELIVER,
    calls.REPORT_CHILD_CLOSED,
    calls.VERIFY_CHILD_COMPLETION,
]
_CALLS = {call.request: call for call in _SENT}


class OutboxQueue:
    """Messages to one workflow go in order. One that cannot be reached holds up no other."""

    def __init__(self, runs: Runs, routes: Routes, background: Background) -> None:
        self._runs = runs
        self._routes = routes
        self._background = background
        runs.on_published.append(self._send_new)
        runs.cache.on_loaded.append(self._send_new)

    def _send_new(self, cached: CachedRun) -> None:
        run = cached.run
        if not run.outbox:
            cached.outbox_read_to = cached.durable_event_id
            return
        by_target: dict[tuple[str, str], list[int]] = defaultdict(list)
        for key in _new_keys(cached):
            by_target[outbox.target(run, run.outbox[key])].append(key)
        cached.outbox_read_to = cached.durable_event_id
        for target, keys in by_target.items():
            if target in cached.sending:
                cached.sending[target].extend(keys)
            else:
                cached.sending[target] = keys
                self._background.spawn(self._drain(cached, target))

    async def _drain(self, cached: CachedRun, target: tuple[str, str]) -> None:
        endpoint = self._routes.history(*target)
        # The list grows while it is being walked.
        for key in cached.sending[target]:
            pause = 0.05
            while cached.is_current_copy and key in cached.run.outbox:
                try:
                    await self._send(cached, key, endpoint)
                except Exception as error:
                    log_failure(log, error, "Could not send a message to workflow %r", target[1])
                    await asyncio.sleep(pause)
                    pause = min(pause * 2, _MAX_PAUSE)
        del cached.sending[target]

    async def _send(self, cached: CachedRun, key: int, endpoint: Endpoint) -> None:
        message = outbox.message(cached.run, key)
        try:
            answer = await endpoint.call(_CALLS[type(message)], message)
        except _REFUSALS as refusal:
            answer = refusal
        except ResourceExhausted as refusal:
            # A purge makes room, so it cannot wait for room. What the run had yet to start or signal goes with it.
            if not (is_storage_limit(refusal) and cached.run.progress.HasField("purge")):
                raise
            answer = refusal
        if cached.is_current_copy:
            self._runs.apply(cached, lambda run: outbox.record_reply(run, key, answer))


def _new_keys(cached: CachedRun) -> list[int]:
    """The entries that have become durable since the last look. The outbox is in order, so they are near its end."""
    run, found = cached.run, []
    for key in reversed(run.outbox):
        cause = key if key > 0 or run.close is None else run.close.event_id
        if cause < cached.outbox_read_to:
            break
        if cause < cached.durable_event_id:
            found.append(key)
    return found[::-1]
