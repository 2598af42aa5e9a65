"""The activity that an http step runs in."""

import asyncio
import importlib
from typing import Any

from perdure.activities import activity
from perdure.activity_context import activity_info


@activity(name="perdure.http")
async def send_request(request: dict[str, Any]) -> Any:
    # Most workers never need aiohttp, which is slow to import.
    http = await asyncio.to_thread(importlib.import_module, "perdure.definitions.http")
    attempt = activity_info()
    secrets = await http.read_secrets(request, attempt.namespace)
    return await http.exchange(request, secrets, attempt.idempotency_key)
