"""Tells waiting steps when to look at their objects again, so that none of them polls.

A watch only wakes a step, which then reads what it needs. So no step depends on the order of events, or on seeing each.
"""

import asyncio
import contextlib
import json
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterator
from http import HTTPStatus

from perdure.definitions.containers.lines import lines_of
from perdure.definitions.containers.pods import JOB_NAME_LABEL, MANAGED_BY
from perdure.definitions.kube import STREAM_SECONDS, KubernetesError, NamespacedKubeClient, Object, SharedConnection
from perdure.logs import log
from perdure_protocol.util.background import Background
from perdure_protocol.util.backoff import Backoff

_METADATA_ONLY = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json"


async def changes(api: NamespacedKubeClient, resource: str, **selectors: str) -> AsyncGenerator[Object | None, None]:
    """The metadata of each object that changes. None means that any may have: at first, and after a gap."""
    version = ""
    while True:
        if is_new := not version:
            # A watch that names no version must first send every object, and some servers refuse that.
            listed = json.loads(await api.send("GET", resource, limit=1, **selectors))
            version = listed["metadata"]["resourceVersion"]
        query: dict[str, str | int] = {"watch": "true", "allowWatchBookmarks": "true", "resourceVersion": version}
        query |= {"timeoutSeconds": STREAM_SECONDS * 2 // 3, **selectors}
        async with api.stream(resource, accept=_METADATA_ONLY, **query) as chunks:
            if is_new:
                yield None
            async for line in lines_of(chunks):
                event = json.loads(line)
                if event["type"] == "ERROR":
                    if event["object"]["code"] != HTTPStatus.GONE:
                        raise KubernetesError(event["object"]["code"], event["object"]["message"])
                    version = ""
                    break
                version = event["object"]["metadata"]["resourceVersion"]
                if event["type"] != "BOOKMARK":
                    yield event["object"]["metadata"]
        # A server that ends each watch at once must not be asked in a tight loop.
        await asyncio.sleep(0.2)


class JobWatch:
    """Two watches, of Jobs and of their pods, serve all the Jobs that a worker follows. The first Job opens them."""

    def __init__(self, connection: SharedConnection) -> None:
        self._connection = connection
        self._background = Background()
        self._followers: defaultdict[str, list[asyncio.Event]] = defaultdict(list)
        # For each watch, whether it has had its first answer, and how Kubernetes refused it, if it last did.
        self._answered: dict[str, asyncio.Event] = {}
        self._refusals: dict[str, KubernetesError] = {}

    def __len__(self) -> int:
        return len(self._followers)

    async def check(self) -> None:
        """Raises if the worker may not watch."""
        if not self._answered:
            self._open("jobs", "=".join(MANAGED_BY), lambda job: job["name"])
            self._open("pods", JOB_NAME_LABEL, lambda pod: pod.get("labels", {}).get(JOB_NAME_LABEL, ""))
        for answered in self._answered.values():
            await answered.wait()
        for refusal in self._refusals.values():
            raise KubernetesError(refusal.status, refusal.reason)

    @contextlib.contextmanager
    def following(self, name: str) -> Iterator[asyncio.Event]:
        """Gives an event that is set whenever the Job or its pod may have changed. Call `check` before each look."""
        changed = asyncio.Event()
        self._followers[name].append(changed)
        try:
            yield changed
        finally:
            self._followers[name].remove(changed)
            if not self._followers[name]:
                del self._followers[name]

    async def close(self) -> None:
        await self._background.close()

    def _open(self, resource: str, selector: str, job_name_of: Callable[[Object], str]) -> None:
        self._answered[resource] = asyncio.Event()
        self._background.spawn(self._watch(resource, selector, job_name_of))

    async def _watch(self, resource: str, selector: str, job_name_of: Callable[[Object], str]) -> None:
        backoff = Backoff(0.2, 10)
        while True:
            try:
                async with self._connection.connect() as api:
                    async for metadata in changes(api, resource, labelSelector=selector):
                        # A watch that fails as soon as it opens must not have every Job read again and again.
                        if metadata is not None:
                            backoff.reset()
                        self._refusals.pop(resource, None)
                        self._answered[resource].set()
                        self._wake(None if metadata is None else job_name_of(metadata))
            except Exception as error:
                if isinstance(error, KubernetesError) and error.non_retryable:
                    self._refusals[resource] = error
                    self._answered[resource].set()
                    self._wake(None)
                else:
                    log.warning("The watch of %s failed, and will be opened again: %r", resource, error)
            await backoff.sleep()

    def _wake(self, name: str | None) -> None:
        for followers in self._followers.values() if name is None else [self._followers.get(name, [])]:
            for changed in followers:
                changed.set()
