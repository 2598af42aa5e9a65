"""A History host whose clock can be ahead: `python -m benchmarks.capacity.controller ETCD_URL SECONDS`."""

import sys

from perdure.testing.time_skipping import SkippingClock
from perdure_cli.long_running import run, until_stopped
from perdure_protocol.util.units import SECOND
from perdure_server.serve import serve
from perdure_server.settings import Settings


async def main(url, seconds_ahead):
    clock = SkippingClock()
    clock.skip_to(clock.now() + int(seconds_ahead) * SECOND)
    async with serve(Settings(etcd=(url,), roles=("history",)), clock) as server:
        print("Serving on", server.address, flush=True)
        await until_stopped(server.broken)


run(main(*sys.argv[1:]), "warning")
