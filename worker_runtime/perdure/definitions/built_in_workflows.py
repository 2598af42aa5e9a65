"""The workflows that a definition's steps start for themselves, which every worker serves."""

from typing import Any

from perdure.definitions.cache import ENTRY_TYPE, cache_entry
from perdure.definitions.locks import hold_lock
from perdure.workflows import Workflow
from perdure_protocol.locks import HOLDER_TYPE_PREFIX


def built_in_workflow(workflow_type: str) -> Workflow[..., Any] | None:
    if workflow_type.startswith(HOLDER_TYPE_PREFIX):
        return hold_lock
    return cache_entry if workflow_type == ENTRY_TYPE else None
