"""Follows one workflow through the engine's long poll, from run to run, to its end."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from perdure_protocol import calls
from perdure_protocol.endpoint import Endpoint
from perdure_protocol.errors import CallError, InvalidArgument, NotFound
from perdure_protocol.proto.worker_pb2 import RunStatus, WatchRunRequest
from perdure_protocol.util.background import retry_forever

log = logging.getLogger(__name__)

# The second is the answer to an id that no run can have.
_NO_SUCH_RUN = (NotFound, InvalidArgument)

# A change is shown after a wait, which grows while changes keep coming. The end is shown at once.
_MIN_WAIT_SECONDS = 0.5
_MAX_WAIT_SECONDS = 10
# A run that ends sooner is never shown as Running, which saves a write.
_FIRST_WAIT_SECONDS = 1
# A heartbeat may say that a pod cannot start, and the engine does not announce heartbeats.
_HEARTBEAT_POLL_SECONDS = 10


async def get_run_status(engine: Endpoint, namespace: str, workflow_id: str, run_id: str = "") -> RunStatus | None:
    """The run as it is now: by default, the latest with that workflow id."""
    request = WatchRunRequest(namespace=namespace, workflow_id=workflow_id, run_id=run_id)
    try:
        return await engine.call(calls.WATCH_RUN, request)
    except _NO_SUCH_RUN:
        return None


def run_id_of(run: RunStatus) -> str:
    return run.description.workflow_execution_info.execution.run_id


def first_run_id_of(run: RunStatus) -> str:
    return run.description.workflow_execution_info.first_run_id


def next_run_id_of(run: RunStatus) -> str:
    """The run that carries on from this one after a continue-as-new, a retry or a reset; else empty."""
    if (attributes := run.close_event.WhichOneof("attributes")) is None:
        return ""
    following: str = getattr(getattr(run.close_event, attributes), "new_execution_run_id", "")
    return following or run.description.workflow_extended_info.reset_run_id


def has_ended(run: RunStatus) -> bool:
    return run.HasField("close_event") and not next_run_id_of(run)


class RunWatcher:
    def __init__(self, engine: Endpoint, namespace: str, workflow_id: str, run_id: str) -> None:
        self._engine = engine
        self._request = WatchRunRequest(namespace=namespace, workflow_id=workflow_id, run_id=run_id)
        self.latest: RunStatus | None = None
        # When the first run that it saw started.
        self.started_at = 0
        # The engine no longer has the run.
        self.lost = False

    async def run(self, changed: Callable[[], object]) -> None:
        loop = asyncio.get_running_loop()
        wait = _MIN_WAIT_SECONDS
        try:
            while True:
                run = await self._end_or_state_after(_FIRST_WAIT_SECONDS if self.latest is None else wait)
                self.latest = run
                changed()
                if has_ended(run):
                    return
                shown_at = loop.time()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_HEARTBEAT_POLL_SECONDS if run.description.pending_activities else None):
                        while (await self._watch(run.version)).version == run.version:
                            pass
                busy = loop.time() - shown_at < wait
                wait = min(wait * 3, _MAX_WAIT_SECONDS) if busy else _MIN_WAIT_SECONDS
        except _NO_SUCH_RUN:
            self.lost = True
            changed()

    async def _end_or_state_after(self, seconds: float) -> RunStatus:
        run = await self._open_or_last_run()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not has_ended(run):
                    run = await self._watch(run.version, quiet_seconds=seconds)
                    if next_run_id_of(run):
                        run = await self._open_or_last_run()
        return run if has_ended(run) else await self._open_or_last_run()

    async def _open_or_last_run(self) -> RunStatus:
        while True:
            run = await self._watch(0)
            self.started_at = self.started_at or run.description.workflow_execution_info.start_time.ToNanoseconds()
            if not (following := next_run_id_of(run)):
                return run
            self._request.run_id = following

    async def _watch(self, after_version: int, quiet_seconds: float = 0) -> RunStatus:
        request = WatchRunRequest(after_version=after_version, quiet_seconds=quiet_seconds)
        request.MergeFrom(self._request)
        while True:
            try:
                return await retry_forever(lambda: self._engine.call(calls.WATCH_RUN, request))
            except _NO_SUCH_RUN:
                raise
            except CallError as error:
                log.warning("Cannot follow the workflow %s, and will keep trying: %s", request.workflow_id, error)
                await asyncio.sleep(_MAX_WAIT_SECONDS)
