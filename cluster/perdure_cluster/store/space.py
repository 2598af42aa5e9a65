"""Tracks how full a store is, and how much may still be written to it."""

import logging
import sys

from perdure_protocol.limits import MIB

log = logging.getLogger(__name__)

# Fractions of the capacity. New workflows are refused above the first, and open ones are held back above the second.
START_LIMIT = 0.7
WRITE_LIMIT = 0.9
# A burst of large values takes more than its size, since the store rewrites the pages that it appends to.
STORED_PER_WRITTEN = 1.5

# A workflow's allowance is a multiple of the remaining room, so the largest are held back first and leave some room.
# A single workflow stops at 56% of the capacity. Any number of large ones stop before new workflows are refused.
_SHARE_OF_ROOM_TO_START_LIMIT = 4
_SHARE_OF_ROOM_TO_WRITE_LIMIT = 1 / 16
# The fraction in use at which a workflow's allowance equals all that is in use.
_FILLING = START_LIMIT * _SHARE_OF_ROOM_TO_START_LIMIT / (_SHARE_OF_ROOM_TO_START_LIMIT + 1)


class SpaceMonitor:
    """The base class describes a store with no limit. Subclasses measure a real one."""

    name = "The store"
    how_to_grow = "give the store more space"

    def __init__(self) -> None:
        # The bytes that runs may fill, without the store's reserve.
        self.capacity = sys.maxsize
        # The store accepts only deletions.
        self.alarmed = False
        # The alarm will not clear by itself: the reserve is spent, and no deleted data is left to free.
        self.exhausted = False
        self._was_refusing = False

    def used(self) -> int:
        return 0

    def reclaim(self) -> None:
        """Signals that work is waiting for room, so the space of deleted data should be freed soon."""

    async def run(self) -> None:
        """Measures the store and maintains it, until cancelled."""

    @property
    def refusing(self) -> bool:
        return self.refuses_starts(self.used())

    def _log_if_refusing_changed(self) -> None:
        if self.refusing != self._was_refusing:
            self._was_refusing = self.refusing
            state = "refused" if self.refusing else "taken again"
            log.warning(
                "%s has %d of %d bytes in use: new workflows are %s", self.name, self.used(), self.capacity, state
            )

    def refuses_starts(self, used: int) -> bool:
        return self.alarmed or used >= self.capacity * START_LIMIT

    def is_filling(self, used: int) -> bool:
        """Whether any workflow could be past its allowance."""
        return self.alarmed or used >= self.capacity * _FILLING

    def room(self, used: int) -> float:
        """The bytes that open runs may still add. The rest is kept for terminations, purges and joining hosts."""
        return 0 if self.alarmed else self.capacity * WRITE_LIMIT - used

    def allowance(self, used: int) -> float:
        """The bytes that one workflow and its children may use before they are held back."""
        if self.alarmed:
            return 0
        return max(
            (self.capacity * START_LIMIT - used) * _SHARE_OF_ROOM_TO_START_LIMIT,
            self.room(used) * _SHARE_OF_ROOM_TO_WRITE_LIMIT,
        )

    def explain(self, used: int, consequence: str) -> str:
        state = "is nearly full" if self.refuses_starts(used) else "is filling up"
        if self.alarmed:
            state = "is full"
        return (
            f"{self.name} {state} ({used // MIB} of {self.capacity // MIB} MiB), {consequence}. "
            f"Purge runs, shorten their retention, or {self.how_to_grow}."
        )
