"""Interrupts workflow code that never yields, so that the worker's other runs go on."""

import ctypes
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from perdure.logs import log
from perdure.replay.errors import (
    Interrupt,
    WorkflowStuck,
    describe_location,
    is_passthrough,
    location_of,
    waiting_location,
)
from perdure.replay.loop import WorkflowLoop

Result = TypeVar("Result")

_CHECKS_PER_TIMEOUT = 10


class DeadlockDetector:
    """Monitors workflow code from a separate thread. Does nothing until `start` is called."""

    def __init__(self) -> None:
        self.progress = 0
        self._watched: WorkflowLoop | None = None
        self._lock = threading.Lock()
        self._interrupted = False
        self._stopped = threading.Event()
        self._thread_id = 0

    def start(self, seconds: float) -> None:
        self._thread_id = threading.get_ident()
        self._stopped = threading.Event()
        threading.Thread(
            target=self._monitor, args=[seconds, self._stopped], name="perdure-watchdog", daemon=True
        ).start()

    def stop(self) -> None:
        self._stopped.set()

    def watch(self, loop: WorkflowLoop, function: Callable[..., Result], args: tuple[Any, ...]) -> Result:
        """Call it through `loop.within`, so that an interrupt cannot land while the loops are being swapped."""
        self.progress += 1
        try:
            self._watched = loop
            return function(*args)
        finally:
            # Cleared first, in case an interrupt lands on the next line.
            self._watched = None
            with self._lock:
                if self._interrupted:
                    self._interrupted = False
                    self._raise_in_thread(None)

    def _monitor(self, seconds: float, stopped: threading.Event) -> None:
        # Counts checks instead of measuring time, so that a frozen or starved process blames no workflow.
        seen, checks = -1, 0
        while not stopped.wait(seconds / _CHECKS_PER_TIMEOUT):
            loop = self._watched
            frame = sys._current_frames().get(self._thread_id) if loop else None
            if loop is None or self.progress != seen or is_passthrough(frame):
                seen, checks = self.progress, 0
                continue
            checks += 1
            if checks >= _CHECKS_PER_TIMEOUT:
                waiting_at = (waiting_location(task) for task in reversed(loop.unfinished()))
                location = location_of(frame) or next(filter(None, waiting_at), None)
                message = (
                    f"The workflow ran for {seconds:g} s without waiting for anything, and was stopped at "
                    f"{describe_location(location)}. Await something in that loop, or move the work into an activity."
                )
                self._interrupt(loop, seen, message)

    def _interrupt(self, loop: WorkflowLoop, progress: int, message: str) -> None:
        with self._lock:
            if self._watched is loop and self.progress == progress:
                if not self._interrupted:
                    log.error("%s: %s", loop.run.workflow_id, message)
                loop.fault = loop.fault or WorkflowStuck(message)
                self._interrupted = True
                self._raise_in_thread(ctypes.py_object(Interrupt))

    def _raise_in_thread(self, exception: object) -> None:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._thread_id), exception)
