"""Tool calls that wait for a person, and the messages by which a client sees and decides them."""

import asyncio
import contextlib
import weakref
from dataclasses import dataclass
from typing import Any

from pydantic_ai import DeferredToolRequests, DeferredToolResults, ToolApproved, ToolDenied

from perdure.context import wait_until
from perdure.failures import ApplicationError
from perdure.messages import Query, Update
from perdure.options import Seconds, as_timedelta
from perdure.replay.instance import current
from perdure.replay.loop import WorkflowLoop
from perdure.streams import Stream


@dataclass(frozen=True)
class Approval:
    """A tool call that waits for a decision."""

    id: str
    tool: str
    arguments: dict[str, Any]


approvals = Stream[Approval]("approvals")
pending_approvals = Query[[], list[Approval]]("pending_approvals")
approve = Update[[str], None]("approve_tool")
# It takes the id, and a reason for the model.
deny = Update[[str, str], None]("deny_tool")

_NO_DECISION = ToolDenied("Nobody approved the call in time.")


class Approvals:
    """Those of one run. Its agents share them, since a run has one handler for each name."""

    def __init__(self, start_time: int) -> None:
        # Some models repeat their own ids, with which a late approval could pass for that of a later call.
        self._prefix = f"{start_time // 1_000_000:x}"
        self._count = 0
        self._pending: dict[str, Approval] = {}
        self._decisions: dict[str, ToolApproved | ToolDenied] = {}
        pending_approvals.handler(lambda: list(self._pending.values()))
        approve.handler(lambda id: self._decide(id, ToolApproved()))
        deny.handler(lambda id, reason: self._decide(id, ToolDenied(reason)))
        approve.validator(self._require_pending)
        deny.validator(lambda id, reason: self._require_pending(id))

    async def ask(self, requests: DeferredToolRequests, timeout: Seconds | None) -> DeferredToolResults:
        """Waits until each call is decided. Those that are not when the time is up are denied."""
        call_ids = {}
        for call in requests.approvals:
            # The tool gets the validated arguments, which may differ from what the model wrote.
            arguments = requests.validated_args.get(call.tool_call_id) or call.args_as_dict()
            call_ids[self._add(call.tool_name, arguments)] = call.tool_call_id
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None if timeout is None else as_timedelta(timeout).total_seconds()):
                    await wait_until(lambda: self._pending.keys().isdisjoint(call_ids))
            decisions = {call_id: self._decisions.get(id, _NO_DECISION) for id, call_id in call_ids.items()}
            return requests.build_results(approvals=decisions)
        finally:
            for id in call_ids:
                self._pending.pop(id, None)
                self._decisions.pop(id, None)

    def _add(self, tool: str, arguments: dict[str, Any]) -> str:
        self._count += 1
        approval = Approval(f"{self._prefix}-{self._count}", tool, arguments)
        approvals.publish(approval)
        self._pending[approval.id] = approval
        return approval.id

    def _require_pending(self, id: str) -> None:
        if id not in self._pending:
            waiting = ", ".join(self._pending) or "none"
            raise ApplicationError(f"No tool call waits under the id {id}. Waiting: {waiting}.", type="NotPending")

    def _decide(self, id: str, decision: ToolApproved | ToolDenied) -> None:
        del self._pending[id]
        self._decisions[id] = decision


_by_run: weakref.WeakKeyDictionary[WorkflowLoop, Approvals] = weakref.WeakKeyDictionary()


def approvals_of_run() -> Approvals:
    """The first call in a run sets the handlers."""
    run = current("Approving a tool call")
    if run.loop not in _by_run:
        _by_run[run.loop] = Approvals(run.start_time)
    return _by_run[run.loop]
