"""What an operator may add to a History host's keeping of runs."""

from dataclasses import dataclass, field

from perdure_cluster.store.space import SpaceMonitor
from perdure_controller.storage.archive import Archive
from perdure_controller.storage.signatures import Signer


@dataclass(frozen=True)
class StorageOptions:
    archive: Archive | None = None
    signer: Signer | None = None
    space: SpaceMonitor = field(default_factory=SpaceMonitor)
