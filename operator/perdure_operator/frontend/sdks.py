"""Identifies the Temporal SDK that is calling, where releases need different answers."""

import re
from contextvars import ContextVar
from typing import NamedTuple

# The first release of each that calls ShutdownWorker before it waits for its polls. `make compat` tests both sides.
_ENDS_POLLS_SINCE = {"temporal-python": (1, 27), "temporal-typescript": (1, 17)}


class Sdk(NamedTuple):
    """From the headers client-name and client-version."""

    name: str
    version: str

    @property
    def ends_its_polls(self) -> bool:
        """Whether its worker can be told to wait for its polls when it stops, rather than cancel them.

        Waiting loses no task to a cancelled poll. But some releases then wait a minute, for polls that they have not
        asked the server to end. An SDK that is not known to be free of that bug cancels, as it does on Temporal.
        """
        since = _ENDS_POLLS_SINCE.get(self.name)
        release = re.match(r"([0-9]{1,9})\.([0-9]{1,9})", self.version)
        return since is not None and release is not None and (int(release[1]), int(release[2])) >= since


# None unless the call came through Temporal's gRPC services.
calling_sdk: ContextVar[Sdk | None] = ContextVar("calling_sdk", default=None)
