"""The event loop, logging and graceful shutdown of a subcommand."""

import asyncio
import gc
import logging
import os
import signal
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import click
import uvloop

from perdure_protocol.util.logs import FORMATTERS

Result = TypeVar("Result")
LogFilter = Callable[[logging.LogRecord], bool]


def run(main: Coroutine[Any, Any, Result], log_level: str = "WARNING", *log_filters: LogFilter) -> Result:
    log_format = os.environ.get("PERDURE_LOG_FORMAT") or "text"
    if log_format not in FORMATTERS:
        main.close()
        raise click.UsageError(f"PERDURE_LOG_FORMAT is {log_format!r}, and must be {' or '.join(FORMATTERS)}.")
    handler = logging.StreamHandler()
    handler.setFormatter(FORMATTERS[log_format]())
    handler.filters += log_filters
    logging.basicConfig(level=log_level.upper(), handlers=[handler])
    # Imported objects never die and the hot paths make few cycles, so exempt the former and collect garbage seldom.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    return uvloop.run(main)


async def until_stopped(work: asyncio.Future[None]) -> None:
    """Returns on the first SIGINT or SIGTERM, or when `work` ends. A second signal is not caught."""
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
