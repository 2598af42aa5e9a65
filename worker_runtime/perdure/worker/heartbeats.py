"""Sends the heartbeats of running activities, and stops those that the server no longer wants."""

import asyncio
import logging

from temporalio.api.workflowservice.v1 import RecordActivityTaskHeartbeatRequest

from perdure.worker.attempt import Attempt
from perdure.worker.worker_context import WorkerContext
from perdure_protocol import calls
from perdure_protocol.errors import CallError, NotFound

log = logging.getLogger("perdure.worker")

_TICK = 0.1
_MAX_HEARTBEAT_INTERVAL = 10


class Heartbeats:
    """One timer for all, so that a short activity costs none."""

    def __init__(self, duty: WorkerContext) -> None:
        self._duty = duty
        self.running: dict[Attempt, None] = {}
        self._timer: asyncio.TimerHandle | None = None

    def add(self, attempt: Attempt) -> None:
        self.running[attempt] = None
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_TICK, self._tick)

    def ask_now(self, run_id: str) -> None:
        """The run has asked to cancel an activity, which may be here."""
        for attempt in self.running:
            if attempt.run_id == run_id and not attempt.stop_reason:
                self._contact(attempt)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _tick(self) -> None:
        now = self._duty.clock()
        for attempt in self.running:
            age, silence = now - attempt.began, now - attempt.last_contact
            if not attempt.stop_reason and 0 < attempt.timeout.total_seconds() < age:
                log.warning("The activity %s ran past its `timeout` of %s.", attempt.name, attempt.timeout)
                attempt.stop("timed_out")
            elif attempt.contacting or attempt.stop_reason in ("timed_out", "lost"):
                continue
            elif limit := attempt.task.heartbeat_timeout.ToNanoseconds() / 1e9:
                # The heartbeats must be the activity's own, or its timeout could never pass.
                due = silence >= min(limit / 4, 1) or not attempt.heartbeats_sent
                # Past the limit, a heartbeat only learns that the attempt has timed out.
                if (attempt.has_news and due) or silence > limit + 1:
                    self._contact(attempt)
            elif silence >= (1 if attempt.has_news else min(max(age / 4, 1), _MAX_HEARTBEAT_INTERVAL)):
                # Only a heartbeat's reply tells of a cancellation.
                self._contact(attempt)
        self._timer = asyncio.get_running_loop().call_later(_TICK, self._tick) if self.running else None

    def _contact(self, attempt: Attempt) -> None:
        attempt.contacting = True
        self._duty.background.spawn(self._send(attempt))

    async def _send(self, attempt: Attempt) -> None:
        request = RecordActivityTaskHeartbeatRequest(task_token=attempt.task.task_token, details=attempt.take_details())
        try:
            reply = await self._duty.connection.call(calls.HEARTBEAT, self._duty.with_identity(request))
        except NotFound:
            attempt.stop("lost")
        except CallError as error:
            log.warning("A heartbeat of the activity %s failed: %s", attempt.name, error)
        else:
            if reply.cancel_requested:
                attempt.stop("cancelled")
        finally:
            attempt.contacting = False
            attempt.last_contact = self._duty.clock()
