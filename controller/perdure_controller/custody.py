"""What an operator may add to a History host's keeping of runs."""

from dataclasses import dataclass, field

from perdure_cluster.space import StoreSpace
from perdure_controller.storage.archive import Archive
from perdure_controller.storage.signing import Signer


@dataclass(frozen=True)
class Custody:
    archive: Archive | None = None
    signer: Signer | None = None
    space: StoreSpace = field(default_factory=StoreSpace)
