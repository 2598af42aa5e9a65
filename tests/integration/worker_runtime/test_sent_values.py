"""On every path that a value takes, it arrives or its sender is told."""

import math
from datetime import UTC, datetime

import pytest
from pydantic import BaseModel, SecretStr

import perdure
from tests.support.payments import Payment, Refund


class Limit(BaseModel):
    ceiling: float | None


class Login(BaseModel):
    phrase: SecretStr


REFUND = Refund(5, "broken")
MOMENT = datetime(2030, 1, 1, tzinfo=UTC)

paid = perdure.Signal[Payment]("paid")
pay = perdure.Update[[Payment], None]("pay")
compare = perdure.Query[[Payment], Payment]("compare")


@perdure.activity
async def charge(payment: Payment) -> None: ...


@perdure.workflow
async def till(payment: Payment) -> None:
    compare.handler(lambda payment: REFUND)
    await paid.receive()


async def test_a_client_is_refused_before_it_sends(env):
    await env.serve(till)
    handle = await env.start(till, Payment(1))
    for call, message in [
        (lambda: env.start(till, REFUND), "argument `payment` of till .* Refund"),
        (lambda: env.start("till", Login(phrase="made-up")), "Argument 1 of till .* phrase is a secret"),
        (lambda: env.start(till, Payment(1), memo={"due": MOMENT}), "value of due .* datetime"),
        (lambda: env.start(till, Payment(1), header={"key": SecretStr("made-up")}), "value of key .* secret"),
        (lambda: env.start(till, Payment(1), signal=(paid, REFUND)), "Refund"),
        (lambda: handle.signal(paid, REFUND), "Refund"),
        (lambda: handle.signal(paid), "not a valid Payment"),
        (lambda: handle.update(pay, REFUND), "Argument 1 of pay .* Refund"),
        (lambda: handle.query(compare, REFUND), "Argument 1 of compare .* Refund"),
    ]:
        with pytest.raises(perdure.PayloadError, match=message):
            await call()
    with pytest.raises(perdure.QueryFailed, match="Refund"):
        await handle.query(compare, Payment(1))


async def test_workflow_code_is_refused_and_may_go_on(env):
    @perdure.workflow
    async def sender() -> list[str]:
        async def set_memo():
            perdure.upsert_memo({"due": MOMENT})

        refusals = []
        for send in [
            lambda: charge(REFUND),
            lambda: charge.options(header={"due": MOMENT})(Payment(1)),
            lambda: perdure.activity_named("charge")(Login(phrase="made-up")),
            lambda: till(REFUND),
            set_memo,
        ]:
            try:
                await send()
            except perdure.PayloadError as error:
                refusals.append(str(error).partition(" cannot be sent")[0])
            await charge(Payment(1))
        return refusals

    await env.serve(sender, charge)
    assert await env.execute(sender) == [
        "The argument `payment` of charge",
        "The value of due",
        "Argument 1 of charge",
        "The argument `payment` of till",
        "The value of due",
    ]


@pytest.mark.parametrize(("hint", "result", "message"), [(int, None, "not a valid int"), (Payment, REFUND, "Refund")])
async def test_an_activity_with_a_wrong_result_fails_at_once(env, hint, result, message):
    @perdure.activity
    async def produce() -> hint:
        return result

    @perdure.workflow
    async def consumer() -> None:
        await produce()

    await env.serve(consumer, produce)
    with pytest.raises(perdure.WorkflowFailed, match=f"InvalidResult: produce returned a wrong result.*{message}"):
        await env.execute(consumer)


async def test_a_workflow_with_a_wrong_result_stalls(env):
    @perdure.workflow
    async def refund() -> Payment:
        return REFUND

    await env.serve(refund)
    assert "is of type Refund" in str(await env.stall_of(await env.start(refund)))


@pytest.mark.parametrize(
    ("detail", "message"),
    [({"at": MOMENT}, r"Detail 1 .*\['at'\] is of type datetime"), (b"x" * 3_000_000, "2 MiB")],
    ids=["changed", "huge"],
)
async def test_a_heartbeat_is_refused(env, detail, message):
    @perdure.activity(retry=perdure.RetryPolicy(max_attempts=1))
    async def crawl() -> None:
        perdure.heartbeat(detail)

    @perdure.workflow
    async def crawler() -> None:
        await crawl()

    await env.serve(crawler, crawl)
    with pytest.raises(perdure.WorkflowFailed, match=message):
        await env.execute(crawler)


async def test_infinity_arrives_by_name_and_by_declaration(env):
    @perdure.activity
    async def echo(limit: Limit) -> Limit:
        return limit

    @perdure.workflow
    async def relay(limit: Limit) -> Limit:
        return await echo(await perdure.activity_named("echo", returns=Limit)(limit))

    await env.serve(relay, echo)
    assert await env.execute(relay, Limit(ceiling=math.inf)) == Limit(ceiling=math.inf)
