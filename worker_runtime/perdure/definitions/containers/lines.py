"""Splits a stream of chunks into lines of any length."""

from collections.abc import AsyncIterable, AsyncIterator


async def lines_of(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """Each line keeps its line break. Only the last may lack one."""
    pending = bytearray()
    async for chunk in chunks:
        *whole, rest = chunk.split(b"\n")
        for line in whole:
            yield bytes(pending) + line + b"\n"
            pending.clear()
        pending += rest
    if pending:
        yield bytes(pending)
