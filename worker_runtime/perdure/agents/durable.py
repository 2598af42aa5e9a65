"""The capability that makes a pydantic-ai agent durable."""

import uuid
from collections.abc import AsyncIterable, Iterable, Mapping
from functools import partial
from typing import Any

import pydantic_ai
from pydantic_ai import (
    AgentRunResult,
    AgentStreamEvent,
    DeferredToolRequests,
    DeferredToolResults,
    PartDeltaEvent,
    PartStartEvent,
    RunContext,
    TextPart,
    TextPartDelta,
)
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import WrapRunHandler
from pydantic_ai.durable_exec import (
    BaseDurabilityCapability,
    DurabilityEngineSpec,
    RoleBasedOperationConfig,
    conversation_id_from_run_id,
    replay_scope,
)
from pydantic_ai.durable_exec._utils import disable_threads
from pydantic_ai.exceptions import AgentRunError, UserError
from pydantic_ai.models import Model
from pydantic_ai.tools import AgentDepsT

from perdure.activities import Activity
from perdure.agents.approvals import approvals_of_run
from perdure.agents.json_forms import JSON_FORMS
from perdure.agents.operations import Operations
from perdure.agents.parameters import Transports
from perdure.context import patched
from perdure.options import ActivityOptions, Seconds, activity_command
from perdure.replay.instance import running
from perdure.replay.lifecycle import EXPECTED_ERRORS
from perdure.streams import Stream

# A model's refusal or a usage limit comes from recorded results, so no fix to the code would let a stalled run go on.
EXPECTED_ERRORS.append(AgentRunError)
# In a terminal, the first run would read files and start a thread to show it, which a workflow may not.
pydantic_ai.BANNER_ENABLED = False


def _unsendable(error: Exception) -> UserError:
    """A UserError is not retried."""
    return UserError(f"The result cannot be sent as JSON: {error}")


class Durable(BaseDurabilityCapability[AgentDepsT]):
    """In a workflow, makes each of the agent's model calls and tool calls an activity. Elsewhere it does nothing."""

    engine_spec = DurabilityEngineSpec(
        engine_name="Perdure",
        durable_unit_noun="activity",
        durable_unit_plural="activities",
        durable_container_noun="workflow",
        codec=JSON_FORMS,
        serialization_failure=_unsendable,
        # An activity may run on any worker, so it opens its own toolset, which that worker must know beforehand.
        toolset_lifecycles={
            "function": "enter-outside-durable",
            "mcp": "enter-outside-durable",
            "dynamic": "enter-never",
        },
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
        thread_wakeable_loop=False,
        _records_unit_failures=True,
    )
    _records_wrapper_toolset_leaves = True

    def __init__(
        self,
        *,
        tokens: Stream[str] | None = None,
        approval_timeout: Seconds | None = None,
        model_options: ActivityOptions | None = None,
        tool_options: ActivityOptions | None = None,
        options_by_tool: Mapping[str, ActivityOptions] | None = None,
        models: Mapping[str, Model] | None = None,
    ) -> None:
        super().__init__(models=models, event_stream_handler=partial(_publish_text, tokens) if tokens else None)
        self._approval_timeout = approval_timeout
        tools, by_tool = tool_options or {}, options_by_tool or {}
        for name, options in by_tool.items():
            # A wrong option is refused now, rather than when the model first calls the tool.
            activity_command(name, options)
        self._options = RoleBasedOperationConfig[ActivityOptions](
            model=model_options or {},
            tool=tools,
            capability={},
            event={},
            resolve_tool=lambda operation, tool, name: tools | by_tool.get(name, {}),
        )

    @property
    def in_durable_context(self) -> bool:
        return running() is not None

    def _bind_to_agent(self, agent: AbstractAgent[AgentDepsT, Any]) -> None:
        if self.in_durable_context:
            raise UserError("Make a durable agent outside the workflow, so that a worker can serve its activities.")
        self._operations = Operations(agent, self._options, Transports(agent, self.engine_spec))
        super()._bind_to_agent(agent)

    def get_durable_operation_backend(self) -> Operations:
        return self._operations

    def get_default_run_id(self) -> str | None:
        return str(uuid.uuid4()) if self.in_durable_context else None

    def get_default_conversation_id(self, run_id: str) -> str | None:
        return conversation_id_from_run_id(run_id) if self.in_durable_context else None

    async def _patched(self, patch_id: str) -> bool:
        """pydantic-ai asks this where a release changed what a run records, so that open runs outlast an upgrade."""
        return patched(patch_id)

    async def wrap_run(self, ctx: RunContext[AgentDepsT], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        if (run := running()) is None:
            return await handler()
        # So that a client can ask what is pending before anything is.
        approvals_of_run()
        # Plain `def` instructions and validators would otherwise go to a thread.
        with disable_threads(), replay_scope(is_replaying=lambda: run.replaying or run.discarded):
            return await super().wrap_run(ctx, handler=handler)

    def wrap_run_event_stream(
        self, ctx: RunContext[AgentDepsT], *, stream: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterable[AgentStreamEvent]:
        """Tokens are published by the model's activity. The base class would add an activity for every other event."""
        return stream if self.in_durable_context else super().wrap_run_event_stream(ctx, stream=stream)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[AgentDepsT], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        if not self.in_durable_context or not requests.approvals:
            return None
        return await approvals_of_run().ask(requests, self._approval_timeout)


async def _publish_text(tokens: Stream[str], ctx: RunContext[Any], events: AsyncIterable[AgentStreamEvent]) -> None:
    async for event in events:
        match event:
            case PartStartEvent(part=TextPart(content=text)) | PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
                if text:
                    tokens.publish(text)


def activities_of(agent: AbstractAgent[Any, Any]) -> list[Activity[..., Any]]:
    """The activities that a worker must serve for a durable agent."""
    if (durable := Durable.from_agent(agent)) is None:
        raise TypeError(f"The agent {agent.name} is not durable. Give it `capabilities=[Durable()]`.")
    return list(durable.get_durable_operation_backend().activities)


def activities_among(values: Iterable[object]) -> list[Activity[..., Any]]:
    """Those of each value that is a durable agent."""
    agents = [each for each in values if isinstance(each, AbstractAgent) and Durable.from_agent(each)]
    return [activity for agent in agents for activity in activities_of(agent)]
