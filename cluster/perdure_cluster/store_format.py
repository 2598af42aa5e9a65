"""The version of the stored data, so that an older server never misreads what a newer one wrote."""

import contextlib

from perdure_cluster.keys import ROOT
from perdure_cluster.store import Guard, GuardFailed, Put, Range, Store
from perdure_protocol.errors import FailedPrecondition

FORMAT_VERSION = 1
FORMAT_KEY = ROOT + b"format"


async def check_format(store: Store) -> None:
    """Marks a new store with this version, and refuses one of a later version. Safe to repeat."""
    while True:
        (page,) = await store.read([Range(FORMAT_KEY)])
        if page.items:
            break
        with contextlib.suppress(GuardFailed):
            await store.commit([Put(FORMAT_KEY, b"%d" % FORMAT_VERSION)], [Guard(FORMAT_KEY, 0)])
    found = page.items[0].value
    if not found.isdigit() or int(found) > FORMAT_VERSION:
        raise FailedPrecondition(
            f"The store's data is in format {found[:20].decode(errors='replace')}, and this version of Perdure reads "
            f"up to format {FORMAT_VERSION}. Upgrade Perdure."
        )
