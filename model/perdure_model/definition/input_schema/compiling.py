"""Checks a schema, and resolves its references."""

import functools
import graphlib
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jsonschema
import referencing
import referencing.exceptions
import referencing.jsonschema

from perdure_model.definition.expression import patterns
from perdure_model.definition.expression.meter import CostMeter, ExpressionError
from perdure_model.definition.expression.v1 import patterns as v1_patterns
from perdure_model.definition.revision import Revision
from perdure_model.definition.template import Problem

MAX_SUBSCHEMAS = 1000
MAX_DEPTH = 16

_DRAFTS: dict[str, Any] = {
    "json-schema.org/draft/2020-12/schema": jsonschema.Draft202012Validator,
    "json-schema.org/draft/2019-09/schema": jsonschema.Draft201909Validator,
    "json-schema.org/draft-07/schema": jsonschema.Draft7Validator,
    "json-schema.org/draft-06/schema": jsonschema.Draft6Validator,
    "json-schema.org/draft-04/schema": jsonschema.Draft4Validator,
    "json-schema.org/schema": jsonschema.Draft202012Validator,
}
_ANNOTATIONS = {
    *("$schema", "$id", "$anchor", "$comment", "$defs", "definitions", "default", "title", "description", "examples"),
    *("deprecated", "readOnly", "writeOnly", "contentEncoding", "contentMediaType", "contentSchema"),
    # OpenAPI's, which pydantic writes beside a oneOf.
    "discriminator",
}
_DYNAMIC_REFERENCES = {"$dynamicRef", "$recursiveRef", "$recursiveAnchor"}
# The keywords whose subschemas apply to the value itself, and not to a part of it.
_IN_PLACE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas", "dependencies")
_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions")
_SUBSCHEMAS = {
    *_IN_PLACE,
    *("additionalProperties", "unevaluatedProperties", "propertyNames", "contentSchema"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
}
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|.)", re.DOTALL)


class InvalidSchema(Exception):
    def __init__(self, *problems: Problem) -> None:
        # Their paths start inside the schema: .properties.name.
        self.problems = problems


