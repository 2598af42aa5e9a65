"""Sends the heartbeats of running activities, and stops those that the server no longer wants."""

import asyncio

from temporalio.api.workflowservice.v1 import RecordActivityTaskHeartbeatRequest

from perdure.logs import log
from perdure.worker.attempt import Attempt
from perdure.worker.worker_context import WorkerContext
from perdure_protocol import calls
from perdure_protocol.errors import CallError, NotFound

_TICK = 0.1
_MAX_HEARTBEAT_INTERVAL = 10


class Heartbeats:
    """Uses one timer for all attempts, so that a short activity needs no timer of its own."""

    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self.running: dict[Attempt, None] = {}
        self._timer: asyncio.TimerHandle | None = None

    def add(self, attempt: Attempt) -> None:
        self.running[attempt] = None
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_TICK, self._tick)

    def send_now(self, run_id: str) -> None:
        """Heartbeats at once for a run that has asked to cancel an activity, since the reply carries the request."""
        for attempt in self.running:
            if attempt.run_id == run_id and not attempt.stop_reason:
                self._start_sending(attempt)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _tick(self) -> None:
        now = self._context.clock()
        for attempt in self.running:
            age, silence = now - attempt.began, now - attempt.last_heartbeat_at
            if not attempt.stop_reason and attempt.is_overdue(now):
                log.warning("The activity %s ran past its `timeout` of %s.", attempt.name, attempt.timeout)
                attempt.stop("timed_out")
            elif attempt.heartbeat_in_flight or attempt.stop_reason in ("timed_out", "lost"):
                continue
            elif limit := attempt.heartbeat_seconds:
                # Only the activity's own heartbeats are forwarded, or its heartbeat timeout could never fire.
                due = silence >= min(limit / 4, 1) or not attempt.heartbeats_sent
                # Past the limit, a heartbeat only learns that the attempt has timed out.
                if (attempt.has_unsent_heartbeat and due) or silence > limit + 1:
                    self._start_sending(attempt)
            elif silence >= (1 if attempt.has_unsent_heartbeat else min(max(age / 4, 1), _MAX_HEARTBEAT_INTERVAL)):
                # Sent even with no new details, since only a heartbeat's reply reports a cancellation.
                self._start_sending(attempt)
        self._timer = asyncio.get_running_loop().call_later(_TICK, self._tick) if self.running else None

    def _start_sending(self, attempt: Attempt) -> None:
        attempt.heartbeat_in_flight = True
        self._context.background.spawn(self._send(attempt))

    async def _send(self, attempt: Attempt) -> None:
        request = RecordActivityTaskHeartbeatRequest(task_token=attempt.token, details=attempt.take_details())
        try:
            reply = await self._context.connection.call(calls.HEARTBEAT, self._context.with_identity(request))
        except NotFound:
            attempt.lose()
        except CallError as error:
            log.warning("A heartbeat of the activity %s failed: %s", attempt.name, error)
        else:
            if reply.cancel_requested:
                attempt.stop("cancelled")
            elif reply.activity_reset:
                attempt.stop("reset")
            elif reply.activity_paused and attempt.reports_progress:
                # As on Temporal, an activity that does not heartbeat finishes its attempt.
                attempt.stop("paused")
        finally:
            attempt.heartbeat_in_flight = False
            attempt.last_heartbeat_at = self._context.clock()
