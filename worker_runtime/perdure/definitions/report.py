"""Publishes a summary of the steps' states in the run's memo."""

import asyncio
import json
import re
from typing import Any, NamedTuple

from perdure import context
from perdure.definitions.progress import Progress
from perdure.messages import Signal
from perdure_model.definition.plan import Plan
from perdure_model.definition.summary import MAX_STEPS_SHOWN, MAX_SUMMARY_BYTES, MEMO_KEY, RESOLVE_SIGNAL, WaitingFor

_RESOLVE = Signal[Any](RESOLVE_SIGNAL)
_UNFINISHED = ("Pending", "Running")


class Wait(NamedTuple):
    kind: WaitingFor
    message: str


class ProgressReporter:
    """Each report adds events, so changes are batched: for 1 s in a new run, growing to 10 s in an old one."""

    def __init__(self, plan: Plan, progress: Progress) -> None:
        self.waiting_for: dict[str, Wait] = {}
        self._loops = {step.name for step in (*plan.steps, *plan.final_steps) if step.items is not None}
        self._progress = progress
        self._due = False
        self._stalled: str | None = None
        self._one_stall_at_a_time = asyncio.Lock()

    def changed(self) -> None:
        if not self._due:
            self._due = True
            loop = asyncio.get_running_loop()
            loop.call_later(min(max(loop.time() / 10, 1), 10), self._on_timer)

    def publish(self) -> None:
        for max_message_bytes in (200, 40, 0):
            summary = self._summary(max_message_bytes)
            if len(json.dumps(summary, ensure_ascii=False).encode()) <= MAX_SUMMARY_BYTES:
                break
        context.upsert_memo({MEMO_KEY: summary})

    async def should_retry(self, problem: str) -> bool:
        """Stalls until the resolve signal says "retry" (True) or "skip" (False)."""
        async with self._one_stall_at_a_time:
            # An answer that was sent early, or twice, was not meant for this.
            _RESOLVE.drain()
            self._stalled = (
                f"{_clip(problem, 600).removesuffix('.')}. To go on, send the signal {RESOLVE_SIGNAL} "
                'with the payload "retry" or "skip".'
            )
            self.publish()
            try:
                while (answer := await _RESOLVE.receive()) not in ("retry", "skip"):
                    context.logger.warning('Ignored %s: its payload must be "retry" or "skip".', RESOLVE_SIGNAL)
            finally:
                self._stalled = None
                self.changed()
            self.publish()
            return bool(answer == "retry")

    def _on_timer(self) -> None:
        self._due = False
        self.publish()

    def _summary(self, max_message_bytes: int) -> dict[str, Any]:
        steps = self._progress.steps
        shown = list(steps)
        if len(shown) > MAX_STEPS_SHOWN:
            ranks = {"Running": 0, "Compensating": 0, "Failed": 1, "Pending": 3}
            latest_first = [name for name in reversed(shown) if steps[name]["state"] != "Pending"]
            latest_first += [name for name in shown if steps[name]["state"] == "Pending"]
            chosen = sorted(latest_first, key=lambda name: ranks.get(steps[name]["state"], 2))[:MAX_STEPS_SHOWN]
            shown = [name for name in shown if name in chosen]
        return {
            "finished": sum(result["state"] not in _UNFINISHED for result in steps.values()),
            "total": len(steps),
            "steps": [self._status(name, max_message_bytes) for name in shown],
            "stalled": self._stalled,
        }

    def _status(self, name: str, max_message_bytes: int) -> dict[str, str]:
        result = self._progress.steps[name]
        status = {"name": name, "state": result["state"]}
        if name in self._loops and (cursor := self._progress.cursors.get(name)):
            status["items"] = f"{cursor['next'] - len(cursor['open'])}/{cursor['count']}"
        message = result["error"]["message"] if result["error"] else ""
        if result["state"] in ("Running", "Compensating") and (wait := self.waiting_for.get(name)):
            status["waitingFor"], message = wait
        if message and max_message_bytes:
            status["message"] = _clip(message, max_message_bytes)
        return status


def _clip(text: str, max_bytes: int) -> str:
    return re.sub(r"[\x00-\x20]+", " ", text[:max_bytes]).encode(errors="replace")[:max_bytes].decode(errors="ignore")
