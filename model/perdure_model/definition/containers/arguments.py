"""Compiles job, script, service and volume steps. The first three all become a pod template and its extras."""

import re
from typing import Any

from perdure_model.definition.container_model import (
    KEEP_SECONDS,
    Container,
    JobAction,
    JobOptions,
    ScriptAction,
    ServiceAction,
    VolumeAction,
)
from perdure_model.definition.containers import artifacts
from perdure_model.definition.containers.pod_settings import merge, settings_template, with_defaults
from perdure_model.definition.containers.pod_template import container_template, pod_template, unexpanded_word
from perdure_model.definition.template import Converted, Nested, TemplateCompiler, Value, secret_in

MAIN_CONTAINER = "main"
STDOUT = "stdout"
# A source and the other texts travel in the pod's annotations, which Kubernetes limits to 256 KiB.
MAX_TEXT_BYTES = 200 << 10
MAX_DEFAULTS_BYTES = 16 << 10

_SOURCE_PATH = f"{artifacts.RESERVED_DIRECTORY}/script"
_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")
_QUANTITY = re.compile(r"[0-9]+(\.[0-9]+)?([KMGTPE]i|[kMGTPE])?")
_EXPRESSION_IN_SOURCE = re.compile(r"\$\{\s*(input|steps|item|run|secrets|configMaps)\.[A-Za-z]")
_NOT_FOR_INIT_CONTAINERS = ("livenessProbe", "readinessProbe", "startupProbe", "lifecycle")


def pod_arguments(
    action: JobAction | ScriptAction | ServiceAction, path: str, compiler: TemplateCompiler
) -> dict[str, Any]:
    """`extras` is what the worker adds to the pod when it creates the Job."""
    inputs = artifacts.inputs_template(action.inputs or [], f"{path}.inputs", compiler)
    extras: dict[str, Any] = {"inputs": inputs, "mounts": _mounts(action.mounts or {}, f"{path}.mounts", compiler)}
    if isinstance(action, JobAction):
        template = pod_template(action.template, f"{path}.template", compiler)
    else:
        template = _pod_of(action, path, compiler)
        if action.source is not None:
            inputs.append({"path": _SOURCE_PATH, "text": _source(action, f"{path}.source", compiler), "source": True})
    if defaults := compiler.spec.pod_defaults:
        if len(defaults.model_dump_json().encode()) > MAX_DEFAULTS_BYTES:
            compiler.report("podDefaults", f"is larger than {MAX_DEFAULTS_BYTES >> 10} KiB")
        else:
            layers = Nested([template, settings_template(defaults, "podDefaults", compiler)])
            template = Converted(layers, lambda rendered: with_defaults(*rendered))
    arguments = {"template": template, "keep_seconds": KEEP_SECONDS}
    if isinstance(action, JobOptions):
        arguments["keep_seconds"] = action.ttl_seconds_after_finished
        if action.ttl_seconds_after_failure is not None:
            arguments["keep_failed_seconds"] = action.ttl_seconds_after_failure
        extras["outputs"] = artifacts.outputs_template(action.outputs or [], f"{path}.outputs", compiler)
    if isinstance(action, JobAction) and action.outputs:
        _check_can_give_outputs(action.template, f"{path}.template", compiler)
    if isinstance(action, ScriptAction):
        extras["result"] = _result(action, path, compiler)
    extras["service"] = isinstance(action, ServiceAction)
    return arguments | {"extras": {name: value for name, value in extras.items() if value}}


def volume_arguments(volume: VolumeAction, path: str, compiler: TemplateCompiler) -> dict[str, Any]:
    size = compiler.text(volume.size, f"{path}.size")
    if isinstance(size, str) and not _QUANTITY.fullmatch(size):
        compiler.report(f"{path}.size", f"{size!r:.80} is not a size such as 500Mi or 10Gi")
    claim = {
        "accessModes": [volume.access_mode],
        "resources": {"requests": {"storage": size}},
        "storageClassName": compiler.text(volume.storage_class_name, f"{path}.storageClassName"),
    }
    return {"claim": claim}


