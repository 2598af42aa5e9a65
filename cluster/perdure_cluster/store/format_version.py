"""The version of the stored data, so that an older server never misreads what a newer one wrote."""

import contextlib

from perdure_cluster.keys import ROOT
from perdure_cluster.store.interface import Delete, Guard, GuardFailed, Put, Range, Store, prefix_end
from perdure_protocol.errors import FailedPrecondition
from perdure_protocol.names import SHARDS

FORMAT_VERSION = 2
FORMAT_KEY = ROOT + b"format"

# Hosts of format 1 claim shards and fence their writes under these prefixes, which later hosts do not use.
FORMAT_1_CLAIMS = ROOT + b"claims/"
FORMAT_1_EPOCHS = ROOT + b"epochs/"
_CLAIMS_PER_BATCH = 64


async def check_format(store: Store) -> None:
    """Refuses a store with a newer format, and otherwise writes the current format version. Idempotent.

    Every earlier format is a subset of this one, so there is nothing to convert.
    """
    while True:
        (page,) = await store.read([Range(FORMAT_KEY)])
        found, revision = (page.items[0].value, page.items[0].revision) if page.items else (b"0", 0)
        if not found.isdigit() or int(found) > FORMAT_VERSION:
            raise FailedPrecondition(
                f"The store's data is in format {found[:20].decode(errors='replace')}, and this version of Perdure "
                f"reads up to format {FORMAT_VERSION}. Upgrade Perdure."
            )
        if int(found) == FORMAT_VERSION:
            return
        if int(found) == 1:
            await _retire_format_1_hosts(store)
        with contextlib.suppress(GuardFailed):
            await store.commit([Put(FORMAT_KEY, b"%d" % FORMAT_VERSION)], [Guard(FORMAT_KEY, revision)])


async def _retire_format_1_hosts(store: Store) -> None:
    """Takes every shard from them for good. They check the format only as they start, and would misread this one.

    A claim with no lease is never freed. Its batch fences every such host, so that none can write or release it.
    """
    end_epochs = Delete(FORMAT_1_EPOCHS, prefix_end(FORMAT_1_EPOCHS))
    for first in range(0, SHARDS, _CLAIMS_PER_BATCH):
        shards = range(first, first + _CLAIMS_PER_BATCH)
        await store.commit([end_epochs, *(Put(FORMAT_1_CLAIMS + b"%03d" % shard, b"upgraded") for shard in shards)])
