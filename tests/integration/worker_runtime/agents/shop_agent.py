"""An agent for worker processes. It notes each call in a file, and can be held in the middle of one."""

import asyncio
import json
import os
from pathlib import Path

from pydantic_ai import Agent
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

import perdure
from perdure.agents import Durable

tokens = perdure.Stream[str]("tokens")


async def note(call):
    with Path(os.environ["CALLS"]).open("a") as calls:
        print(call, file=calls)
    if call == os.environ["HOLD_AT"]:
        await asyncio.Event().wait()


def tool_calls(*names):
    return {index: DeltaToolCall(name, json.dumps({"order": 7})) for index, name in enumerate(names)}


async def respond(messages, info):
    turn = len(messages) // 2 + 1
    if turn < 3:
        await note(f"model {turn}")
        yield tool_calls("look_up", "trace") if turn == 1 else tool_calls("refund")
    else:
        yield "It is "
        await note("model 3")
        yield messages[-1].parts[0].content


agent = Agent(FunctionModel(stream_function=respond), name="shop", capabilities=[Durable(tokens=tokens)])


@agent.tool_plain
async def look_up(order: int) -> str:
    await note("look_up")
    return "broken"


@agent.tool_plain
async def trace(order: int) -> str:
    await note("trace")
    return "delivered"


@agent.tool_plain(requires_approval=True)
async def refund(order: int) -> str:
    await note("refund")
    return "refunded"


@perdure.workflow
async def support(question: str) -> str:
    return (await agent.run(question)).output
