"""A FastAPI service that starts a run, relays its stream as server-sent events, and hosts its worker.

    perdure server &
    uvicorn service:app
    curl -X PUT localhost:8000/answers/first --json '{"text": "Is it durable?"}'
    curl -N localhost:8000/answers/first/events

A browser's EventSource reconnects by itself with the last id that it saw, so the service may restart in mid-answer.
"""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import FastAPI, Header, HTTPException, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

import perdure

QUEUE = "answers"

tokens = perdure.Stream[str]("tokens")


class Question(BaseModel):
    text: str


@perdure.activity
async def write_answer(question: Question) -> str:
    """A real service would call a model here."""
    text = f"You asked: {question.text}"
    for word in text.split():
        tokens.publish(f"{word} ")
        await asyncio.sleep(0.05)
    return text


@perdure.workflow
async def answer(question: Question) -> str:
    return await write_answer(question)


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, perdure.Client]]:
    async with (
        await perdure.Client.connect() as client,
        perdure.Worker(client, task_queue=QUEUE, workflows=[answer], activities=[write_answer]),
    ):
        yield {"client": client}


app = FastAPI(lifespan=lifespan)


@app.put("/answers/{name}", status_code=202)
async def ask(name: str, question: Question, request: Request) -> None:
    """The name makes the workflow's id, so a repeated request starts nothing new."""
    client: perdure.Client = request.state.client
    with contextlib.suppress(perdure.AlreadyStarted):
        await client.start(answer, question, id=f"answer-{name}", task_queue=QUEUE, id_reuse="reject")


@app.get("/answers/{name}/events")
async def follow(name: str, request: Request, last_event_id: Annotated[int, Header(ge=-1)] = -1) -> StreamingResponse:
    client: perdure.Client = request.state.client
    handle = client.handle(f"answer-{name}", answer)
    try:
        await handle.describe()
    except perdure.NotFound:
        raise HTTPException(404, "There is no such answer.") from None
    return StreamingResponse(events(handle, last_event_id + 1), media_type="text/event-stream")


async def events(handle: perdure.Handle[str], offset: int) -> AsyncIterator[str]:
    async for entry in handle.stream(tokens, offset=offset):
        if isinstance(entry, perdure.Retry):
            # The next attempt writes the answer from its beginning, so the page must clear what it shows.
            yield f"id: {entry.offset}\nevent: restart\ndata: null\n\n"
        else:
            yield f"id: {entry.offset}\nevent: token\ndata: {json.dumps(entry.value)}\n\n"
    try:
        yield f"event: done\ndata: {json.dumps(await handle.result())}\n\n"
    except perdure.WorkflowFailed:
        yield "event: failed\ndata: null\n\n"
