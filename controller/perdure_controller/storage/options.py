"""Optional storage features of a History host: the archive, signing, the store's space monitor and its budgets."""

from dataclasses import dataclass, field

from perdure_cluster.store.space import SpaceMonitor
from perdure_controller.storage.archive import Archive
from perdure_controller.storage.budgets import Budgets
from perdure_controller.storage.signatures import Signer


@dataclass(frozen=True)
class StorageOptions:
    archive: Archive | None = None
    signer: Signer | None = None
    space: SpaceMonitor = field(default_factory=SpaceMonitor)
    budgets: Budgets = field(default_factory=Budgets)
