"""Checks and compiles a resource step, and evaluates what it waits for."""

from typing import Any

from perdure_model.definition.container_model import ResourceAction
from perdure_model.definition.expression.meter import CostMeter, ExpressionError
from perdure_model.definition.revision import Revision
from perdure_model.definition.template import CompileContext, TemplateCompiler, Value


def resource_arguments(resource: ResourceAction, path: str, compiler: TemplateCompiler) -> dict[str, Any]:
    _check_manifest(resource, f"{path}.manifest", compiler)
    if resource.json_patch and resource.action != "patch":
        compiler.report(f"{path}.jsonPatch", "goes with action: patch")
    if resource.owned and resource.action not in ("create", "apply"):
        compiler.report(f"{path}.owned", "goes with action: create or apply")
    if resource.selector is not None:
        _check_selector(resource, f"{path}.selector", compiler)
    if resource.fail_when and not (resource.until or resource.condition):
        compiler.report(f"{path}.failWhen", "goes with until or condition")
    if resource.action == "delete" and (resource.until or resource.condition):
        compiler.report(path, "a delete waits until the object has gone, and takes no until or condition")
    # The activity that watches the object evaluates these, so they travel as text.
    tests = {"until": resource.until, "failWhen": resource.fail_when}
    for field, text in tests.items():
        if text is not None:
            context = CompileContext(revision=compiler.revision)
            if not isinstance(_compiler(context).value(text, f"{path}.{field}"), Value):
                compiler.report(f"{path}.{field}", "must be one expression, as in ${object.status.phase == 'Bound'}")
            for problem in context.problems:
                compiler.report(*problem)
            compiler.size += len(text)
    return {
        "action": resource.action,
        "manifest": compiler.value(resource.manifest, f"{path}.manifest"),
        "selector": compiler.text(resource.selector, f"{path}.selector"),
        "owned": resource.owned,
        "jsonPatch": compiler.value(resource.json_patch, f"{path}.jsonPatch"),
        "wait": {
            **tests,
            "condition": compiler.text(resource.condition, f"{path}.condition"),
            "revision": int(compiler.revision),
        },
    }


def holds(text: str, found: dict[str, Any], revision: int) -> bool:
    """Evaluates `until` or `failWhen` on an object. Raises ExpressionError, as it does for a field not yet set."""
    expression = _compiler(CompileContext(revision=Revision(revision))).value(text, "")
    value = expression.expression.root.evaluate({"object": found}, CostMeter())
    if not isinstance(value, bool):
        raise ExpressionError("it gave neither true nor false")
    return value


def _compiler(context: CompileContext) -> TemplateCompiler:
    return TemplateCompiler(context, lambda read: None if read[0] == "object" else "the only variable here is object")


def _check_selector(resource: ResourceAction, path: str, compiler: TemplateCompiler) -> None:
    metadata = resource.manifest.get("metadata")
    if resource.action not in ("get", "delete") or resource.until or resource.condition:
        compiler.report(path, "goes with action: get or delete, and with no until or condition")
    elif isinstance(metadata, dict) and metadata.get("name"):
        compiler.report(path, "takes the place of metadata.name; keep one")
    elif not resource.selector:
        compiler.report(path, "is empty, so it would match every object")


def _check_manifest(resource: ResourceAction, path: str, compiler: TemplateCompiler) -> None:
    manifest = resource.manifest
    for field in ("apiVersion", "kind"):
        if not isinstance(manifest.get(field), str):
            compiler.report(f"{path}.{field}", "is required")
    metadata = manifest.get("metadata")
    if resource.selector is not None or (isinstance(metadata, str) and "${" in metadata):
        return
    names = ("name", "generateName") if resource.action == "create" else ("name",)
    if not isinstance(metadata, dict) or not any(metadata.get(name) for name in names):
        compiler.report(f"{path}.metadata", f"needs {' or '.join(names)}")
