"""A Job's log, with its Secrets masked: its end for a failure, a copy for the storage, and pages for people.

The copy has the same form as the kubelet's log with timestamps, so a reader can go on in one where the other ended.
"""

import asyncio
import contextlib
import re
from collections import deque
from collections.abc import AsyncIterator

from temporalio.api.common.v1 import WorkflowExecution

from perdure.artifacts.run_storage import RunStorage
from perdure.definitions.containers import pods, secrets
from perdure.definitions.containers.lines import lines_of
from perdure.definitions.kube import KubernetesError, NamespacedKubeClient, Object, SharedConnection
from perdure.definitions.masking import SecretMasker
from perdure.logs import log
from perdure_model.presentation.step_logs import LogCursor, LogPage, LogRequest

_TAIL_LINES = 20
_TAIL_CHARACTERS = 2000
_TAIL_BYTES = 256 << 10
# In JSON a byte may take six, and a page must fit in a payload.
_PAGE_BYTES = 256 << 10
_LINE_BYTES = 64 << 10
_SAVES_AT_ONCE = 8
_UNMASKABLE = "a Secret that it names is missing, so its value cannot be masked"
_FRACTION = re.compile(rb"\.[0-9]+")


async def failure_tail(api: NamespacedKubeClient, job: Object, found: list[Object], mask: SecretMasker) -> str:
    if not found:
        return ""
    pod, container = found[0]["metadata"]["name"], pods.ending(found[0], pods.main_container(job)).container
    try:
        if not await secrets.add_to_mask(api, job, mask, container):
            return f"\nIts log is left out: {_UNMASKABLE}."
        text = await api.send(
            "GET", "pods", pod, "log", container=container, tailLines=_TAIL_LINES, limitBytes=_TAIL_BYTES
        )
    except KubernetesError as error:
        return f"\nIts log could not be read. {error.message}"
    if len(text) >= _TAIL_BYTES:
        # The cut may have gone through a Secret.
        text = text.rpartition(b"\n")[0]
    tail = mask.text(text.decode(errors="replace")).rstrip()[-_TAIL_CHARACTERS:]
    return f"\nThe end of its log:\n{tail}" if tail else ""


class JobLogs:
    def __init__(self, connection: SharedConnection, storage: RunStorage | None) -> None:
        self._connection = connection
        self._storage = storage
        self._saving = asyncio.Semaphore(_SAVES_AT_ONCE)

    async def save(self, api: NamespacedKubeClient, job: Object, found: list[Object], mask: SecretMasker) -> None:
        """Copies the logs of the step's own containers to the storage. A step does not fail for want of that."""
        if not self._storage or not found:
            return
        name, run_id = job["metadata"]["name"], pods.annotation(job, pods.RUN_ANNOTATION) or ""
        workflow_id = pods.annotation(job, pods.WORKFLOW_ANNOTATION) or ""
        try:
            async with self._saving:
                if not await secrets.add_to_mask(api, job, mask):
                    return
                first_run_id = await self._storage.first_run_id(workflow_id, run_id)
                await self._storage.hold([first_run_id], workflow_id, run_id)
                store = await self._storage.store()
                for container in _own_containers(job):
                    if _has_started(state := pods.container_state(found[0], container)):
                        key = _key(first_run_id, name, None if container == pods.main_container(job) else container)
                        await store.put(key, _pod_lines(api, found[0], container, mask, "terminated" in state))
        except Exception as error:
            log.warning("Could not save the log of the Job %s: %r", name, error)

    async def answer(self, execution: WorkflowExecution, argument: object) -> Object:
        """The query behind `perdure logs` and the page."""
        request = LogRequest.model_validate(argument)
        page = await self._saved_page(execution, request) or await self._live_page(execution, request)
        return page.to_manifest()

    async def _saved_page(self, execution: WorkflowExecution, request: LogRequest) -> LogPage | None:
        if not self._storage:
            return None
        first_run_id = await self._storage.first_run_id(execution.workflow_id, execution.run_id)
        store, key = await self._storage.store(), _key(first_run_id, request.job, request.container)
        try:
            lines = lines_of(store.stream(key, request.after.offset))
            return await read_page(lines, request, is_saved=True, has_ended=True)
        except FileNotFoundError:
            return None

    async def _live_page(self, execution: WorkflowExecution, request: LogRequest) -> LogPage:
        async with self._connection.connect() as api:
            job = await api.get("jobs", request.job)
            if job and pods.annotation(job, pods.WORKFLOW_ANNOTATION) != execution.workflow_id:
                return LogPage(note="The Job is that of the workflow which this one is a rerun of.")
            found = await pods.of_job(api, request.job) if job else []
            has_ended = not job or bool(pods.terminal_condition(job))
            if not found and has_ended:
                advice = "" if self._storage else " To keep logs, set PERDURE_STORAGE on the worker."
                return LogPage(note=f"The pod has gone, and its log was not kept.{advice}")
            container = request.container or pods.main_container(job)
            if container not in (known := _own_containers(job)):
                return LogPage(note=f"The Job has no container {container}. It has {', '.join(known)}.")
            state = pods.container_state(found[0], container) if found else {}
            if not _has_started(state):
                note = "The container never started." if has_ended else "The container has not started yet."
                return LogPage(note=note, next=None if has_ended else request.after)
            mask = SecretMasker()
            if not await secrets.add_to_mask(api, job, mask):
                return LogPage(note=f"The log is left out: {_UNMASKABLE}.")
            query: dict[str, str | int] = {"sinceTime": request.after.second} if request.after.second else {}
            query |= {"tailLines": request.tail} if request.tail else {}
            has_ended = "terminated" in state
            lines = _pod_lines(api, found[0], container, mask, has_ended, **query)
            return await read_page(lines, request, is_saved=False, has_ended=has_ended)


