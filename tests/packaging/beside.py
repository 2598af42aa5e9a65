"""Runs a workflow in a process that also uses logfire, google-adk, pydantic-ai, FastAPI and Django."""

import asyncio
import importlib

import django
import httpx
import logfire
from django.conf import settings
from django.template import Context, Engine
from fastapi import FastAPI
from pydantic_ai import Agent
from pydantic_ai.models.test import TestModel

import perdure
from perdure_server.serve import serve
from perdure_server.settings import Settings

logfire.configure(send_to_logfire=False, console=False)
settings.configure()
django.setup()
adk_agent = importlib.import_module("google.adk.agents").LlmAgent(name="adk")


@perdure.activity
async def greet(name: str) -> str:
    with logfire.span("greeting"):
        answer = await Agent(TestModel(custom_output_text="Hello")).run(name)
    values = Context({"greeting": answer.output, "name": name, "agent": adk_agent.name})
    return Engine().from_string("{{ greeting }}, {{ name }}, from {{ agent }}").render(values)


@perdure.workflow
async def hello(name: str) -> str:
    return await greet(name)


async def main():
    app = FastAPI()

    @app.get("/hello")
    async def endpoint(name: str) -> str:
        return await client.execute(hello, name, task_queue="beside")

    async with (
        asyncio.timeout(60),
        serve(Settings(listen="127.0.0.1:0")) as server,
        await perdure.Client.connect(server.address) as client,
        perdure.Worker(client, task_queue="beside", workflows=[hello], activities=[greet]),
        httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as http,
    ):
        greeting = (await http.get("/hello", params={"name": "Ada"})).json()
    assert greeting == "Hello, Ada, from adk", greeting
    print(greeting)


asyncio.run(main())
