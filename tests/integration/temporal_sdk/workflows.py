"""Workflows that several of these tests share."""

from temporalio import activity, workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from tests.integration.temporal_sdk.user import LONG

QUICK_RETRIES = RetryPolicy(initial_interval=LONG / 100_000)


@activity.defn
async def echo(text: str) -> str:
    return text


@workflow.defn
class Echo:
    @workflow.run
    async def run(self, text: str) -> str:
        return await workflow.execute_activity(echo, text, start_to_close_timeout=LONG)


@workflow.defn
class Inbox:
    """Collects words, and ends once it has "stop"."""

    def __init__(self):
        self.words = []

    @workflow.run
    async def run(self) -> list[str]:
        await workflow.wait_condition(lambda: "stop" in self.words)
        return self.words

    @workflow.signal
    def put(self, word: str):
        self.words.append(word)

    @workflow.query
    def peek(self) -> list[str]:
        return self.words

    @workflow.query
    def broken(self) -> str:
        raise ValueError("No answer")

    @workflow.update
    def add(self, word: str) -> int:
        if word == "fatal":
            raise ApplicationError("Could not add")
        self.words.append(word)
        return len(self.words)

    @add.validator
    def check(self, word: str):
        if not word:
            raise ValueError("Empty")

    @workflow.update
    async def await_word(self, word: str) -> int:
        await workflow.wait_condition(lambda: word in self.words)
        return self.words.index(word)
