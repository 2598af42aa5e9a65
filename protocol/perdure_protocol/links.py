"""Links between a Nexus operation and the events that it causes, as messages and as the URLs that handlers see."""

import re
from collections.abc import Iterable
from urllib.parse import parse_qsl, quote, unquote, urlencode

from temporalio.api.common.v1 import Link
from temporalio.api.enums.v1 import EventType
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.nexus.v1 import Link as UrlLink

_MAX_LINKS = 10
_MAX_URL_LENGTH = 8000
_EVENT_URL = re.compile(r"temporal:///namespaces/([^/]+)/workflows/([^/]+)/([^/]+)/history\?(.*)")


def _short_name(event_type: str) -> str:
    return event_type.removeprefix("EVENT_TYPE_").title().replace("_", "")


# SDKs write either EVENT_TYPE_TIMER_FIRED or TimerFired.
_EVENT_TYPES = {spelling: number for name, number in EventType.items() for spelling in (name, _short_name(name))}


def event_link(
    namespace: str, workflow_id: str, run_id: str, event_type: EventType.ValueType, event: int | str
) -> Link:
    """`event` is the event's id or, since a buffered event has none yet, the id of the request that caused it."""
    link = Link.WorkflowEvent(namespace=namespace, workflow_id=workflow_id, run_id=run_id)
    if isinstance(event, int):
        link.event_ref.event_id, link.event_ref.event_type = event, event_type
    else:
        link.request_id_ref.request_id, link.request_id_ref.event_type = event, event_type
    return Link(workflow_event=link)


def backing_workflow(started: HistoryEvent) -> Link.WorkflowEvent | None:
    """The workflow that backs a started Nexus operation. A handler's last link is to that one."""
    linked = (link.workflow_event for link in reversed(started.links) if link.workflow_event.workflow_id)
    return next(linked, None)


def to_url(link: Link) -> UrlLink:
    """For a link to an event by its id, or to a standalone operation."""
    if link.HasField("nexus_operation"):
        operation = link.nexus_operation
        url = _url("namespaces", operation.namespace, "nexus-operations", operation.operation_id, operation.run_id)
        return UrlLink(url=f"{url}/details", type=operation.DESCRIPTOR.full_name)
    event = link.workflow_event
    url = _url("namespaces", event.namespace, "workflows", event.workflow_id, event.run_id)
    query = {
        "eventID": event.event_ref.event_id,
        "eventType": _short_name(EventType.Name(event.event_ref.event_type)),
        "referenceType": "EventReference",
    }
    return UrlLink(url=f"{url}/history?{urlencode(query)}", type=event.DESCRIPTOR.full_name)


def from_urls(links: Iterable[UrlLink]) -> list[Link]:
    """Keeps the first few links to events. A link only helps people, so one that cannot be read is left out."""
    return [link for each in links if (link := _from_url(each.url))][:_MAX_LINKS]


def _from_url(url: str) -> Link | None:
    found = _EVENT_URL.fullmatch(url) if len(url) <= _MAX_URL_LENGTH else None
    if found is None:
        return None
    namespace, workflow_id, run_id = map(unquote, found.groups()[:3])
    query = dict(parse_qsl(found[4]))
    try:
        by_request = query["referenceType"] == "RequestIdReference"
        event = query.get("requestID", "") if by_request else int(query.get("eventID", 0))
        return event_link(namespace, workflow_id, run_id, _EVENT_TYPES[query["eventType"]], event)
    except (KeyError, ValueError):
        return None


def _url(*segments: str) -> str:
    return "temporal:///" + "/".join(quote(segment, safe="") for segment in segments)