@dataclass(frozen=True, slots=True)
class Schema:
    root: dict[str, Any]
    # The library's validator class for the schema's draft.
    draft: Any
    matches: Callable[[CostMeter, str, str], bool]
    # What each `$ref` points to, by the id of the subschema that holds it.
    targets: dict[int, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class _Subschema:
    schema: dict[str, Any]
    path: str
    depth: int
    parent: "_Subschema | None"


def compile_schema(schema: dict[str, Any], revision: Revision) -> Schema:
    """Raises InvalidSchema."""
    return _compile(json.dumps(schema), revision)


@functools.lru_cache(64)
def _compile(text: str, revision: Revision) -> Schema:
    root = json.loads(text)
    schema = Schema(root, _draft_of(root, ""), _matches if revision >= Revision.V2 else v1_patterns.matches)
    parts = _parts(root)
    meter = CostMeter()
    if problems := [problem for part in parts for problem in _part_problems(schema, part, meter)]:
        raise InvalidSchema(*problems)
    try:
        # Check no formats, or the library would require patterns to have Python's syntax.
        schema.draft.check_schema(root, format_checker=jsonschema.FormatChecker(()))
    except jsonschema.SchemaError as error:
        raise InvalidSchema(Problem(error.json_path[1:], error.message)) from None
    for part in parts:
        # On seeing `$schema`, the library would switch to its own validator, which has no meter.
        part.schema.pop("$schema", None)
    _resolve_references(schema, parts)
    _check_for_cycles(schema, parts)
    return schema


def _matches(meter: CostMeter, text: str, pattern: str) -> bool:
    """JSON Schema's patterns are JavaScript's, which spell a code point differently from RE2."""
    translated = _ESCAPE.sub(lambda escape: f"\\x{{{escape[1]}}}" if escape[1] else escape[0], pattern)
    return patterns.matches(meter, text, translated)


def _draft_of(schema: dict[str, Any], path: str) -> Any:
    if "$schema" not in schema:
        return jsonschema.Draft202012Validator
    address = str(schema["$schema"]).partition("://")[2].removesuffix("#")
    if address not in _DRAFTS:
        raise InvalidSchema(Problem(f"{path}.$schema", "must name draft 2020-12, 2019-09, 07, 06 or 04 of JSON Schema"))
    return _DRAFTS[address]


def _parts(root: dict[str, Any]) -> list[_Subschema]:
    """Parents come before their children."""
    parts = [_Subschema(root, "", 0, None)]
    count = 1
    for part in parts:
        for _, step, child in _children(part.schema):
            count += 1
            if part.depth == MAX_DEPTH or count > MAX_SUBSCHEMAS:
                message = f"a schema may have {MAX_SUBSCHEMAS} parts, nested {MAX_DEPTH} deep"
                raise InvalidSchema(Problem(part.path, message))
            if isinstance(child, dict):
                parts.append(_Subschema(child, f"{part.path}.{step:.80}", part.depth + 1, part))
    return parts


def _children(schema: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Each subschema, with its keyword and its path."""
    for keyword, value in schema.items():
        if keyword in _NAMED_SUBSCHEMAS:
            if isinstance(value, dict):
                yield from ((keyword, f"{keyword}.{name}", child) for name, child in value.items())
        elif keyword in _SUBSCHEMAS and isinstance(value, list):
            for index, child in enumerate(value):
                yield keyword, f"{keyword}[{index}]", child
        elif keyword in _SUBSCHEMAS:
            yield keyword, keyword, value


@functools.cache
def _keywords(draft: Any) -> set[str]:
    # The meta-schemas of the newer drafts list their keywords in other files.
    is_old = "$vocabulary" not in draft.META_SCHEMA
    others = draft.META_SCHEMA["properties"] if is_old else ("then", "else", "minContains", "maxContains")
    return {*draft.VALIDATORS, *others, *_ANNOTATIONS} - _DYNAMIC_REFERENCES


def _part_problems(schema: Schema, part: _Subschema, meter: CostMeter) -> Iterator[Problem]:
    if "$schema" in part.schema and _draft_of(part.schema, part.path) is not schema.draft:
        yield Problem(f"{part.path}.$schema", "must be the same draft as at the top")
    for keyword, value in part.schema.items():
        path = f"{part.path}.{keyword}"
        # JSON Schema ignores an unknown keyword, so a misspelt one would check nothing.
        if keyword not in _keywords(schema.draft) and not _is_harmless(keyword, part.schema):
            yield Problem(path, "is not a supported keyword")
        try:
            _check_keyword(schema, keyword, value, meter)
        except ExpressionError as error:
            yield Problem(path, str(error))


def _is_harmless(keyword: str, schema: dict[str, Any]) -> bool:
    # Beside an `items` that covers the whole list, every draft ignores additionalItems.
    return keyword.startswith("x-") or (
        keyword == "additionalItems" and "items" in schema and "prefixItems" not in schema
    )


def _check_keyword(schema: Schema, keyword: str, value: Any, meter: CostMeter) -> None:
    """Compiles patterns. The meta-schema compares each item of some lists with every other, unless all are strings."""
    match keyword, value:
        case "pattern", str():
            schema.matches(meter, "", value)
        case "patternProperties", dict():
            for pattern in value:
                schema.matches(meter, "", pattern)
        case "required" | "type", list() if not all(isinstance(name, str) for name in value):
            raise ExpressionError("must be a list of strings")
        case "dependentRequired" | "dependencies", dict():
            for names in value.values():
                _check_keyword(schema, "required", names, meter)
        case "enum", list() if "enum" in schema.draft.META_SCHEMA["properties"]:
            if not all(isinstance(item, str) for item in value):
                for _ in value:
                    meter.weigh(value)


def _resolve_references(schema: Schema, parts: list[_Subschema]) -> None:
    specification = referencing.jsonschema.specification_with(schema.draft.META_SCHEMA["$schema"])
    known = {id(part.schema) for part in parts}
    resolvers: dict[int, Any] = {}
    for part in parts:
        resource = specification.create_resource(part.schema)
        reference = part.schema.get("$ref")
        try:
            if part.parent:
                resolver = resolvers[id(part.parent)].in_subresource(resource)
            else:
                # This registry holds the schema alone, and has no way to retrieve another.
                uri = resource.id() or ""
                resolver = referencing.Registry().with_resource(uri, resource).crawl().resolver(uri)
            resolvers[id(part)] = resolver
            if "$ref" not in part.schema:
                continue
            target = resolver.lookup(reference).contents
        except (referencing.exceptions.Unresolvable, ValueError, TypeError, AttributeError):
            if "$ref" not in part.schema:
                raise InvalidSchema(Problem(part.path, "has an $id that is not a valid URI")) from None
            target = None
        if not isinstance(target, bool) and id(target) not in known:
            message = f"{reference!r:.100} is not a part of this schema; nothing is fetched, so copy it into $defs"
            raise InvalidSchema(Problem(f"{part.path}.$ref", message))
        schema.targets[id(part.schema)] = target


def _check_for_cycles(schema: Schema, parts: list[_Subschema]) -> None:
    """A schema may recurse into a part of the value, which is finite, but not apply itself to the same value again."""
    applied = {}
    for part in parts:
        children = [child for keyword, _, child in _children(part.schema) if keyword in _IN_PLACE]
        applied[id(part.schema)] = [id(each) for each in (*children, schema.targets.get(id(part.schema)))]
    try:
        graphlib.TopologicalSorter(applied).prepare()
    except graphlib.CycleError as error:
        path = next(part.path for part in parts if id(part.schema) in error.args[1] and "$ref" in part.schema)
        raise InvalidSchema(Problem(f"{path}.$ref", "leads back to itself, so a check would never end")) from None
