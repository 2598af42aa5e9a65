"""The version of the stored data, so that an older server never misreads what a newer one wrote."""

import contextlib

from perdure_cluster.keys import ROOT
from perdure_cluster.store.interface import Guard, GuardFailed, Put, Range, Store
from perdure_protocol.errors import FailedPrecondition

FORMAT_VERSION = 2
FORMAT_KEY = ROOT + b"format"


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
        with contextlib.suppress(GuardFailed):
            await store.commit([Put(FORMAT_KEY, b"%d" % FORMAT_VERSION)], [Guard(FORMAT_KEY, revision)])
