"""Sets the worker pod's deletion cost from its load, so that scaling in removes idle pods first."""

import asyncio
import logging
from collections.abc import Callable

log = logging.getLogger("perdure.worker")

_ANNOTATION = "controller.kubernetes.io/pod-deletion-cost"
_SAMPLES = 10
_SAMPLE_SECONDS = 0.3
_RETRY_SECONDS = 30


async def publish(namespace: str, pod: str, busy: Callable[[], int]) -> None:
    """Runs until cancelled. The cost is logarithmic in the number of running tasks, so it seldom changes."""
    from perdure.definitions.kube import connect

    published = None
    while True:
        peak = 0
        for _ in range(_SAMPLES):
            await asyncio.sleep(_SAMPLE_SECONDS)
            peak = max(peak, busy())
        cost = (peak.bit_length() + 1) // 2
        if cost != published:
            patch = {"metadata": {"annotations": {_ANNOTATION: str(cost)}}}
            try:
                async with connect(namespace) as cluster:
                    await cluster.send("PATCH", "pods", pod, body=patch)
                published = cost
            except Exception as error:
                log.warning("Cannot set the pod's deletion cost, so scaling in may take a busy pod: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)