async def read_page(lines: AsyncIterator[bytes], request: LogRequest, *, is_saved: bool, has_ended: bool) -> LogPage:
    """`lines` begin at the cursor's offset if it has one, and otherwise no later than its second."""
    after = request.after
    second, count, offset = after.second.encode(), after.lines, after.offset
    first_second, to_skip = second, 0 if offset else count
    texts: deque[bytes] = deque(maxlen=request.tail)
    size, is_full = 0, False
    async with contextlib.aclosing(lines):  # type: ignore[type-var]
        async for line in lines:
            if is_full := size >= _PAGE_BYTES and not request.tail:
                break
            offset += len(line)
            stamp, _, text = line.removesuffix(b"\n").partition(b" ")
            stamp = _FRACTION.sub(b"", stamp)
            if stamp < first_second:
                continue
            if to_skip:
                to_skip -= 1
                continue
            second, count = (stamp, 1) if stamp > second else (second, count + (stamp == second))
            texts.append(text if len(text) <= _LINE_BYTES else text[:_LINE_BYTES] + b"...")
            size += len(texts[-1]) + 1
    text_of_page = b"".join(each + b"\n" for each in texts)[-_PAGE_BYTES - _LINE_BYTES - 4 :].decode(errors="replace")
    cursor = LogCursor(second=second.decode(), lines=count, offset=offset if is_saved else 0)
    return LogPage(text=text_of_page, next=None if has_ended and not is_full else cursor, full=is_full)


async def _pod_lines(
    api: NamespacedKubeClient, pod: Object, container: str, mask: SecretMasker, has_ended: bool, **query: str | int
) -> AsyncIterator[bytes]:
    query |= {"container": container, "timestamps": "true"}
    async with api.stream("pods", pod["metadata"]["name"], "log", accept="*/*", **query) as chunks:
        async for line in lines_of(chunks):
            # A line that is still being written may end in half a Secret.
            if has_ended or line.endswith(b"\n"):
                stamp, _, text = line.removesuffix(b"\n").partition(b" ")
                yield b"%s %s\n" % (stamp, mask.text(text.decode(errors="replace")).encode())


def _key(first_run_id: str, job: str, container: str | None) -> str:
    """Logs lie under the chain's first run, since a reset copies the earlier run's Jobs into a new run's history.

    The main container's has no name, since a reader cannot learn it once the Job has gone.
    """
    return f"runs/{first_run_id}/logs/{job}{f'.{container}' if container else ''}"


def _own_containers(job: Object) -> list[str]:
    spec = job["spec"]["template"]["spec"]
    names = [each["name"] for each in (*spec.get("initContainers", []), *spec["containers"])]
    return [name for name in names if not name.startswith(pods.HELPER_PREFIX)]


def _has_started(state: Object) -> bool:
    return "running" in state or "terminated" in state
