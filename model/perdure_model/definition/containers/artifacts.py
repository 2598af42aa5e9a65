"""Checks and compiles the files that a step takes and gives."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any
from urllib.parse import quote

from pydantic.alias_generators import to_camel

from perdure_model.definition.container_model import InputArtifact, OutputArtifact
from perdure_model.definition.hosts import value_chooses_host
from perdure_model.definition.template import Converted, TemplateCompiler, Text, Value

# Perdure's own files in a pod.
RESERVED_DIRECTORY = "/perdure"
BUCKET_SCHEMES = ("s3://", "gs://", "az://", "abfs://", "abfss://")
# In place of a bucket: the namespace's folder in the worker's storage.
STORAGE_SCHEME = "storage://"

_WEB_SCHEMES = ("http://", "https://")
_SOURCES = ("from_", "text", "url", "bucket", "git")
# The sources that each option applies to.
_OPTIONS = {
    "revision": ("git",),
    "depth": ("git",),
    "secret": ("url", "bucket", "git"),
    "sha256": ("url", "bucket"),
    "unpack": ("url", "bucket"),
    "sub_path": ("from",),
    "executable": ("from", "text", "url", "bucket"),
    "optional": ("from", "bucket"),
}


def path_problem(path: str) -> str | None:
    """What is wrong with a path in a container. A path with an expression is checked again when its step runs."""
    if not path.startswith("/") or {"", ".", ".."} & set(path[1:].split("/")) or "\0" in path:
        return f"{path!r:.80} must be an absolute path such as /data/report.csv, with no . or .. and no final /"
    if f"{path}/".startswith(f"{RESERVED_DIRECTORY}/"):
        return f"{RESERVED_DIRECTORY} is reserved; choose another directory"
    return None


def path_template(text: str, path: str, compiler: TemplateCompiler, ending: str = "") -> Any:
    """`ending` may follow the path."""
    compiled = compiler.text(text, path)
    if isinstance(compiled, str) and (problem := path_problem(compiled.removesuffix(ending))):
        compiler.report(path, problem)
    return compiled


def inputs_template(inputs: Sequence[InputArtifact], path: str, compiler: TemplateCompiler) -> list[dict[str, Any]]:
    _refuse_repeats([each.path for each in inputs], path, "path", compiler)
    return [_input(each, f"{path}[{index}]", compiler) for index, each in enumerate(inputs)]


def outputs_template(outputs: Sequence[OutputArtifact], path: str, compiler: TemplateCompiler) -> list[dict[str, Any]]:
    _refuse_repeats([each.name for each in outputs], path, "name", compiler)
    return [_output(each, f"{path}[{index}]", compiler) for index, each in enumerate(outputs)]


def _refuse_repeats(values: list[str], path: str, field: str, compiler: TemplateCompiler) -> None:
    for index, value in enumerate(values):
        if value in values[:index]:
            compiler.report(f"{path}[{index}].{field}", f"another has the {field} {value:.80}")


def _input(artifact: InputArtifact, path: str, compiler: TemplateCompiler) -> dict[str, Any]:
    sources = [name.rstrip("_") for name in _SOURCES if getattr(artifact, name) is not None]
    if len(sources) != 1:
        compiler.report(path, "needs exactly one of from, text, url, bucket and git")
        return {}
    source = sources[0]
    compiled = {
        "path": path_template(artifact.path, f"{path}.path", compiler),
        source: _source(artifact, path, compiler),
    }
    for option, applies_to in _OPTIONS.items():
        field, value = to_camel(option), getattr(artifact, option)
        if value and source not in applies_to:
            compiler.report(f"{path}.{field}", f"goes with {' or '.join(applies_to)}, not with {source}")
        elif value:
            compiled[field] = compiler.text(value, f"{path}.{field}") if isinstance(value, str) else value
    if isinstance(digest := compiled.get("sha256"), str) and not re.fullmatch("[0-9a-f]{64}", digest):
        compiler.report(f"{path}.sha256", "must be 64 hexadecimal digits, in lower case")
    return compiled


def _source(artifact: InputArtifact, path: str, compiler: TemplateCompiler) -> Any:
    if artifact.url is not None:
        return _web_url(artifact.url, "", artifact.secret, f"{path}.url", compiler)
    if artifact.git is not None:
        # A repository's name often has a slash.
        return _web_url(artifact.git, "/", artifact.secret, f"{path}.git", compiler)
    if artifact.bucket is not None:
        return _bucket(artifact.bucket, artifact.secret, path, compiler)
    if artifact.text is not None:
        return compiler.text(artifact.text, f"{path}.text")
    reference = compiler.value(artifact.from_, f"{path}.from")
    if not isinstance(reference, Value | list | dict):
        compiler.report(f"{path}.from", "must be one expression, as in ${steps.build.output.artifacts.app}")
    return reference


def _output(artifact: OutputArtifact, path: str, compiler: TemplateCompiler) -> dict[str, Any]:
    compiled = {"name": artifact.name, "path": path_template(artifact.path, f"{path}.path", compiler, ending="/")}
    if artifact.optional:
        compiled["optional"] = True
    if artifact.bucket is not None:
        compiled["bucket"] = _bucket(artifact.bucket, artifact.secret, path, compiler)
    if artifact.secret is not None:
        compiled["secret"] = compiler.text(artifact.secret, f"{path}.secret")
        if artifact.bucket is None:
            compiler.report(f"{path}.secret", "goes with bucket")
    return compiled


def _bucket(url: str, secret: str | None, path: str, compiler: TemplateCompiler) -> Any:
    schemes = (*BUCKET_SCHEMES, STORAGE_SCHEME)
    if not url.startswith((*schemes, "${")):
        compiler.report(f"{path}.bucket", f"must begin with {', '.join(schemes)} or an expression")
    if secret and url.startswith(STORAGE_SCHEME):
        compiler.report(f"{path}.secret", f"is not for {STORAGE_SCHEME}, which uses the storage's own credentials")
    compiled = compiler.text(url, f"{path}.bucket")
    if isinstance(compiled, str) and ".." in compiled.split("/"):
        compiler.report(f"{path}.bucket", "cannot have .. in its key")
    return compiled


def _web_url(url: str, unescaped: str, secret: str | None, path: str, compiler: TemplateCompiler) -> Text:
    """As in an http step, a value is percent-encoded unless it begins the URL."""
    if not url.startswith((*_WEB_SCHEMES, "${")):
        compiler.report(path, "must begin with http://, https:// or an expression")
    first, *rest = parts = compiler.parts(url, path)
    if secret and value_chooses_host([part if isinstance(part, str) else {"value": part} for part in parts]):
        compiler.report(path, "an expression chooses the host that gets a Secret; write the host out")
    escape = partial(quote, safe=unescaped)
    return Text([first, *(part if isinstance(part, str) else Converted(Text([part]), escape) for part in rest)])
