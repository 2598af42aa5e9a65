"""An etcd lease that a thread renews, so that a busy event loop keeps its lease and a stuck one loses it."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Awaitable, Callable, Sequence

import grpc
from aetcd import rpc

from perdure_cluster.store.etcd.connection import Metadata, for_grpcio
from perdure_cluster.store.interface import GuardFailed
from perdure_protocol.credentials import Dialer

# How long the event loop may make no progress before renewals stop.
MAX_STALL_SECONDS = 10.0


class EtcdLease:
    def __init__(
        self,
        id: int,
        seconds: int,
        addresses: Sequence[str],
        dialer: Dialer,
        metadata: Callable[[], Metadata],
        revoke: Callable[[int], Awaitable[object]],
    ) -> None:
        self.id = id
        self._seconds = seconds
        self._addresses = addresses
        self._dialer = dialer
        self._metadata = metadata
        self._revoke = revoke
        self._loop = asyncio.get_running_loop()
        self._progressed_at = time.monotonic()
        self._gone = asyncio.Event()
        self._stopping = threading.Event()
        threading.Thread(target=self._keep_alive, name="perdure-lease", daemon=True).start()

    async def expired(self) -> None:
        await self._gone.wait()

    async def revoke(self) -> None:
        self.stop_renewing()
        with contextlib.suppress(GuardFailed):
            await self._revoke(self.id)
        self._gone.set()

    def stop_renewing(self) -> None:
        self._stopping.set()

    def _record_progress(self) -> None:
        self._progressed_at = time.monotonic()

    def _keep_alive(self) -> None:
        with contextlib.ExitStack() as stack:
            channels = self._dial(stack)
            pause = interval = self._seconds / 6
            while not self._stopping.wait(pause) and self._call_on_loop(self._record_progress):
                if time.monotonic() - self._progressed_at > MAX_STALL_SECONDS:
                    continue
                alive = self._renew(channels[0])
                if alive is None and self._dialer.reload():
                    channels = self._dial(stack)
                elif alive is None:
                    channels.append(channels.pop(0))
                elif not alive:
                    self._call_on_loop(self._gone.set)
                    return
                pause = interval if alive else interval / 5

    def _dial(self, open_channels: contextlib.ExitStack) -> list[grpc.Channel]:
        open_channels.close()
        return [open_channels.enter_context(self._dialer.blocking_channel(each)) for each in self._addresses]

    def _renew(self, channel: grpc.Channel) -> bool | None:
        """Returns whether the lease still exists, or None if this member did not answer."""
        requests = iter([rpc.LeaseKeepAliveRequest(ID=self.id)])
        replies = rpc.LeaseStub(channel).LeaseKeepAlive(
            requests, timeout=self._seconds / 3, metadata=for_grpcio(self._metadata())
        )
        try:
            return bool(next(replies).TTL > 0)
        except (grpc.RpcError, StopIteration):
            return None
        finally:
            replies.cancel()

    def _call_on_loop(self, callback: Callable[[], None]) -> bool:
        """Returns False if the loop is closed."""
        try:
            self._loop.call_soon_threadsafe(callback)
        except RuntimeError:
            return False
        return True
