"""Builds a resource's status and conditions."""

import json
from typing import Any

from perdure_model.presentation.status import StatusSummary
from perdure_operator.kube.api import Json, Resource
from perdure_protocol.conversions import time_text

_MAX_MESSAGE_BYTES = 600


def pending(reason: str, message: str, stalled: bool = False) -> StatusSummary:
    return StatusSummary("Pending", reason, message, stalled=stalled)


class StopReconcile(Exception):
    """Ends a reconcile early, with the status to report."""

    def __init__(self, summary: StatusSummary) -> None:
        self.summary = summary


def stored_size(value: Any) -> int:
    """An upper bound on the value's size in the API server's JSON, which also escapes <, > and &."""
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


def with_conditions(resource: Resource, summary: StatusSummary, fields: Json, now: int, **own: bool) -> Json:
    """The resource's whole status. `own` are the kind's own conditions, beside Ready and Stalled."""
    message = truncate(summary.message, _MAX_MESSAGE_BYTES)
    wanted = own | {"Ready": summary.ready}
    if summary.stalled:
        wanted["Stalled"] = True
    common = {"reason": summary.reason, "message": message, "observedGeneration": resource.generation}
    listed = []
    for name, holds in wanted.items():
        before = resource.condition(name)
        since = before["lastTransitionTime"] if before.get("status") == str(holds) else time_text(now)
        listed.append({"type": name, "status": str(holds), "lastTransitionTime": since} | common)
    phase = summary.phase if resource.kind.final_phases else None
    status = fields | {"phase": phase, "observedGeneration": resource.generation, "conditions": listed}
    return {key: value for key, value in status.items() if value is not None}