def _pod_of(action: ScriptAction | ServiceAction, path: str, compiler: TemplateCompiler) -> Converted:
    words = {field: value for field in ("command", "args") if (value := getattr(action, field))}
    container = container_template(words, path, compiler)
    if action.source is not None:
        interpreter = container.get("command") or ([] if action.source.startswith("#!") else ["sh", "-e"])
        container["command"] = [*interpreter, _SOURCE_PATH]
    variables = [_variable(name, text, f"{path}.env.{name}", compiler) for name, text in (action.env or {}).items()]
    container["env"] = [*variables, *container["env"]]
    container |= {"name": MAIN_CONTAINER, "image": compiler.text(action.image, f"{path}.image")}
    if action.working_dir:
        container["workingDir"] = compiler.text(action.working_dir, f"{path}.workingDir")
    if action.resources:
        container["resources"] = compiler.value(action.resources, f"{path}.resources")
    own_fields = (action.pod and action.pod.container) or {}
    if isinstance(action, ServiceAction) and action.port and "readinessProbe" not in own_fields:
        container["readinessProbe"] = {"tcpSocket": {"port": action.port}, "periodSeconds": 1}
    if isinstance(action, ScriptAction) and (action.result or action.outputs):
        _refuse_probes(own_fields, f"{path}.pod.container", compiler)
    return Converted(Nested([container, settings_template(action.pod, f"{path}.pod", compiler)]), _as_pod)


def _as_pod(rendered: list[dict[str, Any]]) -> dict[str, Any]:
    container, settings = rendered
    spec = settings["spec"] | {"containers": [merge(settings["container"], container)]}
    return {"metadata": settings["metadata"], "spec": spec}


def _variable(name: str, text: str, path: str, compiler: TemplateCompiler) -> dict[str, Any]:
    if not _VARIABLE_NAME.fullmatch(name):
        compiler.report(path, "is not the name of an environment variable")
    parts = compiler.parts(text, path, secrets=True)
    secrets = [secret for part in parts if isinstance(part, Value) and (secret := secret_in(part.expression))]
    if not secrets:
        return {"name": name, "value": unexpanded_word(parts)}
    if len(parts) > 1:
        compiler.report(path, "a Secret must be the whole value; give it a variable of its own")
    return {"name": name, "valueFrom": {"secretKeyRef": {"name": secrets[0][0], "key": secrets[0][1]}}}


def _source(container: Container, path: str, compiler: TemplateCompiler) -> str:
    source = container.source or ""
    compiler.size += len(source)
    if len(source.encode()) > MAX_TEXT_BYTES:
        compiler.report(path, f"is larger than {MAX_TEXT_BYTES >> 10} KiB; put the program in the image")
    # In JavaScript this is ordinary code, but a shell could only fail on it.
    interpreter = container.command[0] if container.command else source.partition("\n")[0]
    is_shell = interpreter.endswith("sh") or not (container.command or source.startswith("#!"))
    if is_shell and (found := _EXPRESSION_IN_SOURCE.search(source)):
        compiler.report(path, f"takes no expressions, so that no value runs as code; pass {found[1]}... in env or args")
    return source


def _result(script: ScriptAction, path: str, compiler: TemplateCompiler) -> dict[str, Any] | None:
    if script.result is None:
        if script.format:
            compiler.report(f"{path}.format", "goes with result: stdout, or result and a file's path")
        return None
    source = STDOUT
    if script.result != STDOUT:
        source = artifacts.path_template(script.result, f"{path}.result", compiler, ending="/")
        if isinstance(source, str) and source.rfind("/") == 0:
            compiler.report(f"{path}.result", "must be in a directory, as in /tmp/result.json")
    elif script.source is None and not script.command:
        compiler.report(f"{path}.result", "stdout needs a source or a command, since only the image knows its own")
    return {"from": source, "format": script.format or "text"}


def _mounts(mounts: dict[str, str], path: str, compiler: TemplateCompiler) -> dict[str, Any]:
    for directory in mounts:
        if problem := artifacts.path_problem(directory):
            compiler.report(path, problem)
    return {directory: compiler.text(claim, f"{path}.{directory}") for directory, claim in mounts.items()}


def _check_can_give_outputs(template: dict[str, Any], path: str, compiler: TemplateCompiler) -> None:
    match template:
        case {"spec": {"containers": [dict(container)]}}:
            _refuse_probes(container, f"{path}.spec.containers[0]", compiler)
        case {"spec": {"containers": [_, _, *_]}}:
            advice = "make the others sidecars: initContainers with restartPolicy: Always"
            compiler.report(f"{path}.spec.containers", f"a job with outputs has one container; {advice}")


def _refuse_probes(container: dict[str, Any], path: str, compiler: TemplateCompiler) -> None:
    for field in _NOT_FOR_INIT_CONTAINERS:
        if field in container:
            reason = "a container that gives a result or outputs runs as an init container"
            compiler.report(f"{path}.{field}", f"cannot be set, since {reason}")
