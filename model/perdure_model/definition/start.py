"""Puts a definition in a header of the start request, so that later edits of the definition do not affect the run."""

import functools
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import pydantic_core
from temporalio.api.common.v1 import Payload
from temporalio.api.workflowservice.v1 import StartWorkflowExecutionRequest

from perdure_model.definition.input_schema import BadInput, checked_input
from perdure_model.definition.model import DefinitionSpec
from perdure_model.definition.plan import find_problems
from perdure_model.definition.references import referenced_definitions
from perdure_model.definition.revision import LATEST_REVISION, Revision
from perdure_model.definition.template import Problem
from perdure_protocol import limits, names
from perdure_protocol.errors import InvalidArgument

# The encodings that converters write. Any other is a codec's.
_WITHOUT_CODEC = (None, b"binary/null", b"binary/plain", b"binary/protobuf", b"json/plain", b"json/protobuf")


class Header(NamedTuple):
    spec: DefinitionSpec
    # All the definitions that it refers to, directly or not, as NAME or NAMESPACE/NAME.
    children: dict[str, DefinitionSpec]
    revision: Revision


def prepare_start(
    request: StartWorkflowExecutionRequest, name: str, spec: DefinitionSpec, others: Mapping[str, DefinitionSpec]
) -> None:
    """Makes the request a start of this definition. `others` holds its children and theirs. Raises InvalidArgument."""
    start_with_header(request, name, spec, checked_header(name, spec, others))


def checked_header(name: str, spec: DefinitionSpec, others: Mapping[str, DefinitionSpec]) -> Payload:
    """The part of `prepare_start` that is slow, and the same for every start. Raises InvalidArgument."""
    try:
        header = definition_header(spec, others)
    except ValueError as error:
        raise InvalidArgument(f"The definition {name} has no JSON form: {error}") from None
    if len(header.data) > limits.PAYLOAD_BYTES // 2:
        raise InvalidArgument(f"The definition {name} and its children are larger than 1 MiB together.")
    if found := _first_problem(header.data):
        raise InvalidArgument(f"The definition {found[0] or name} is invalid: {found[1]}")
    return header


def start_with_header(request: StartWorkflowExecutionRequest, name: str, spec: DefinitionSpec, header: Payload) -> None:
    """The rest of `prepare_start`, which is quick unless the definition has an input schema."""
    if not spec.steps:
        raise InvalidArgument(f"The definition {name} has only templates, so it cannot be started.")
    try:
        # The run checks its input too, and only its worker can read what a codec has encoded.
        if not _is_encoded(request):
            checked_input(spec.input_schema, _input_of(request))
    except BadInput as error:
        raise InvalidArgument(f"The input does not suit the definition {name}: {error}") from None
    request.workflow_type.name = name
    request.task_queue.name = request.task_queue.name or spec.task_queue or ""
    request.header.fields[names.DEFINITION_HEADER].CopyFrom(header)


def definition_header(
    spec: DefinitionSpec, others: Mapping[str, DefinitionSpec], revision: Revision = LATEST_REVISION
) -> Payload:
    children = {name: _as_json(child) for name, child in _descendants(spec, others).items()}
    text = json.dumps(
        {"format": revision, "spec": _as_json(spec), "children": children}, separators=(",", ":"), ensure_ascii=False
    )
    return Payload(metadata={"encoding": b"json/plain"}, data=text.encode())


def read_header(data: bytes) -> Header:
    """Raises ValueError."""
    match json.loads(data):
        case {"format": found, "spec": spec, "children": dict(children)} if found in list(Revision):
            others = {name: DefinitionSpec.model_validate(child) for name, child in children.items()}
            return Header(DefinitionSpec.model_validate(spec), others, Revision(found))
    raise ValueError(
        f"the {names.DEFINITION_HEADER} header is not of a format that this worker reads ({LATEST_REVISION} or lower)"
    )


@functools.lru_cache(64)
def _first_problem(header: bytes) -> tuple[str, Problem] | None:
    """The first problem, with the name of the child definition that has it (empty for the parent)."""
    spec, children, _ = read_header(header)
    for name, each in [("", spec), *children.items()]:
        if problems := find_problems(each, children):
            return name, problems[0]
    return None


def _as_json(spec: DefinitionSpec) -> dict[str, Any]:
    return spec.model_dump(mode="json", exclude_defaults=True)


def _descendants(spec: DefinitionSpec, others: Mapping[str, DefinitionSpec]) -> dict[str, DefinitionSpec]:
    found: dict[str, DefinitionSpec] = {}
    pending = referenced_definitions(spec)
    for key in pending:
        # A definition that is not shared gets the same answer as one that does not exist.
        if "/" in key and (key not in others or not others[key].shared):
            raise InvalidArgument(f"There is no shared WorkflowDefinition {key}, which a step refers to.")
        if key not in others:
            raise InvalidArgument(f"There is no WorkflowDefinition {key}, which a step refers to.")
        if key not in found:
            found[key] = others[key]
            pending += referenced_definitions(found[key])
    return found


def _is_encoded(request: StartWorkflowExecutionRequest) -> bool:
    payloads = request.input.payloads
    return len(payloads) == 1 and payloads[0].metadata.get("encoding") not in _WITHOUT_CODEC


def _input_of(request: StartWorkflowExecutionRequest) -> Any:
    payloads = request.input.payloads
    if len(payloads) > 1:
        raise BadInput(f"it takes one input, not {len(payloads)} arguments")
    encoding = payloads[0].metadata.get("encoding") if payloads else b"binary/null"
    if encoding == b"binary/null":
        return None
    if encoding != b"json/plain":
        raise BadInput(f"it takes json/plain, not {encoding!r:.80}")
    try:
        return pydantic_core.from_json(payloads[0].data)
    except ValueError as error:
        raise BadInput(f"it is not JSON: {error}") from None
