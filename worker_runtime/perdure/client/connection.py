"""Calls to one namespace, repeated while the server is away."""

import asyncio
import os
import random
import socket
from typing import Literal

from perdure.failures import AlreadyStarted
from perdure.observing import tracing
from perdure.replay.loop import USE_AN_ACTIVITY
from perdure.replay.run import running
from perdure_protocol.endpoint import Call, Endpoint, Request, Response, deadline
from perdure_protocol.errors import RETRYABLE, AlreadyExists, DeadlineExceeded

_AGAIN = (*RETRYABLE, DeadlineExceeded)


class Connection:
    def __init__(self, endpoint: Endpoint, namespace: str, patience: float, randomness: random.Random | None) -> None:
        self.endpoint = endpoint
        self.namespace = namespace
        self.patience = patience
        self.identity = f"{os.getpid()}@{socket.gethostname()}"
        self._randomness = randomness or random.SystemRandom()

    def new_id(self) -> str:
        return self._randomness.randbytes(16).hex()

    async def call(
        self, call: Call[Request, Response], request: Request, within: float | Literal["forever"] | None = None
    ) -> Response:
        """The request must be safe to send twice. With `within` of "forever" it is a long poll, and never gives up."""
        if run := running():
            run.loop.refuse("use a Client", USE_AN_ACTIVITY)
        if spans := tracing.active():
            with spans.of_call(call, request):
                return await self._persist(call, request, within)
        return await self._persist(call, request, within)

    async def start(self, call: Call[Request, Response], request: Request, id: str) -> Response:
        """For a call that starts a workflow with this id. Raises AlreadyStarted."""
        try:
            return await self.call(call, request)
        except AlreadyExists as error:
            raise AlreadyStarted(f"The workflow id {id} is taken. {error.message}") from None

    async def _persist(
        self, call: Call[Request, Response], request: Request, within: float | Literal["forever"] | None
    ) -> Response:
        clock = asyncio.get_running_loop().time
        ends = None if within == "forever" else clock() + (within or self.patience)
        token = deadline.set(ends)
        try:
            pause = 0.02
            while True:
                try:
                    return await self.endpoint.call(call, request)
                except _AGAIN:
                    if ends is not None and clock() + pause > ends:
                        raise
                await asyncio.sleep(pause)
                pause = min(pause * 2, 1)
        finally:
            deadline.reset(token)
