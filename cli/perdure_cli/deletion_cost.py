"""Tells Kubernetes how busy this worker's pod is, so that scaling in takes the idle ones."""

import asyncio
import logging
from collections.abc import Callable

log = logging.getLogger("perdure.worker")

_ANNOTATION = "controller.kubernetes.io/pod-deletion-cost"
_SAMPLES = 10
_SAMPLE_SECONDS = 0.3
_RETRY_SECONDS = 30


async def publish(namespace: str, pod: str, busy: Callable[[], int]) -> None:
    """Runs until cancelled. The cost is a logarithm of the tasks in hand, so that it seldom needs a write."""
    from perdure.definitions.kube import connect

    published = None
    while True:
        most = 0
        for _ in range(_SAMPLES):
            await asyncio.sleep(_SAMPLE_SECONDS)
            most = max(most, busy())
        cost = (most.bit_length() + 1) // 2
        if cost != published:
            try:
                async with connect(namespace) as cluster:
                    await cluster.send(
                        "PATCH", "pods", pod, body={"metadata": {"annotations": {_ANNOTATION: str(cost)}}}
                    )
                published = cost
            except Exception as error:
                log.warning("Cannot set the pod's deletion cost, so scaling in may take a busy pod: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)
