"""Makes every call with each token that must not work. It fails if any is answered."""

import asyncio
import os
from pathlib import Path

from all_calls import refusals_of_an_outsider, try_all_calls

from perdure_server.serve import serve
from perdure_server.settings import Settings


async def statuses_with(token, calls):
    address, ca_file, namespace = (os.environ[f"PERDURE_{name}"] for name in ("ADDRESS", "CA_FILE", "NAMESPACE"))
    while True:
        statuses = await try_all_calls(address, Path(ca_file), token, namespace, calls)
        # On a starved machine, a review or the connection can time out.
        if "UNAVAILABLE" not in statuses.values():
            return statuses


async def main():
    async with serve(Settings("127.0.0.1:0")) as server:
        calls = server.frontend.calls()
    for kind in ("NONE", "EXPIRED", "JUST_EXPIRED", "FOR_ANOTHER_AUDIENCE", "OF_ANOTHER_NAMESPACE"):
        found = await statuses_with(os.environ.get(kind, ""), calls)
        known = kind == "OF_ANOTHER_NAMESPACE"
        expected = refusals_of_an_outsider(found, calls) if known else dict.fromkeys(found, "UNAUTHENTICATED")
        assert found == expected, (kind, found.items() - expected.items())
        print(kind, len(found))


asyncio.run(main())
