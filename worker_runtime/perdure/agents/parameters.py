"""Carries the parameters of pydantic-ai's operations from a workflow to an activity, as JSON."""

import dataclasses
import functools
import typing
from typing import Any, NamedTuple, TypeVar

from pydantic_ai import AbstractToolset, FunctionToolset, ModelMessage, RunContext, ToolDefinition
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.durable_exec import (
    CapabilityMethodDeclaration,
    CapabilityOperationParams,
    DurabilityEngineSpec,
    DurableRunContext,
    DynamicToolsetCallToolParams,
    ModelCancelSuspendedResponseParams,
    ModelCompactMessagesParams,
    ModelRequestParams,
    ParameterTransport,
    ParameterTransports,
    ToolsetCallToolParams,
    ToolsetGetToolsParams,
    WorkspaceCallParams,
    revalidate_function_call,
)
from pydantic_ai.durable_exec._run_context import restore_tracer
from pydantic_ai.models import ModelRequestContext, ModelRequestParameters

from perdure.agents.json_forms import JSON_FORMS, Json

Params = TypeVar("Params")

# These fields travel as plain JSON. `ModelSettings` would drop the keys that only one provider has.
_UNTYPED = {"model_settings": Json | None}
_CONTEXT_FIELDS = ("ctx", "run_context")


class Arguments(NamedTuple):
    """Those of an activity. The agent's `deps` are apart, so that they are sent and checked like any other value."""

    fields: Json
    deps: Any


@dataclasses.dataclass
class _Request:
    """What can travel of a `ModelRequestContext`. The activity supplies the model."""

    messages: list[ModelMessage]
    model_settings: Json | None
    model_request_parameters: ModelRequestParameters
    model_id: str | None
    streaming: bool


class _ActivityContext(DurableRunContext[Any]):
    def unavailable_field_message(self, name: str) -> str:
        return f"`ctx.{name}` does not travel from a workflow to its activities. Pass what is needed in `deps`."


@functools.cache
def _hints(kind: type) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    return {field.name: _UNTYPED.get(field.name, hints[field.name]) for field in dataclasses.fields(kind)}


class _Transport(ParameterTransport[Params, Arguments]):
    """For any of the dataclasses of parameters. A field travels by its hint, unless it holds a live object."""

    def __init__(self, owner: "Transports", kind: type[Params], toolset: Any = None) -> None:
        self._owner = owner
        self._kind: Any = kind
        self._toolset = toolset

    def dump(self, params: Params) -> Arguments:
        fields, deps = {}, None
        for name, hint in _hints(self._kind).items():
            value = getattr(params, name)
            if name in _CONTEXT_FIELDS:
                fields[name] = JSON_FORMS.dump(Json, _ActivityContext.serialize_run_context(value))
                deps = value.deps
            elif name == "tool":
                definition = JSON_FORMS.dump(ToolDefinition, value.tool_def)
                fields[name] = {"definition": definition, "original_name": getattr(value, "original_name", None)}
            elif name == "request_context":
                request = _Request(*(getattr(value, field) for field in _hints(_Request)))
                fields[name] = JSON_FORMS.dump(_Request, request)
            else:
                fields[name] = JSON_FORMS.dump(hint, value)
        return Arguments(fields, deps)

    def load(self, payload: Arguments, *, runtime: object) -> Params:
        values: dict[str, Any] = {}
        (context_field,) = payload.fields.keys() & _CONTEXT_FIELDS
        context = self._owner.restore_context(payload.fields[context_field], payload.deps)
        for name, value in payload.fields.items():
            if name == context_field:
                values[name] = context
            elif name == "tool":
                values[name] = self._tool(value["definition"], value["original_name"], context)
            elif name == "request_context":
                request = JSON_FORMS.load(_Request, value)
                values[name] = ModelRequestContext(model=None, **vars(request))  # type: ignore[arg-type]
            else:
                values[name] = JSON_FORMS.load(_hints(self._kind)[name], value)
        params: Params = self._kind(**values)
        return params

    def _tool(self, definition: Json, original_name: str | None, context: RunContext[Any]) -> Any:
        renamed = {"original_name": original_name} if original_name else {}
        return self._toolset.tool_for_tool_def(JSON_FORMS.load(ToolDefinition, definition), ctx=context, **renamed)


class Transports(ParameterTransports):
    """Says which dataclass each kind of operation takes."""

    # Leaves computed fields out of a tool's arguments, since its schema may forbid them.
    _function_args_round_trip = True

    def __init__(self, agent: AbstractAgent[Any, Any], engine: DurabilityEngineSpec) -> None:
        self._agent = agent
        self._engine = engine

    def restore_context(self, serialized: Json, deps: Any) -> RunContext[Any]:
        context = _ActivityContext.restore(serialized, deps=deps, agent=self._agent, engine_spec=self._engine)
        restore_tracer(context, self._agent)
        return context

    async def prepare_function_call(
        self, toolset: FunctionToolset[Any], params: ToolsetCallToolParams
    ) -> ToolsetCallToolParams:
        return await revalidate_function_call(toolset, params, engine_spec=self._engine)

    def model_request(self, result_type: object) -> _Transport[ModelRequestParams]:
        return _Transport(self, ModelRequestParams)

    def compact_messages(self) -> _Transport[ModelCompactMessagesParams]:
        return _Transport(self, ModelCompactMessagesParams)

    def cancel_suspended_response(self) -> _Transport[ModelCancelSuspendedResponseParams]:
        return _Transport(self, ModelCancelSuspendedResponseParams)

    def capability_operation(self, declaration: CapabilityMethodDeclaration) -> _Transport[CapabilityOperationParams]:
        return _Transport(self, CapabilityOperationParams)

    def workspace_call(self) -> _Transport[WorkspaceCallParams]:
        return _Transport(self, WorkspaceCallParams)

    def function_call(self, toolset: AbstractToolset[Any]) -> _Transport[ToolsetCallToolParams]:
        return _Transport(self, ToolsetCallToolParams, toolset)

    def dynamic_call(self, toolset: AbstractToolset[Any]) -> _Transport[DynamicToolsetCallToolParams]:
        return _Transport(self, DynamicToolsetCallToolParams)

    def get_tools(self, toolset: AbstractToolset[Any]) -> _Transport[ToolsetGetToolsParams]:
        return _Transport(self, ToolsetGetToolsParams)

    mcp_call = function_call
    get_instructions = dynamic_get_tools = get_tools
