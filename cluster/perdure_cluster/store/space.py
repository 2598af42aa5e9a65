"""How full a store is, and what may still be written to it."""

import sys

from perdure_protocol.limits import MIB

# Shares of the capacity. New workflows are refused above the first, and open ones stop above the second.
START_LIMIT = 0.7
WRITE_LIMIT = 0.9

# A workflow may hold a multiple of the room that is left, so the largest stop first, and always leave some.
# Alone, one stops at 56% of the capacity. Any number of large ones stop before new workflows are refused.
_SHARE_OF_ROOM_TO_START_LIMIT = 4
_SHARE_OF_ROOM_TO_WRITE_LIMIT = 1 / 16


class SpaceMonitor:
    """As it is, a store with no limit. Subclasses measure a real one."""

    name = "The store"
    how_to_grow = "give the store more space"

    def __init__(self) -> None:
        # The bytes that runs may fill, without the store's reserve.
        self.capacity = sys.maxsize
        # The store takes nothing but deletions.
        self.alarmed = False
        # And that will last: it has no reserve left, and nothing that was deleted is still to be freed.
        self.exhausted = False

    def used(self) -> int:
        return 0

    def reclaim(self) -> None:
        """Says that work waits for room, so what has been deleted should be freed soon."""

    async def run(self) -> None:
        """Measures the store and maintains it, until cancelled."""

    @property
    def refusing(self) -> bool:
        return self.refuses_starts(self.used())

    def refuses_starts(self, used: int) -> bool:
        return self.alarmed or used >= self.capacity * START_LIMIT

    def room(self, used: int) -> float:
        """What open runs may still add. The rest is for terminating and purging them, and for hosts to join."""
        return 0 if self.alarmed else self.capacity * WRITE_LIMIT - used

    def allowance(self, used: int) -> float:
        """The bytes that one workflow, with its children, may hold and still go on."""
        if self.alarmed:
            return 0
        return max(
            (self.capacity * START_LIMIT - used) * _SHARE_OF_ROOM_TO_START_LIMIT,
            self.room(used) * _SHARE_OF_ROOM_TO_WRITE_LIMIT,
        )

    def explain(self, used: int, consequence: str) -> str:
        state = "is full" if self.alarmed else "is nearly full" if self.refuses_starts(used) else "is filling up"
        return (
            f"{self.name} {state} ({used // MIB} of {self.capacity // MIB} MiB), {consequence}. "
            f"Purge runs, shorten their retention, or {self.how_to_grow}."
        )
