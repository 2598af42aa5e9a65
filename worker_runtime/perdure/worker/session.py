"""The worker's session, which tells the server that the worker is alive and still owns its tasks.

The worker owns a task while the session that it was started under is kept alive. If a reply is lost, the server may
have started a task that the worker never received. So the worker opens a new session, reclaims the tasks that it has,
and reports that it has left the old session. The server then requeues whatever remains under that one.
"""

import asyncio
import contextlib
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any

from perdure.client.connection import NamespaceConnection
from perdure.logs import log
from perdure_protocol import calls, names
from perdure_protocol.endpoint import Call, Request, Response
from perdure_protocol.errors import RETRYABLE, CallError, Moved, NotFound, ResourceExhausted
from perdure_protocol.proto.worker_pb2 import KeepAliveRequest, ReclaimTaskRequest
from perdure_protocol.util.background import Background
from perdure_protocol.util.backoff import Backoff

_INITIAL_BACKOFF = 0.05
_MAX_BACKOFF = 0.5


class Session:
    def __init__(self, connection: NamespaceConnection, background: Background) -> None:
        self._connection = connection
        self._background = background
        prefix = names.SESSION_PREFIX + connection.new_id()
        self._keys = (f"{prefix}-{number:010}" for number in itertools.count())
        self.key = next(self._keys)
        # For each task token, the callback to run if the task is lost.
        self._tracked: dict[bytes, Callable[[], None]] = {}
        # The tasks that are waiting in a poll, and whether each has been cancelled for being in an old session.
        self._polls: dict[asyncio.Task[Any], bool] = {}
        self._uncertain = asyncio.Event()
        self._last_warning = ""
        self._failing_since = self._failed_at = float("-inf")
        # The sessions of the calls in flight whose replies may hold tasks, by the run that each is for.
        self.awaited: dict[object, str] = {}
        self._former: deque[str] = deque(maxlen=names.MAX_SESSIONS_LEFT)
        # Tracked tasks that may still be under a former session.
        self._unreclaimed: set[bytes] = set()

    async def keep_alive(self) -> None:
        clock = asyncio.get_running_loop().time
        backoff = Backoff(_INITIAL_BACKOFF, _MAX_BACKOFF)
        while True:
            began = clock()
            keeping_alive = self._background.spawn(self._keep_alive_once())
            leaving = self._background.spawn(self._leave_former())
            await self._uncertain.wait()
            keeping_alive.cancel()
            leaving.cancel()
            if clock() - began > 1:
                backoff.reset()
            await backoff.sleep()
            self._former.append(self.key)
            self._unreclaimed = set(self._tracked)
            self.key = next(self._keys)
            self._uncertain.clear()
            self.drop_polls()
            for token in self._tracked:
                self._background.spawn(self._reclaim(token))

    def mark_uncertain(self, key: str, error: CallError) -> None:
        """Notes that a call which can start tasks has failed, so that its reply may have been lost."""
        if key == self.key and not isinstance(error, Moved | ResourceExhausted):
            self._uncertain.set()

    def track(self, token: bytes, started_under: str, on_lost: Callable[[], None]) -> None:
        self._tracked[token] = on_lost
        if started_under != self.key:
            self._unreclaimed.add(token)
            self._background.spawn(self._reclaim(token))

    def untrack(self, token: bytes) -> None:
        self._tracked.pop(token, None)
        self._unreclaimed.discard(token)

    async def poll(self, call: Call[Request, Response], request: Request) -> Response | None:
        """Returns the task, or None if there is none. A failed poll returns None after a backoff."""
        task = asyncio.current_task()
        assert task
        key = self.key
        # The request is sent again and again, and a message frees no memory for the values that it has replaced.
        if request.worker_instance_key != key:  # type: ignore[attr-defined]
            request.worker_instance_key = key  # type: ignore[attr-defined]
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
            self._warn_once(error)
        else:
            self._last_warning = ""
            return reply if reply.task_token else None  # type: ignore[attr-defined]
        finally:
            del self._polls[task]
        await asyncio.sleep(self._poll_backoff())
        return None

    def drop_polls(self) -> None:
        for task, dropped in self._polls.items():
            if not dropped:
                self._polls[task] = True
                task.cancel()

    def _poll_backoff(self) -> float:
        """Grows with the length of the outage, which all pollers share. At first, another Frontend usually answers."""
        now = asyncio.get_running_loop().time()
        if now - self._failed_at > 4 * _MAX_BACKOFF:
            self._failing_since = now
        self._failed_at = now
        return min(_INITIAL_BACKOFF + now - self._failing_since, _MAX_BACKOFF)

    async def _leave_former(self) -> None:
        if not self._former:
            return
        while self._unreclaimed or any(key != self.key for key in self.awaited.values()):
            await asyncio.sleep(_INITIAL_BACKOFF)
        request = KeepAliveRequest(namespace=self._connection.namespace, session=self.key, left=self._former)
        # Bounded: the call may wait for a shard to move, but after this long the former sessions have expired anyway.
        with contextlib.suppress(CallError, TimeoutError):
            async with asyncio.timeout(2 * names.SESSION_GRACE_SECONDS):
                await self._connection.endpoint.call(calls.KEEP_ALIVE, request)

    async def _keep_alive_once(self) -> None:
        key = self.key
        try:
            await self._connection.endpoint.call(
                calls.KEEP_ALIVE, KeepAliveRequest(namespace=self._connection.namespace, session=key)
            )
        except CallError as error:
            self._warn_once(error)
        if key == self.key:
            self._uncertain.set()

    async def _reclaim(self, token: bytes) -> None:
        request = ReclaimTaskRequest(namespace=self._connection.namespace, task_token=token, session=self.key)
        # Stops if the session changes, since the next session starts its own reclaims.
        while request.session == self.key and token in self._tracked:
            try:
                await self._connection.endpoint.call(calls.RECLAIM_TASK, request)
            except NotFound:
                self._unreclaimed.discard(token)
                if on_lost := self._tracked.pop(token, None):
                    on_lost()
            except RETRYABLE:
                await asyncio.sleep(_INITIAL_BACKOFF * 4)
            else:
                if request.session == self.key:
                    self._unreclaimed.discard(token)
                return

    def _warn_once(self, error: CallError) -> None:
        if self._last_warning != type(error).__name__:
            self._last_warning = type(error).__name__
            log.warning("Cannot take tasks, and will keep trying: %s", error)
