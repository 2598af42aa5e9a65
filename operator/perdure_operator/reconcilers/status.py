"""How a resource stands, and the conditions that say so."""

import json
from collections.abc import Mapping
from typing import Any

from perdure_model.presentation.status import StatusSummary
from perdure_operator.kube.api import Json, Resource
from perdure_operator.kube.cache import ResourceCache
from perdure_protocol.calls.schedules import time_text
from perdure_protocol.util.clock import Clock

_MESSAGE_BYTES = 600


def pending(reason: str, message: str, stalled: bool = False) -> StatusSummary:
    return StatusSummary("Pending", reason, message, stalled=stalled)


class StopReconcile(Exception):
    """Ends a reconciler's attempt with a verdict."""

    def __init__(self, verdict: StatusSummary) -> None:
        self.verdict = verdict


def stored_size(value: Any) -> int:
    """No less than its size in the API server's JSON, which also escapes <, > and &."""
    text = json.dumps(value, separators=(",", ":"))
    return len(text) + 5 * sum(map(text.count, "<>&"))


def truncate(text: str, size: int, keep_end: bool = False) -> str:
    kept = text[-size:] if keep_end else text[:size]
    while stored_size(kept) > size:
        cut = len(kept) // 20 + 1
        kept = kept[cut:] if keep_end else kept[:-cut]
    if kept == text:
        return text
    return f"...{kept}" if keep_end else f"{kept}..."


class StatusWriter:
    """Writes status when it changes, with an Event when a resource fails or stalls."""

    def __init__(self, cache: ResourceCache, clock: Clock) -> None:
        self._cache = cache
        self._clock = clock

    async def report(
        self, resource: Resource, verdict: StatusSummary, fields: Json, conditions: Mapping[str, bool] | None = None
    ) -> Resource:
        """`conditions` are the kind's own, beside Ready and Stalled."""
        message = truncate(verdict.message, _MESSAGE_BYTES)
        holding = {**(conditions or {}), "Ready": verdict.ready, **({"Stalled": True} if verdict.stalled else {})}
        listed = []
        for name, holds in holding.items():
            before = resource.condition(name)
            since = before["lastTransitionTime"] if before.get("status") == str(holds) else time_text(self._clock.now())
            listed.append(
                {
                    "type": name,
                    "status": str(holds),
                    "reason": verdict.reason,
                    "message": message,
                    "lastTransitionTime": since,
                    "observedGeneration": resource.generation,
                }
            )
        status = fields | {"phase": verdict.phase, "observedGeneration": resource.generation, "conditions": listed}
        written = await self._cache.write_status(resource, {key: it for key, it in status.items() if it is not None})
        if verdict.stalled and resource.condition("Stalled").get("reason") != verdict.reason:
            await self._cache.api.warn(written, verdict.reason, message)
        return written
