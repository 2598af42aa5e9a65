"""Implements the activities of container steps, on what one worker's Jobs share: a connection, a watch and storage."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from perdure.activities import Activity
from perdure.activity_context import activity_info, heartbeat, release_slot
from perdure.artifacts.references import KEPT_FOLDER
from perdure.artifacts.run_storage import RunStorage
from perdure.client.client import Client
from perdure.definitions import kube
from perdure.definitions.containers import activities, jobs, pods, resources, secrets, volumes
from perdure.definitions.containers.activities import ORIGIN_HEADER
from perdure.definitions.containers.assembly import Extras, StorageFolder, assemble
from perdure.definitions.containers.job_logs import JobLogs
from perdure.definitions.containers.reaper import JobReaper
from perdure.definitions.containers.resources import Resource
from perdure.definitions.containers.settings import StepSettings
from perdure.definitions.containers.watch import JobWatch
from perdure.definitions.kube import Object
from perdure.failures import ApplicationError
from perdure.logs import log
from perdure_protocol.errors import FailedPrecondition

_FIRST_EXPIRY_SECONDS = 60
_EXPIRY_SECONDS = 3600


class ContainerRunner:
    def __init__(self, client: Client, task_queue: str, settings: StepSettings) -> None:
        self._client = client
        self._settings = settings
        self._connection = kube.SharedConnection(client.namespace)
        self._storage = RunStorage(client, settings.storage) if settings.storage else None
        self._watch = JobWatch(self._connection)
        self.logs = JobLogs(self._connection, self._storage)
        self._jobs = jobs.Jobs(self._watch, self.logs)
        self._reaper = JobReaper(client, task_queue, self._connection, self._jobs)
        self.activities: list[Activity[..., Any]] = [
            activities.create_job.implemented_by(self._create_job),
            activities.wait_for_job.implemented_by(self._wait_for_job),
            activities.stop_job.implemented_by(self._stop_job),
            activities.release_job.implemented_by(self._release_job),
            activities.stop_service.implemented_by(self._stop_service),
            activities.create_volume.implemented_by(self._create_volume),
            activities.remove_volume.implemented_by(self._remove_volume),
            activities.read_resource.implemented_by(self._read_resource),
            activities.list_resources.implemented_by(self._list_resources),
            activities.find_owner.implemented_by(self._find_owner),
            activities.change_resource.implemented_by(self._change_resource),
            activities.wait_for_resource.implemented_by(self._wait_for_resource),
        ]

    async def run(self) -> None:
        """Cleans up after runs that have ended, until it is cancelled."""
        await asyncio.gather(self._reaper.run(), self._expire())

    async def close(self) -> None:
        await self._watch.close()
        await self._connection.close()

    async def _expire(self) -> None:
        seconds = _FIRST_EXPIRY_SECONDS
        while self._storage:
            await asyncio.sleep(seconds)
            seconds = _EXPIRY_SECONDS
            try:
                await self._storage.delete_expired()
            except Exception as error:
                log.warning("Could not delete the artifacts and logs of runs that have expired: %r", error)

    async def _create_job(self, name: str, template: Object, seconds: int | None, asked: Object | None = None) -> str:
        extras = Extras(asked or {})
        metadata = await self._metadata(name, is_owned=extras.is_service)
        async with self._connection.connect() as api:
            await secrets.refuse_unreadable(api, template)
            for secret in extras.secrets():
                if await api.secret(secret) is None:
                    raise ApplicationError(f"There is no Secret {secret}.", type="SecretNotFound", non_retryable=True)
            if extras.result or extras.outputs:
                metadata["annotations"][pods.MAIN_ANNOTATION] = template["spec"]["containers"][0].get("name")
            if extras.result:
                metadata["annotations"][pods.FORMAT_ANNOTATION] = extras.result["format"]
            storage = await self._folder_for(name, extras) if extras.uses_storage else None
            return await self._jobs.create(api, metadata, assemble(template, extras, self._settings, storage), seconds)

    async def _folder_for(self, job: str, extras: Extras) -> StorageFolder:
        if not self._storage:
            message = "Artifacts need object storage. Set PERDURE_STORAGE on the worker."
            raise ApplicationError(message, type="NoStorage", non_retryable=True)
        try:
            store = await self._storage.store()
        except FailedPrecondition as error:
            raise ApplicationError(error.message, type="NoStorage", non_retryable=True) from None
        attempt = activity_info()
        await self._storage.hold({attempt.run_id, *extras.writers()}, attempt.workflow_id, attempt.run_id)
        folder = f"runs/{attempt.run_id}/artifacts"
        if store.directory:
            # The pod may run as any user.
            for written in (folder, KEPT_FOLDER):
                (store.directory / written).mkdir(parents=True, exist_ok=True)
                (store.directory / written).chmod(0o777)
        return StorageFolder(store.location, store.directory, f"{folder}/{job}")

    async def _metadata(self, name: str, is_owned: bool) -> Object:
        attempt = activity_info()
        if attempt.header.get(ORIGIN_HEADER, attempt.run_id) != attempt.run_id:
            raise jobs.inherited(name)
        labels = dict([pods.MANAGED_BY])
        if is_owned:
            run = await self._client.handle(attempt.workflow_id, run_id=attempt.run_id).describe()
            labels[pods.OWNER_LABEL] = run.raw.first_run_id
        annotations = {pods.WORKFLOW_ANNOTATION: attempt.workflow_id, pods.RUN_ANNOTATION: attempt.run_id}
        return {"name": name, "labels": labels, "annotations": annotations}

    async def _wait_for_job(self, name: str, uid: str) -> Any:
        release_slot()
        attempt = activity_info()
        try:
            async with self._connect_retrying_refusals() as api:
                origin = attempt.header.get(ORIGIN_HEADER)
                await self._jobs.refuse_inherited(api, name, origin, attempt.workflow_id, attempt.run_id)
                return await self._jobs.wait(api, name, uid, heartbeat)
        except asyncio.CancelledError:
            if attempt.stop_reason == "lost":
                await self._reaper.stop_if_run_has_closed(name, attempt.workflow_id, attempt.run_id)
            raise

    async def _stop_job(self, name: str) -> str:
        release_slot()
        async with self._connect_retrying_refusals() as api:
            return await self._jobs.stop(api, name, activity_info().workflow_id)

    async def _release_job(self, name: str, keep_seconds: int) -> None:
        async with self._connection.connect() as api:
            await self._jobs.release(api, name, keep_seconds)

    async def _stop_service(self, name: str) -> None:
        release_slot()
        async with self._connection.connect() as api:
            await self._jobs.stop(api, name, activity_info().workflow_id)

    async def _create_volume(self, name: str, claim: Object) -> None:
        metadata = await self._metadata(name, is_owned=True)
        async with self._connection.connect() as api:
            await volumes.create(api, metadata, claim)

    async def _remove_volume(self, name: str) -> None:
        async with self._connection.connect() as api:
            await volumes.remove(api, name, activity_info().workflow_id)

    async def _read_resource(self, manifest: Object) -> Any:
        async with self._connection.connect() as api:
            return await (await Resource.locate(api, manifest, self._settings.resources)).read()

    async def _list_resources(self, manifest: Object, selector: str) -> Any:
        async with self._connection.connect() as api:
            return await resources.select(api, manifest, selector, self._settings.resources)

    async def _find_owner(self) -> Object:
        attempt = activity_info()
        run = await self._client.handle(attempt.workflow_id, run_id=attempt.run_id).describe()
        async with self._connection.connect() as api:
            return await resources.owner_reference(api, run.raw.root_execution.workflow_id)

    async def _change_resource(
        self, action: str, manifest: Object, json_patch: list[Object] | None, owner: Object | None = None
    ) -> Any:
        async with self._connection.connect() as api:
            resource = await Resource.locate(api, manifest, self._settings.resources)
            if owner:
                resource.add_owner(owner, self._client.namespace)
            return await resource.change(action, json_patch, activity_info().idempotency_key)

    async def _wait_for_resource(self, manifest: Object, wait: Object | None) -> Any:
        release_slot()
        # Its watch holds a connection, which must not be one of the pool that all Jobs share.
        async with kube.connect(self._client.namespace) as api:
            return await (await Resource.locate(api, manifest, self._settings.resources)).wait(wait, heartbeat)

    @contextlib.asynccontextmanager
    async def _connect_retrying_refusals(self) -> AsyncIterator[kube.NamespacedKubeClient]:
        """Makes every refusal retryable. A pod may be running, and a missing permission says nothing of it."""
        try:
            async with self._connection.connect() as api:
                yield api
        except (kube.KubernetesError, kube.NoCluster) as error:
            error.non_retryable = False
            raise
