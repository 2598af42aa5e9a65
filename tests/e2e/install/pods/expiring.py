"""Runs a worker and a workflow across the expiry of their first token."""

import asyncio
import json
import os
import time
from pathlib import Path

from workflows import connect, double, times_eight

import perdure
from perdure_protocol.errors import Unauthenticated


async def main():
    tokens = json.loads(os.environ["TOKENS"])
    expires_at, first = next(each for each in tokens if each[0] > time.time() + 15)
    file = Path(os.environ["PERDURE_TOKEN_FILE"])
    file.write_text(first)
    async with await connect() as client:
        starting = asyncio.ensure_future(client.start(times_eight, 1, expires_at - time.time() + 1, task_queue="own"))
        await asyncio.wait([starting], timeout=5)
        file.write_text(tokens[-1][1])
        async with perdure.Worker(client, task_queue="own", workflows=[times_eight], activities=[double]):
            print(await (await starting).result())
    file.write_text(first)
    try:
        await connect()
    except Unauthenticated as error:
        print(error)


asyncio.run(main())
