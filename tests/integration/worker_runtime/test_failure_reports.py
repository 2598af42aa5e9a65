"""A failure is reported whatever it holds, and a retry policy's errors cover their subclasses."""

import dataclasses
import logging
import math
from typing import Annotated

import pytest
from pydantic import AfterValidator, SecretStr

import perdure
from perdure.testing import Environment

ONCE = perdure.RetryPolicy(max_attempts=1)


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("It has no text")


class Falsy(Exception):
    def __len__(self):
        return 0


@dataclasses.dataclass
class Declined(perdure.ApplicationError):
    code: int


@dataclasses.dataclass
class Card:
    digits: int


def caused(error, cause):
    error.__cause__ = cause
    return error


def chain(length, make):
    error = None
    for _ in range(length):
        error = caused(make(), error)
    return error


def cycle():
    error = perdure.ApplicationError("Round")
    return caused(error, caused(KeyError("and round"), error))


# How to make each error, and what the failure that is read must show.
ERRORS = {
    "an exception as the message": (
        lambda: perdure.ApplicationError(ValueError("No")),
        lambda got: got.message == "No",
    ),
    "no message": (lambda: perdure.ApplicationError(None), lambda got: got.message == "None"),
    "a class as the type": (lambda: perdure.ApplicationError("No", type=KeyError), lambda got: got.type == "KeyError"),
    "surrogates": (
        lambda: perdure.ApplicationError("a\udcff", "b\udcff", type="c\udcff"),
        lambda got: got.message.startswith("a\\udcff (Its details were left out") and got.type == "c\\udcff",
    ),
    "a flag that is not a bool": (
        lambda: perdure.ApplicationError("No", non_retryable="yes"),
        lambda got: got.non_retryable is True,
    ),
    "an endless delay": (
        lambda: perdure.ApplicationError("No", retry_after=math.inf),
        lambda got: "retry_after was left out" in got.message,
    ),
    "details with no JSON form": (
        lambda: perdure.ApplicationError("No", {"lock": object()}),
        lambda got: "['lock']" in got.message and not got.details,
    ),
    "a secret detail": (
        lambda: perdure.ApplicationError("No", SecretStr("made-up")),
        lambda got: "is a secret" in got.message and not got.details,
    ),
    "a dataclass as a detail": (
        lambda: perdure.ApplicationError("No", Card(4)),
        lambda got: got.details == ({"digits": 4},) and "JSON form of a Card" in got.remote_traceback,
    ),
    "huge details": (
        lambda: perdure.ApplicationError("No", b"x" * 20_000_000, non_retryable=True),
        lambda got: "details were left out" in got.message and got.non_retryable,
    ),
    "details that are huge only together": (
        lambda: chain(2, lambda: perdure.ApplicationError("No", b"x" * 1_500_000)),
        lambda got: len(got.details[0]) == 1_500_000 and "details were left out" in got.cause.message,
    ),
    "a broken __str__": (Unprintable, lambda got: "Unprintable" in got.message),
    "a message with a broken __str__": (
        lambda: perdure.ApplicationError(Unprintable()),
        lambda got: "Unprintable" in got.message,
    ),
    "a falsy cause": (lambda: caused(Falsy("Outer"), Falsy("Inner")), lambda got: got.cause.message == "Inner"),
    "a subclass with its own __init__": (lambda: Declined(51), lambda got: str(got) == "Declined: 51"),
    "deep causes": (
        lambda: chain(200, lambda: perdure.ApplicationError("\N{GRINNING FACE}" * 16_000, type="x" * 100_000)),
        lambda got: got.cause.cause.message[0] == "\N{GRINNING FACE}",
    ),
    "cyclic causes": (cycle, lambda got: got.cause.cause.message == "Round"),
}

change = perdure.Update[[str], None]("change")
check = perdure.Update[[str], None]("check")
ask = perdure.Query[[str], None]("ask")


def throw(name):
    raise ERRORS[name][0]()


@perdure.activity(retry=ONCE)
async def on_the_loop(name: str) -> None:
    throw(name)


@perdure.activity(retry=ONCE)
def on_a_thread(name: str) -> None:
    throw(name)


