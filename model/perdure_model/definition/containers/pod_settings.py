"""Merges a definition's podDefaults, and a step's own pod settings, into a pod template."""

from typing import Any

from perdure_model.definition.container_model import PodSettings
from perdure_model.definition.containers.pod_template import container_template, with_containers_compiled
from perdure_model.definition.template import TemplateCompiler

# As in a strategic merge patch, the items of these lists are told apart by a field other than their name.
_MERGE_KEYS = {"volumeMounts": "mountPath", "volumeDevices": "devicePath", "ports": "containerPort"}


def settings_template(settings: PodSettings | None, path: str, compiler: TemplateCompiler) -> dict[str, Any]:
    settings = settings or PodSettings()
    spec = dict(settings.spec or {})
    if spec.pop("containers", None) is not None:
        advice = "use container for its fields, and initContainers with restartPolicy: Always for a sidecar"
        compiler.report(f"{path}.spec.containers", f"cannot be set here; {advice}")
    for field in ("name", "command", "args"):
        if field in (settings.container or {}):
            compiler.report(f"{path}.container.{field}", "cannot be set here")
    return {
        "metadata": compiler.value(settings.metadata or {}, f"{path}.metadata"),
        "spec": compiler.value(with_containers_compiled(spec, f"{path}.spec", compiler), f"{path}.spec"),
        "container": container_template(settings.container or {}, f"{path}.container", compiler),
    }


def with_defaults(template: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """The defaults of a container apply to each, init containers included."""
    pod: dict[str, Any] = merge({"metadata": defaults["metadata"], "spec": defaults["spec"]}, template)
    spec = dict(pod["spec"])
    for field in ("containers", "initContainers"):
        if field in spec:
            spec[field] = [merge(defaults["container"], each) for each in spec[field]]
    return pod | {"spec": spec}


def merge(base: Any, override: Any, field: str = "") -> Any:
    """Changes neither argument."""
    if isinstance(base, dict) and isinstance(override, dict):
        return base | {key: merge(base.get(key), value, key) for key, value in override.items()}
    key = _MERGE_KEYS.get(field, "name")
    if not (_is_keyed(base, key) and _is_keyed(override, key)):
        return override
    # An item is replaced whole, since the two sources of one variable or volume exclude each other.
    replaced = {item[key] for item in override}
    return [*(item for item in base if item[key] not in replaced), *override]


def _is_keyed(items: Any, key: str) -> bool:
    return isinstance(items, list) and all(
        isinstance(item, dict) and isinstance(item.get(key), str | int) for item in items
    )
