"""Restores the nulls that `kubectl apply` drops from an input schema, where `default: null` has a meaning."""

import json
from typing import Any

# The keys that lead from a resource, or a list of them, to its input schema.
_KEYS_TO_SCHEMA = ("items", "spec", "template", "definition", "templates")
# The keywords whose values are data.
_DATA_KEYWORDS = ("default", "const", "enum")


def as_applied(written: Any) -> Any:
    """A resource as the operator sees it after `kubectl apply`."""
    return _with_schema_nulls(_as_stored(written), written)


def with_applied_nulls(stored: dict[str, Any], last_applied: str) -> Any:
    """Restores a schema's nulls from kubectl's last-applied-configuration annotation, which keeps them."""
    if '"inputSchema"' not in last_applied:
        return stored
    try:
        return _with_schema_nulls(stored, json.loads(last_applied))
    except (ValueError, RecursionError):
        # Anyone who may edit the resource can put anything in the annotation.
        return stored


def _as_stored(value: Any) -> Any:
    """Drops nulls as kubectl does, and sorts keys as the API server does."""
    if isinstance(value, dict):
        return {key: _as_stored(value[key]) for key in sorted(value) if value[key] is not None}
    return [_as_stored(item) for item in value] if isinstance(value, list) else value


def _with_schema_nulls(stored: Any, written: Any) -> Any:
    if _are_parallel_lists(stored, written):
        return list(map(_with_schema_nulls, stored, written))
    if not isinstance(stored, dict) or not isinstance(written, dict):
        return stored
    restored = {key: _with_schema_nulls(stored[key], written.get(key)) for key in _KEYS_TO_SCHEMA if key in stored}
    if "inputSchema" in stored:
        restored["inputSchema"] = _with_data_nulls(stored["inputSchema"], written.get("inputSchema"), in_data=False)
    return stored | restored


def _with_data_nulls(stored: Any, written: Any, in_data: bool) -> Any:
    if _are_parallel_lists(stored, written):
        return [_with_data_nulls(item, original, in_data) for item, original in zip(stored, written, strict=True)]
    if not isinstance(stored, dict) or not isinstance(written, dict):
        return stored
    restored = {}
    for key in sorted(stored.keys() | written.keys()):
        is_data = in_data or key in _DATA_KEYWORDS
        if key in stored:
            restored[key] = _with_data_nulls(stored[key], written.get(key), is_data)
        elif is_data and written[key] is None:
            restored[key] = None
    return restored


def _are_parallel_lists(first: Any, second: Any) -> bool:
    return isinstance(first, list) and isinstance(second, list) and len(first) == len(second)
