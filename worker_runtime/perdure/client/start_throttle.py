"""Refuses a start without sending it, while the host that would get it has asked for a pause."""

import asyncio
from typing import NamedTuple

from perdure_protocol.errors import CallError, ResourceExhausted
from perdure_protocol.overload import read_pushback
from perdure_protocol.tuning import Tuning


class _Pause(NamedTuple):
    until: float
    tuning: Tuning
    refusal: CallError


class StartThrottle:
    """Refusals would otherwise take the time in which an overloaded host could finish the runs that it has."""

    def __init__(self, namespace: str) -> None:
        # By the shards of each overloaded host.
        self.pauses: dict[str, _Pause] = {}
        self._namespace = namespace

    def observe(self, refusal: CallError) -> None:
        if pushback := read_pushback(refusal):
            until = asyncio.get_running_loop().time() + pushback.seconds
            self.pauses[pushback.shards] = _Pause(until, Tuning(shards=len(pushback.shards)), refusal)

    def check(self, workflow_id: str) -> None:
        """Raises ResourceExhausted."""
        now = asyncio.get_running_loop().time()
        for shards, (until, tuning, refusal) in list(self.pauses.items()):
            if until <= now:
                del self.pauses[shards]
            elif shards[tuning.shard_of(self._namespace, workflow_id)] == "1":
                # Without the pushback, which would renew the pause for ever.
                raise ResourceExhausted(refusal.message, refusal.details[0])
