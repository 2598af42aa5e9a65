"""Proves that the worker is alive, so that the server leaves it its tasks.

A task lasts while the session that it was started under is attended. When a reply may have been lost, a task may have
been started that this worker will never hear of. So it leaves that session, and moves its tasks to a new one.
Then it says so, and the server hands on whatever is left behind.
"""

import asyncio
import contextlib
import itertools
import logging
from collections import deque
from collections.abc import Callable
from typing import Any

from perdure.client.connection import NamespaceConnection
from perdure_protocol import calls, names
from perdure_protocol.endpoint import Call, Request, Response
from perdure_protocol.errors import RETRYABLE, CallError, Moved, NotFound, ResourceExhausted
from perdure_protocol.proto.worker_pb2 import KeepAliveRequest, ReclaimTaskRequest
from perdure_protocol.util.background import Background
from perdure_protocol.util.backoff import Backoff

log = logging.getLogger("perdure.worker")

_FIRST_PAUSE = 0.05
_MAX_BACKOFF = 0.5


class Session:
    def __init__(self, connection: NamespaceConnection, background: Background) -> None:
        self._connection = connection
        self._background = background
        prefix = names.SESSION_PREFIX + connection.new_id()
        self._keys = (f"{prefix}-{number:010}" for number in itertools.count())
        self.key = next(self._keys)
        # What to call if each is lost, by task token.
        self._held: dict[bytes, Callable[[], None]] = {}
        # The tasks that are waiting in a poll, and whether each has been cancelled for being in an old session.
        self._polls: dict[asyncio.Task[Any], bool] = {}
        self._doubted = asyncio.Event()
        self._complaint = ""
        self._failing_since = self._failed_at = float("-inf")
        # The sessions of the calls in flight whose replies may hold tasks, by the id of each request.
        self.awaited: dict[int, str] = {}
        self._former: deque[str] = deque(maxlen=names.MAX_SESSIONS_LEFT)
        # Tasks in hand that may still be under a former session.
        self._unmoved: set[bytes] = set()

    async def attend(self) -> None:
        clock = asyncio.get_running_loop().time
        backoff = Backoff(_FIRST_PAUSE, _MAX_BACKOFF)
        while True:
            began = clock()
            attending = self._background.spawn(self._attend_once())
            leaving = self._background.spawn(self._leave_former())
            await self._doubted.wait()
            attending.cancel()
            leaving.cancel()
            if clock() - began > 1:
                backoff.reset()
            await backoff.sleep()
            self._former.append(self.key)
            self._unmoved = set(self._held)
            self.key = next(self._keys)
            self._doubted.clear()
            self.drop_polls()
            for token in self._held:
                self._background.spawn(self._reclaim(token))

    def mark_uncertain(self, key: str, error: CallError) -> None:
        """A call that can start tasks has failed."""
        if key == self.key and not isinstance(error, Moved | ResourceExhausted):
            self._doubted.set()

    def hold(self, token: bytes, started_under: str, on_lost: Callable[[], None]) -> None:
        self._held[token] = on_lost
        if started_under != self.key:
            self._unmoved.add(token)
            self._background.spawn(self._reclaim(token))

    def let_go(self, token: bytes) -> None:
        self._held.pop(token, None)
        self._unmoved.discard(token)

    async def poll(self, call: Call[Request, Response], request: Request) -> Response | None:
        """Returns None, after a pause if it failed, when there is no task."""
        task = asyncio.current_task()
        assert task
        request.worker_instance_key = key = self.key  # type: ignore[attr-defined]
        self._polls[task] = False
        try:
            reply = await self._connection.endpoint.call(call, request)
        except asyncio.CancelledError:
            if not self._polls[task] or task.uncancel():
                raise
            return None
        except CallError as error:
            if isinstance(error, RETRYABLE):
                self.mark_uncertain(key, error)
            self._complain(error)
        else:
            self._complaint = ""
            return reply if reply.task_token else None  # type: ignore[attr-defined]
        finally:
            del self._polls[task]
        await asyncio.sleep(self._pause_after_failure())
        return None

    def drop_polls(self) -> None:
        for task, dropped in self._polls.items():
            if not dropped:
                self._polls[task] = True
                task.cancel()

    def _pause_after_failure(self) -> float:
        """Short at first, since another Frontend is usually there at once."""
        now = asyncio.get_running_loop().time()
        if now - self._failed_at > 4 * _MAX_BACKOFF:
            self._failing_since = now
        self._failed_at = now
        return min(_FIRST_PAUSE + now - self._failing_since, _MAX_BACKOFF)

    async def _leave_former(self) -> None:
        if not self._former:
            return
        while self._unmoved or any(key != self.key for key in self.awaited.values()):
            await asyncio.sleep(_FIRST_PAUSE)
        request = KeepAliveRequest(namespace=self._connection.namespace, session=self.key, left=self._former)
        # For a while, since a run's shard may still be moving. By then the former sessions have lapsed anyway.
        with contextlib.suppress(CallError, TimeoutError):
            async with asyncio.timeout(2 * names.SESSION_GRACE_SECONDS):
                await self._connection.endpoint.call(calls.KEEP_ALIVE, request)

    async def _attend_once(self) -> None:
        key = self.key
        try:
            await self._connection.endpoint.call(
                calls.KEEP_ALIVE, KeepAliveRequest(namespace=self._connection.namespace, session=key)
            )
        except CallError as error:
            self._complain(error)
        if key == self.key:
            self._doubted.set()

    async def _reclaim(self, token: bytes) -> None:
        request = ReclaimTaskRequest(namespace=self._connection.namespace, task_token=token, session=self.key)
        # The next session reclaims for itself.
        while request.session == self.key and token in self._held:
            try:
                await self._connection.endpoint.call(calls.RECLAIM_TASK, request)
            except NotFound:
                self._unmoved.discard(token)
                if on_lost := self._held.pop(token, None):
                    on_lost()
            except RETRYABLE:
                await asyncio.sleep(_FIRST_PAUSE * 4)
            else:
                if request.session == self.key:
                    self._unmoved.discard(token)
                return

    def _complain(self, error: CallError) -> None:
        if self._complaint != type(error).__name__:
            self._complaint = type(error).__name__
            log.warning("Cannot take tasks, and will keep trying: %s", error)
