"""What an operator may add to a History host's keeping of runs."""

from collections.abc import Callable
from dataclasses import dataclass

from perdure_controller.storage.archive import Archive
from perdure_controller.storage.signing import Signer


@dataclass(frozen=True)
class Custody:
    archive: Archive | None = None
    signer: Signer | None = None
    # Raises if the store has no room for new workflows.
    check_space: Callable[[], None] = lambda: None
