"""Where values lie in a namespace's folder, and the holds that keep them from being deleted.

values/ID/data              a value's payloads, as the codec encoded them
value-holds/ID/HOLDER       a run, a workflow id or a schedule that names the value
value-sweep                 when values were last swept, and which had no holder then
"""

import hashlib
import json
from typing import Literal, NamedTuple, Self

from perdure_protocol.proto.roles_pb2 import TaskToken

VALUES = "values"
HOLDS = "value-holds"
SWEEP = "value-sweep"


class Holder(NamedTuple):
    """A worker knows which run names a value. A client knows only the workflow id or the schedule that it is for."""

    kind: Literal["run", "workflow", "schedule"]
    id: str
    run_id: str = ""

    @property
    def name(self) -> str:
        """An id may hold any character, so it is kept in the hold's content."""
        return f"{self.kind}-{hashlib.sha256(self.to_bytes()).hexdigest()[:32]}"

    def to_bytes(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def of_task(cls, token: TaskToken) -> Self:
        return cls("run", token.workflow_id, token.run_id)

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        return cls(*json.loads(content))