@perdure.workflow(fails_on=[Unprintable, Falsy])
async def fails(where: str, name: str) -> None:
    if where == "workflow":
        throw(name)
    await {"loop": on_the_loop, "thread": on_a_thread}[where](name)


@perdure.workflow(fails_on=[Unprintable, Falsy])
async def handles() -> None:
    change.handler(throw)
    check.validator(throw)
    check.handler(lambda name: None)
    ask.handler(throw)
    await perdure.wait_until(lambda: False)


@pytest.fixture(autouse=True)
def _quiet_worker(monkeypatch):
    """pytest's log handler raises on a broken `__str__`, and pytest-xdist cannot send a log that has surrogates."""
    monkeypatch.setattr(logging.getLogger("perdure.worker"), "disabled", True)


@pytest.fixture
async def env():
    async with Environment() as environment:
        yield environment


@pytest.mark.parametrize("where", ["loop", "thread", "workflow"])
async def test_an_activity_or_a_workflow_reports_any_failure(env, where):
    await env.serve(fails, on_the_loop, on_a_thread)
    for name, (_, is_right) in ERRORS.items():
        with pytest.raises(perdure.WorkflowFailed) as raised:
            await env.execute(fails, where, name)
        got = raised.value.cause if where == "workflow" else raised.value.cause.cause
        assert isinstance(got, perdure.ApplicationError), name
        assert is_right(got), name


async def test_a_handler_reports_any_failure(env):
    await env.serve(handles)
    handle = await env.start(handles)
    for name, (_, is_right) in ERRORS.items():
        for update in (change, check):
            with pytest.raises(perdure.UpdateFailed) as raised:
                await handle.update(update, name)
            assert is_right(raised.value.cause), name
        with pytest.raises(perdure.QueryFailed):
            await handle.query(ask, name)


async def test_a_stall_is_reported_whatever_its_error_holds(env):
    @perdure.workflow
    async def buggy() -> None:
        raise caused(Unprintable(), KeyError("\udcff" * 100_000))

    await env.serve(buggy)
    assert "Unprintable" in str(await env.stall_of(await env.start(buggy)))


async def test_a_bug_in_an_arguments_validator_is_reported(env):
    @perdure.activity(name="weigh")
    async def weigh(grams: Annotated[int, AfterValidator(lambda grams: {}[grams])]) -> None: ...

    @perdure.workflow
    async def post() -> None:
        await perdure.activity_named("weigh", retry=ONCE)(1)

    await env.serve(post, weigh)
    with pytest.raises(perdure.WorkflowFailed) as raised:
        await env.execute(post)
    assert raised.value.root_cause.type == "KeyError"


@pytest.mark.parametrize(
    ("errors", "error", "attempts"),
    [
        ([OSError], FileNotFoundError, 1),
        (["LookupError"], KeyError, 1),
        ("KeyError", KeyError, 1),
        (ArithmeticError, ZeroDivisionError, 1),
        ([FileNotFoundError], OSError, 3),
        ("KeyError", type("K", (Exception,), {}), 3),
    ],
)
async def test_non_retryable_errors_cover_subclasses_and_may_be_one_name(env, errors, error, attempts):
    tried = []

    @perdure.activity(retry=perdure.RetryPolicy(max_attempts=3, non_retryable_errors=errors))
    async def read() -> None:
        tried.append(perdure.activity_info().attempt)
        raise error

    @perdure.workflow
    async def reader() -> None:
        await read()

    await env.serve(reader, read)
    with pytest.raises(perdure.WorkflowFailed) as raised:
        await env.execute(reader)
    assert (len(tried), raised.value.root_cause.type) == (attempts, error.__name__)


async def test_fails_on_and_a_starts_signal_may_be_bare(env):
    @perdure.workflow(fails_on=LookupError)
    async def waits() -> None:
        raise KeyError(await perdure.Signal[None]("go").receive())

    await env.serve(waits)
    with pytest.raises(perdure.WorkflowFailed, match="KeyError: None"):
        await env.execute(waits, signal="go")
    with pytest.raises(TypeError, match="'KeyError' is not one"):
        perdure.workflow(fails_on="KeyError")
