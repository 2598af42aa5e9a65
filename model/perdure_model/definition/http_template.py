"""Compiles an http step's request. Text, values and Secrets stay apart until the activity joins them."""

import re
from typing import Any

from perdure_model.definition.hosts import has_value, is_host_pattern, value_chooses_host
from perdure_model.definition.model import HttpAction
from perdure_model.definition.revision import Revision
from perdure_model.definition.template import MAX_PATH_LENGTH, CompileContext, TemplateCompiler, Text, Value, secret_in

# The definition's own text, {"value": text}, or {"secret": name, "key": key}.
TemplatePart = str | dict[str, str]

_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_SECRET_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")


def request_template(http: HttpAction, path: str, compiler: TemplateCompiler) -> dict[str, Any]:
    def pieces(text: str, where: str) -> list[Any]:
        return [_piece(part, compiler) for part in compiler.parts(text, where, secrets=True)]

    def without_secrets(value: Any, keys: list[str | int], where: str) -> Any:
        where = where[:MAX_PATH_LENGTH]
        if isinstance(value, dict):
            return {key: without_secrets(each, [*keys, key], f"{where}.{key}") for key, each in value.items()}
        if isinstance(value, list):
            return [without_secrets(each, [*keys, n], f"{where}[{n}]") for n, each in enumerate(value)]
        if isinstance(value, str) and "secrets" in value:
            parts = TemplateCompiler(CompileContext(revision=compiler.revision), lambda read: None).parts(value, where)
            if any(isinstance(part, Value) and secret_in(part.expression) for part in parts):
                secret_locations.append({"at": keys, "pieces": pieces(value, where)})
                return None
        return value

    if not http.url.lower().startswith(("http://", "https://", "${")):
        compiler.report(f"{path}.url", "must begin with http://, https:// or an expression")
    for name in http.headers or {}:
        if not _HEADER_NAME.fullmatch(name):
            compiler.report(f"{path}.headers", f"{name!r:.80} is not a header name")
    secret_locations: list[dict[str, Any]] = []
    request = {
        "method": http.method,
        "url": pieces(http.url, f"{path}.url"),
        "headers": {name: pieces(text, f"{path}.headers.{name}") for name, text in (http.headers or {}).items()},
        "body": compiler.value(without_secrets(http.body, ["body"], f"{path}.body"), f"{path}.body"),
        "secretPlaces": secret_locations,
        "allowedHosts": http.allowed_hosts,
    }
    if compiler.revision >= Revision.V2:
        _check_hosts(request, path, compiler)
    return request


def secrets_in(request: dict[str, Any]) -> list[tuple[str, str]]:
    """The name and key of each Secret that the request uses."""
    texts = [request["url"], *request["headers"].values(), *(each["pieces"] for each in request["secretPlaces"])]
    return [(piece["secret"], piece["key"]) for pieces in texts for piece in pieces if is_secret(piece)]


def is_secret(piece: TemplatePart) -> bool:
    return isinstance(piece, dict) and "secret" in piece


def _check_hosts(request: dict[str, Any], path: str, compiler: TemplateCompiler) -> None:
    for index, pattern in enumerate(request["allowedHosts"] or ()):
        if not is_host_pattern(pattern):
            examples = "api.example.com, *.example.com or http://billing:8080"
            compiler.report(f"{path}.allowedHosts[{index}]", f"{pattern!r:.80} is not a host such as {examples}")
    if request["allowedHosts"] or not secrets_in(request):
        return
    problem = "an expression chooses the host that gets a Secret; write the host out, or list it in allowedHosts"
    if value_chooses_host(request["url"]):
        compiler.report(f"{path}.url", problem)
    for name, pieces in request["headers"].items():
        if name.lower() == "host" and has_value(pieces):
            compiler.report(f"{path}.headers.{name}", problem)


def _piece(part: str | Value, compiler: TemplateCompiler) -> Any:
    if isinstance(part, str):
        return part
    if secret := secret_in(part.expression):
        if not is_secret_name(secret[0]):
            compiler.report(part.path, f"{secret[0]!r:.80} is not the name of a Secret")
        return {"secret": secret[0], "key": secret[1]}
    return {"value": Text([part])}


def is_secret_name(name: object) -> bool:
    return isinstance(name, str) and bool(_SECRET_NAME.fullmatch(name))
