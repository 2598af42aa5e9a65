"""Timeouts for calls that nearly always end before them. Those that expire at about the same time share one timer."""

import asyncio
import contextvars
import functools
import math
from collections.abc import Callable

# The callbacks that one timer will call. To cancel a timeout, remove its callback.
Bucket = dict[Callable[[], object], None]

_MAX_LATENESS_SECONDS = 0.25


@functools.lru_cache(maxsize=16)
def _step(seconds: float) -> float:
    """A power of two, so that waits of a similar length fall in the same buckets."""
    return math.ldexp(1, math.frexp(seconds)[1] - 4)


class Timeouts:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._buckets: dict[float, Bucket] = {}

    def add(self, seconds: float, callback: Callable[[], object]) -> Bucket:
        """The callback is never early, and is late by at most an eighth of `seconds` or a quarter of a second."""
        step = _step(seconds) if 0 < seconds < 2 else _MAX_LATENESS_SECONDS
        now = self._loop.time()
        when = math.ceil((now + seconds) / step) * step if seconds > 0 else now
        bucket = self._buckets.get(when)
        if bucket is None:
            bucket = self._buckets[when] = {}
            self._loop.call_at(when, self._expire, when, context=contextvars.Context())
        bucket[callback] = None
        return bucket

    def _expire(self, when: float) -> None:
        bucket = self._buckets.pop(when)
        for callback in list(bucket):
            # An earlier callback may have cancelled this one.
            if callback in bucket:
                callback()
