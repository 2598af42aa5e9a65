"""Ends the attempts of a worker whose session no Frontend reports any more."""

import functools
from collections.abc import Callable

from perdure_controller.machine import sessions
from perdure_controller.shard.cached_run import CachedRun
from perdure_controller.shard.runs import Runs
from perdure_protocol.names import SESSION_GRACE_SECONDS, SESSION_REPORT_SECONDS
from perdure_protocol.proto.roles_pb2 import ReportSessionsRequest, ReportSessionsResponse

TICK_SECONDS = 0.25


class SessionMonitor:
    """Silence is counted in this host's own ticks, so time in which it was frozen or not the owner does not count."""

    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self._silent_ticks: dict[str, int] = {}

    async def report(self, request: ReportSessionsRequest) -> ReportSessionsResponse:
        for session in request.sessions:
            if session in self._silent_ticks:
                self._silent_ticks[session] = 0
        for session in request.left:
            if session in self._silent_ticks:
                self._end(session, sessions.release_all)
        return ReportSessionsResponse()

    async def tick(self) -> None:
        for session, ticks in list(self._silent_ticks.items()):
            self._silent_ticks[session] = ticks + 1
            if ticks * TICK_SECONDS > SESSION_GRACE_SECONDS + SESSION_REPORT_SECONDS:
                self._end(session, sessions.expire)

    def _end(self, session: str, end: Callable[..., None]) -> None:
        for cached in [each for each in self._runs.in_memory() if session in sessions.holders(each.run)]:
            if cached.is_still_cached:
                self._runs.apply(cached, functools.partial(end, session=session))
        del self._silent_ticks[session]

    def note_starts(self, cached: CachedRun) -> None:
        run = cached.run
        if run.task is not None and run.task.session:
            self._silent_ticks.setdefault(run.task.session, 0)
        for activity in run.effects.activities.values():
            if session := activity.progress.session:
                self._silent_ticks.setdefault(session, 0)

    def note_holders(self, cached: CachedRun) -> None:
        self._silent_ticks.update(dict.fromkeys(sessions.holders(cached.run), 0))
