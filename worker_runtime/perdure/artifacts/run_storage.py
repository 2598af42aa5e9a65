"""Where a namespace's runs keep their objects, and when those are deleted.

Under the storage's location, each namespace has a folder, named after its id so that two installs never share one:

    runs/RUN/...           what the run RUN wrote
    holds/RUN/FIRST_RUN    the chain of runs that began with FIRST_RUN needs what RUN wrote
    kept/KEY               what a step copied to storage://KEY, which never expires

A hold is written before the objects that it covers. A run's folder is deleted once all its holders have expired.
"""

import json
from collections.abc import Iterable
from itertools import groupby

from temporalio.api.errordetails.v1 import NotFoundFailure
from temporalio.api.workflow.v1 import WorkflowExecutionInfo

from perdure.client.client import Client
from perdure.storage import find_namespace_id, open_folder
from perdure_protocol.errors import NotFound
from perdure_protocol.object_store import ObjectStore


class RunStorage:
    def __init__(self, client: Client, location: str) -> None:
        self._client = client
        self._location = location
        self._store: ObjectStore | None = None

    async def store(self) -> ObjectStore:
        """The namespace's folder."""
        if self._store is None:
            namespace_id = await find_namespace_id(self._client.connection, self._client.namespace)
            self._store = await open_folder(self._location, namespace_id)
        return self._store

    async def hold(self, writers: Iterable[str], workflow_id: str, run_id: str) -> None:
        """Keeps what those runs wrote for as long as this run's chain exists, or that of its topmost parent."""
        store = await self.store()
        holders = [await self._describe(workflow_id, run_id)]
        if holders[0] and (root := holders[0].root_execution).workflow_id != workflow_id:
            holders.append(await self._describe(root.workflow_id, root.run_id))
        if not holders[0]:
            raise NotFound(f"The run {run_id} of {workflow_id} no longer exists.")
        for writer in writers:
            for holder in filter(None, holders):
                content = json.dumps([holder.execution.workflow_id, holder.execution.run_id]).encode()
                await store.put(f"holds/{writer}/{holder.first_run_id}", content)

    async def first_run_id(self, workflow_id: str, run_id: str) -> str:
        """It is the same for a whole chain, resets included. Raises NotFound."""
        return (await self._client.handle(workflow_id, run_id=run_id).describe()).raw.first_run_id

    async def delete_expired(self) -> None:
        store = await self.store()
        for writer, names in groupby(await store.names("holds"), lambda name: name.split("/")[1]):
            holds = list(names)
            for hold in holds:
                if await self._is_in_force(store, hold):
                    break
            else:
                await store.delete_folder(f"runs/{writer}")
                await store.delete(holds)

    async def _is_in_force(self, store: ObjectStore, hold: str) -> bool:
        if (content := await store.get(hold)) is None:
            return False
        workflow_id, run_id = json.loads(content)
        if await self._describe(workflow_id, run_id):
            return True
        # A chain that continues as new outlives its first runs.
        latest = await self._describe(workflow_id, "")
        return latest is not None and latest.first_run_id == hold.rpartition("/")[2]

    async def _describe(self, workflow_id: str, run_id: str) -> WorkflowExecutionInfo | None:
        try:
            return (await self._client.handle(workflow_id, run_id=run_id).describe()).raw
        except NotFound as error:
            # Anything else that is not found, such as the namespace, says nothing of the run.
            if error.detail(NotFoundFailure) is None:
                raise
            return None
