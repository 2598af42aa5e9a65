"""Moves the engine's clock past any stretch in which nothing can happen."""

import asyncio
from collections.abc import Callable

from perdure_protocol import calls
from perdure_protocol.endpoint import Call, Endpoint, Request, Response
from perdure_protocol.util.clock import Alarm, Clock

_CHECK_SECONDS = 0.001


class _Alarm:
    def __init__(self, alarms: dict["_Alarm", None], when: int, callback: Callable[[], object]) -> None:
        self.when = when
        self.timer: Alarm | None = None
        self._alarms = alarms
        self._callback = callback
        alarms[self] = None

    def fire(self) -> None:
        self.cancel()
        self._callback()

    def cancel(self) -> None:
        self._alarms.pop(self, None)
        if self.timer:
            self.timer.cancel()


class SkippingClock(Clock):
    """Runs as the system's clock does, from wherever it was last moved to."""

    def __init__(self) -> None:
        self._offset = 0
        self._alarms: dict[_Alarm, None] = {}

    def now(self) -> int:
        return super().now() + self._offset

    def call_at(self, when: int, callback: Callable[[], object]) -> Alarm:
        alarm = _Alarm(self._alarms, when, callback)
        alarm.timer = super().call_at(when, alarm.fire)
        return alarm

    def skip_to(self, when: int) -> None:
        self._offset += max(when - self.now(), 0)
        for alarm in self._alarms:
            if alarm.timer:
                alarm.timer.cancel()
            alarm.timer = super().call_at(alarm.when, alarm.fire)


class TimeSkippingEndpoint:
    """An Endpoint on which waiting for a result, or for an update, lets time be skipped."""

    def __init__(self, endpoint: Endpoint, clock: SkippingClock, next_wake: Callable[[], int | None]) -> None:
        self._endpoint = endpoint
        self._clock = clock
        self._next_wake = next_wake
        self._waiters = 0
        self._has_waiters = asyncio.Event()

    async def call(self, call: Call[Request, Response], request: Request) -> Response:
        if call.name != calls.UPDATE.name and not getattr(request, "wait_new_event", False):
            return await self._endpoint.call(call, request)
        self._waiters += 1
        self._has_waiters.set()
        try:
            return await self._endpoint.call(call, request)
        finally:
            self._waiters -= 1
            if not self._waiters:
                self._has_waiters.clear()

    async def run(self) -> None:
        while True:
            await self._has_waiters.wait()
            wake = self._next_wake()
            # The wake time is read twice, so that a result on its way to its waiter arrives before time moves.
            await asyncio.sleep(_CHECK_SECONDS)
            if self._waiters and wake and wake == self._next_wake():
                self._clock.skip_to(wake)
