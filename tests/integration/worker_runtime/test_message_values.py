"""Values and errors in signals by name, validators, continue-as-new and a run's retries."""

import functools
from typing import Annotated

import pydantic
import pytest

import perdure
from tests.support.payments import Payment, Refund

Hex = Annotated[
    int, pydantic.PlainValidator(lambda text: int(text, 16)), pydantic.PlainSerializer(lambda number: f"{number:x}")
]


async def test_a_signal_by_name_takes_a_dataclass(env):
    paid = perdure.Signal[Payment]("paid")

    @perdure.workflow
    async def till() -> Payment:
        with pytest.raises(perdure.PayloadError, match=r"The signal paid cannot be sent: .* Refund"):
            await paid.send("other", Refund(5, "broken"))
        return await paid.receive()

    await env.serve(till)
    assert await env.execute(till, signal=("paid", Payment(5))) == Payment(5)


async def test_continue_as_new_uses_the_workflows_hints(env):
    @perdure.workflow
    async def count(number: Hex, payment: Payment) -> int:
        if number <= 16:
            with pytest.raises(perdure.PayloadError, match=r"argument `payment` of count .* Refund"):
                perdure.continue_as_new(number, Refund(5, "broken"))
            perdure.continue_as_new(number + 1, payment)
        return number

    await env.serve(count)
    assert await env.execute(count, 15, Payment(5)) == 17


async def test_an_async_validator_under_a_decorator_never_lets_an_update_through(env):
    pay = perdure.Update[[], None]("pay")

    async def refuse() -> None:
        raise ValueError("No")

    @perdure.workflow
    async def till() -> None:
        with pytest.raises(TypeError, match="cannot wait"):
            pay.validator(functools.wraps(refuse)(lambda: refuse()))
        pay.validator(lambda: refuse())
        pay.handler(lambda: None)
        await perdure.wait_until(lambda: False)

    await env.serve(till)
    handle = await env.start(till)
    with pytest.raises(perdure.UpdateFailed, match="cannot wait"):
        await handle.update(pay)
    with pytest.raises(TypeError, match="list of arguments"):
        await handle.rerun("again", at=1, args="abc")


async def test_a_runs_non_retryable_errors_cover_subclasses(env):
    class Declined(perdure.ApplicationError): ...

    class Expired(Declined): ...

    @perdure.workflow
    async def pay() -> None:
        raise Expired(f"Attempt {perdure.info().attempt}")

    await env.serve(pay)
    with pytest.raises(perdure.WorkflowFailed, match="Attempt 1"):
        await env.execute(pay, retry=perdure.RetryPolicy(max_attempts=3, non_retryable_errors=[Declined]))
