"""A replay refuses exactly the values that the run refused, whichever release ran it."""

import asyncio
from pathlib import Path

import pytest

import perdure
from tests.support.histories import Recorder
from tests.unit.worker_runtime.released_values import Payment, Refund, lossy


@perdure.activity
async def pay(payment: Payment) -> None: ...


def test_a_history_whose_values_changed_on_the_way_replays():
    perdure.check_replay((Path(__file__).parent / "released" / "lossy-values.json").read_text(), [lossy])


def test_a_refusal_that_the_code_caught_replays():
    @perdure.workflow
    async def careful() -> None:
        await pay(Payment(1))
        for _ in range(2):
            try:
                await pay(Refund(5, "broken"))
            except perdure.PayloadError:
                await asyncio.sleep(1)

    with Recorder(careful) as run:
        assert run.task() == ["pay"]
        assert run.complete("pay").task() == ["marker_recorded", "timer 1"]
        assert run.fire().task() == ["timer 1"]
    perdure.check_replay(run.history, [careful])


def test_a_run_that_sent_a_changed_value_before_has_its_next_one_refused():
    def paying(payment):
        @perdure.workflow
        async def twice() -> None:
            await pay(payment)
            await pay(payment)

        return twice

    with Recorder(paying(Payment(1))) as earlier:
        earlier.task()
        earlier.complete("pay")
    with Recorder(paying(Refund(5, "broken"))) as upgraded:
        upgraded.history = earlier.history
        upgraded.executor.replay(earlier.history.events)
        with pytest.raises(perdure.PayloadError, match="is of type Refund"):
            upgraded.task()
