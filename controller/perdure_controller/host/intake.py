"""Paces new workflows, so that under overload those already under way keep most of each commit."""

import asyncio

from temporalio.api.enums.v1 import ResourceExhaustedCause
from temporalio.api.errordetails.v1 import ResourceExhaustedFailure

from perdure_protocol import limits
from perdure_protocol.errors import ResourceExhausted

_STARTS_AT_ONCE = 64
_OVERLOADED = ResourceExhausted(
    f"{limits.WAITING_STARTS} starts are already waiting on this host. Try again shortly.",
    ResourceExhaustedFailure(cause=ResourceExhaustedCause.RESOURCE_EXHAUSTED_CAUSE_SYSTEM_OVERLOADED),
)


class Intake:
    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(_STARTS_AT_ONCE)
        self._waiting = 0

    async def __aenter__(self) -> None:
        if self._waiting >= limits.WAITING_STARTS:
            raise ResourceExhausted(_OVERLOADED.message, *_OVERLOADED.details)
        self._waiting += 1
        try:
            await self._turns.acquire()
        finally:
            self._waiting -= 1

    async def __aexit__(self, *exception: object) -> None:
        self._turns.release()
