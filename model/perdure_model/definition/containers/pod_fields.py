"""Checks the fields of steps' pods against the Kubernetes client's models.

Only a new definition is checked, never a run's: the models change with the client's version, and a replay must not.
"""

import functools
import importlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

from perdure_model.definition.container_model import Container, JobAction, PodSettings
from perdure_model.definition.template import MAX_PATH_LENGTH, Problem, spelling_hint

# How the client writes the type of a list's items, or of a mapping's values.
_COLLECTION = re.compile(r"List\[(?P<item>.+)\]|Dict\[str, (?P<value>.+)\]")


def container_field_problems(
    defaults: PodSettings | None, actions: Iterable[tuple[str, Iterable[tuple[str, Any]]]]
) -> Iterator[Problem]:
    """`actions` has each step and each compensation of a definition, with its path."""
    yield from _settings_problems(defaults, "podDefaults")
    for path, action in actions:
        for kind, detail in action:
            if isinstance(detail, JobAction):
                yield from pod_field_problems(detail.template, f"{path}.{kind}.template")
            elif isinstance(detail, Container):
                yield from pod_field_problems(detail.resources, f"{path}.{kind}.resources", "V1ResourceRequirements")
                yield from _settings_problems(detail.pod, f"{path}.{kind}.pod")


def _settings_problems(settings: PodSettings | None, path: str) -> Iterator[Problem]:
    if settings:
        yield from pod_field_problems({"metadata": settings.metadata, "spec": settings.spec}, path)
        yield from pod_field_problems(settings.container, f"{path}.container", "V1Container")


def pod_field_problems(value: Any, path: str, type_name: str = "V1PodTemplateSpec") -> Iterator[Problem]:
    path = path[:MAX_PATH_LENGTH]
    # The API server checks what an expression gives.
    if value is None or (isinstance(value, str) and "${" in value):
        return
    collection = _COLLECTION.fullmatch(type_name)
    if collection and collection["item"]:
        if not isinstance(value, list):
            yield Problem(path, "must be a list")
            return
        for index, item in enumerate(value):
            yield from pod_field_problems(item, f"{path}[{index}]", collection["item"])
    elif collection or "V1" in type_name:
        if not isinstance(value, dict):
            yield Problem(path, "must be a mapping")
            return
        fields = dict.fromkeys(value, collection["value"]) if collection else _fields(type_name)
        for name, each in value.items():
            if name in fields:
                yield from pod_field_problems(each, f"{path}.{name}", fields[name])
            else:
                yield Problem(f"{path}.{name}"[:MAX_PATH_LENGTH], f"unknown field{spelling_hint(name, fields)}")
    elif type_name != "object" and isinstance(value, list | dict):
        yield Problem(path, "must be a single value")


@functools.cache
def _fields(type_name: str) -> dict[str, str]:
    """Each field's type, by its name in a manifest."""
    # The import takes most of a second, and only definitions with a pod need it.
    model = getattr(importlib.import_module("kubernetes.client"), type_name)
    return {model.attribute_map[attribute]: field_type for attribute, field_type in model.openapi_types.items()}
