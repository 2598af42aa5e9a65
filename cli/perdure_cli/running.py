"""Running a long-lived command: its event loop, its log, and a graceful stop."""

import asyncio
import gc
import logging
import signal
from collections.abc import Coroutine
from typing import Any, TypeVar

import uvloop

Result = TypeVar("Result")


def run(main: Coroutine[Any, Any, Result], log_level: str = "WARNING") -> Result:
    logging.basicConfig(level=log_level.upper(), format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    # What is imported lives for ever, and the hot paths make few cycles: collect seldom, and only what is new.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    return uvloop.run(main)


async def until_stopped(work: asyncio.Future[None]) -> None:
    """Returns on the first SIGINT or SIGTERM, or as the work does. A second signal is not caught."""
    loop = asyncio.get_running_loop()
    stop: asyncio.Future[None] = loop.create_future()
    signals = (signal.SIGINT, signal.SIGTERM)
    for number in signals:
        loop.add_signal_handler(number, stop.cancel)
    try:
        await asyncio.wait([stop, work], return_when=asyncio.FIRST_COMPLETED)
        if work.done():
            work.result()
    finally:
        for number in signals:
            loop.remove_signal_handler(number)
