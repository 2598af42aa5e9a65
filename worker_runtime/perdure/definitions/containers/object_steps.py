"""The workflow's side of volume and resource steps."""

from collections.abc import Callable
from typing import Any

from perdure import context
from perdure.activities import Activity
from perdure.definitions.containers import activities
from perdure.definitions.containers.job_step import object_name, raise_if_inherited
from perdure.failures import ActivityError

Defer = Callable[[str, str], None]


def remove_with_group(defer: Defer, removal: Activity[..., Any], name: str) -> None:
    """Call it before the object is created, so that none is ever left without its removal."""
    defer(removal.name, name)
    context.upsert_memo({activities.OWNS_OBJECTS_MEMO: True})


async def run_volume_step(step: str, claim: dict[str, Any], origin_run_id: str, defer: Defer) -> str:
    name = object_name(step)
    remove_with_group(defer, activities.remove_volume, name)
    create = activities.create_volume.options(summary=step, header={activities.ORIGIN_HEADER: origin_run_id})
    try:
        await create(name, claim)
    except ActivityError as error:
        raise_if_inherited(error)
        raise
    return name


async def run_resource_step(step: str, request: dict[str, Any]) -> Any:
    """Each part is an activity of its own, so that a wait which another worker takes over changes nothing again."""
    action, manifest, wait = request["action"], request["manifest"], request["wait"]
    read, change, wait_for = (
        each.options(summary=step)
        for each in (activities.read_resource, activities.change_resource, activities.wait_for_resource)
    )
    if request["selector"] is not None:
        selected = await activities.list_resources.options(summary=step)(manifest, request["selector"])
        return selected if action == "get" else await _delete(selected, change, wait_for)
    waits = bool(wait["until"] or wait["condition"])
    if action == "get":
        return await (wait_for(manifest, wait) if waits else read(manifest))
    if action == "delete":
        found = await read(manifest)
        return await _delete([found] if found else [], change, wait_for)
    owner = [await activities.find_owner.options(summary=step)()] if request["owned"] else []
    found = await change(action, manifest, request["jsonPatch"], *owner)
    return await wait_for(_identity(found), wait) if waits else found


async def _delete(objects: list[dict[str, Any]], change: Activity[..., Any], wait_for: Activity[..., Any]) -> None:
    """The history has each object's uid by now, so a repeat cannot delete a later object of the same name."""
    for found in objects:
        await change("delete", _identity(found), None)
    for found in objects:
        await wait_for(_identity(found), None)


def _identity(found: dict[str, Any]) -> dict[str, Any]:
    metadata = {field: found["metadata"].get(field) for field in ("name", "namespace", "uid")}
    return {"apiVersion": found["apiVersion"], "kind": found["kind"], "metadata": metadata}
