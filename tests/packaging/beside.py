"""Runs a durable agent in a process that also uses logfire, google-adk, FastAPI and Django.

The agent's model is OpenAI's own client, which talks to a stand-in on loopback.
"""

import asyncio
import importlib
import json
import os

import django
import httpx
import logfire
from aiohttp import web
from aiohttp.test_utils import TestServer
from django.conf import settings
from django.template import Context, Engine
from fastapi import FastAPI
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic_ai import Agent

import perdure
from perdure.agents import Durable, activities_of
from perdure.testing import Environment

spans = InMemorySpanExporter()
logfire.configure(send_to_logfire=False, console=False, additional_span_processors=[SimpleSpanProcessor(spans)])
logfire.instrument_pydantic_ai()
settings.configure()
django.setup()
adk_agent = importlib.import_module("google.adk.agents").LlmAgent(name="adk")

tokens = perdure.Stream[str]("tokens")
agent = Agent("openai-chat:stand-in", name="greeter", capabilities=[Durable(tokens=tokens)])


@agent.tool_plain
def greet(name: str) -> str:
    with logfire.span("greeting"):
        values = Context({"name": name, "agent": adk_agent.name})
        return Engine().from_string("Hello, {{ name }}, from {{ agent }}").render(values)


@perdure.workflow
async def hello(name: str) -> str:
    return (await agent.run(name)).output


async def complete_chat(request):
    """Calls the tool with the prompt, and then repeats its result."""
    last = (await request.json())["messages"][-1]
    call = {"name": "greet", "arguments": json.dumps({"name": last["content"]})}
    calls = [{"index": 0, "id": "call-1", "type": "function", "function": call}]
    delta = {"content": last["content"]} if last["role"] == "tool" else {"tool_calls": calls}
    choice = {"index": 0, "delta": delta, "finish_reason": "stop"}
    chunk = {"id": "chat-1", "object": "chat.completion.chunk", "created": 1, "model": "stand-in", "choices": [choice]}
    return web.Response(text=f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", content_type="text/event-stream")


async def main():
    app, provider = FastAPI(), web.Application()
    provider.router.add_post("/chat/completions", complete_chat)

    @app.get("/hello")
    async def endpoint(name: str) -> str:
        return await env.execute(hello, name, id="hello")

    async with (
        asyncio.timeout(120),
        TestServer(provider) as stand_in,
        Environment(replay_every_step=True) as env,
        httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as http,
    ):
        os.environ.update(OPENAI_BASE_URL=str(stand_in.make_url("/")), OPENAI_API_KEY="unused")
        await env.serve(hello, *activities_of(agent))
        greeting = (await http.get("/hello", params={"name": "Ada"})).json()
        streamed = [item.value async for item in env.client.handle("hello").stream(tokens)]
    assert [greeting] == streamed == ["Hello, Ada, from adk"], (greeting, streamed)
    # The run was replayed at each step, and yet each model call has one span.
    names = [span.name for span in spans.get_finished_spans()]
    assert (names.count("chat stand-in"), names.count("greeting")) == (2, 1), names
    print(greeting)


asyncio.run(main())
