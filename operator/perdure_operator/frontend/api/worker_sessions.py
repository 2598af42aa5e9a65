"""Tells History which of Perdure's own workers still have a stream open here."""

import asyncio
import contextlib
from collections import Counter

from perdure_protocol import calls
from perdure_protocol.endpoint import Endpoint, Handlers, Routes
from perdure_protocol.errors import CallError, InvalidArgument
from perdure_protocol.names import MAX_SESSIONS_LEFT, SESSION_REPORT_SECONDS
from perdure_protocol.proto.roles_pb2 import ReportSessionsRequest
from perdure_protocol.proto.worker_pb2 import KeepAliveRequest, KeepAliveResponse
from perdure_protocol.util.background import Background, run_forever
from perdure_protocol.validation import check_name

_REPORT_TIMEOUT_SECONDS = 2


class WorkerSessions:
    def __init__(self, routes: Routes, background: Background) -> None:
        self._routes = routes
        self._background = background
        self._sessions: Counter[str] = Counter()
        self._left: Counter[str] = Counter()

    def register(self, handlers: Handlers) -> None:
        handlers.add(calls.KEEP_ALIVE, self._keep_alive)

    async def run(self) -> None:
        await run_forever(self._report, SESSION_REPORT_SECONDS)

    async def _keep_alive(self, request: KeepAliveRequest) -> KeepAliveResponse:
        check_name("session", request.session)
        if len(request.left) > MAX_SESSIONS_LEFT:
            raise InvalidArgument(f"A worker can leave {MAX_SESSIONS_LEFT} sessions at once.")
        for session in request.left:
            check_name("session", session)
        self._sessions[request.session] += 1
        self._left.update(request.left)
        if request.left:
            self._send(ReportSessionsRequest(left=request.left))
        never: asyncio.Future[KeepAliveResponse] = asyncio.get_running_loop().create_future()
        try:
            return await never
        finally:
            self._sessions -= Counter([request.session])
            self._left -= Counter(request.left)

    async def _report(self) -> None:
        if self._sessions:
            self._send(ReportSessionsRequest(sessions=self._sessions, left=self._left))

    def _send(self, report: ReportSessionsRequest) -> None:
        # A task for each host, so that a frozen one does not delay the others' reports.
        with contextlib.suppress(CallError):
            for host in self._routes.history_hosts():
                self._background.spawn(_send_to_host(host, report))


async def _send_to_host(host: Endpoint, report: ReportSessionsRequest) -> None:
    with contextlib.suppress(CallError, TimeoutError):
        async with asyncio.timeout(_REPORT_TIMEOUT_SECONDS):
            await host.call(calls.REPORT_SESSIONS, report)
