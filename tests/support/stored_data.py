"""Searches whatever a store, a database or a log holds, in any of the forms that they keep bytes in."""

import base64
import contextlib
import re
from pathlib import Path

import zstandard

from perdure_controller.storage.values import DICTIONARY
from tests.support.postgres import execute

# As PostgreSQL prints bytes.
_HEX = re.compile(rb"\\x((?:[0-9a-f]{2})+)")


def reveals(data, text):
    """Whether the text is there as it is or in base64, also inside hexadecimal and inside Zstandard frames."""
    layers = [data, *(bytes.fromhex(digits.decode()) for digits in _HEX.findall(data))]
    layers += [frame for layer in layers for frame in _frames(layer)]
    return any(form in layer for form in _forms(text.encode()) for layer in layers)


def _forms(text):
    """Base64 depends on where the text begins, modulo three. The characters at its ends depend on its neighbours."""
    return [text, *(base64.b64encode(bytes(shift) + text)[4:-4] for shift in range(3))]


def _frames(data):
    for start in re.finditer(re.escape(zstandard.FRAME_HEADER), data):
        # Random bytes can look like the start of a frame.
        with contextlib.suppress(zstandard.ZstdError):
            yield zstandard.ZstdDecompressor(DICTIONARY).decompressobj().decompress(memoryview(data)[start.start() :])


def files_in(directory):
    """Without the zeros with which a write-ahead log is filled in advance."""
    return b"".join(path.read_bytes().rstrip(b"\0") for path in Path(directory).rglob("*") if path.is_file())


async def rows_of(url):
    """Every value in every table. In its files, PostgreSQL splits and compresses large values in its own way."""
    tables = await execute(url, "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()")
    rows = [row for (table,) in tables for row in await execute(url, f"SELECT {table}::text FROM {table}")]
    return "\n".join(text for (text,) in rows).encode()
