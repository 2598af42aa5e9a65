"""A client holds back the starts that an overloaded host has just said it would refuse, and nothing else."""

import asyncio

import pytest
from temporalio.api.workflowservice import v1 as api

import perdure
from perdure.payloads import PayloadError
from perdure_protocol import calls
from perdure_protocol.endpoint import deadline
from perdure_protocol.errors import ResourceExhausted, Unavailable, from_status
from perdure_protocol.overload import Pushback, overloaded
from perdure_protocol.storage_limit import storage_limit
from perdure_protocol.tuning import Tuning
from tests.support.virtual_time import run_in_virtual_time

BUSY_ID, OTHER_ID = (
    next(id for id in map(str, range(100)) if Tuning(shards=2).shard_of("default", id) == shard) for shard in (0, 1)
)


class Server:
    """Gives these errors, in order, and then accepts every call."""

    def __init__(self, *errors):
        self.errors = list(errors)
        self.received = []

    async def call(self, call, request):
        self.received.append(call)
        self.deadline = deadline.get()
        if self.errors:
            raise from_status(self.errors.pop(0).to_status())
        return api.StartWorkflowExecutionResponse(run_id="run") if call is calls.START else call.response()


def busy(seconds=0.4):
    return overloaded("Too many starts.", Pushback(seconds, "10"))


def start(client, id=BUSY_ID):
    return client.start("any", task_queue="any", id=id)


async def refused_client(server):
    client = perdure.Client(server, patience=0)
    with pytest.raises(ResourceExhausted):
        await start(client)
    return client


@pytest.mark.parametrize("asked", [0.5, 3600])
def test_starts_are_refused_unsent_until_the_pause_ends_however_many_are_tried(asked):
    async def scene():
        server = Server(busy(asked))
        client = await refused_client(server)
        for _ in range(4):
            await asyncio.sleep(0.11)
            with pytest.raises(ResourceExhausted, match="Too many starts"):
                await client.execute("any", task_queue="any", id=BUSY_ID)
        assert server.received == [calls.START]
        await asyncio.sleep(0.11)
        assert (await start(client)).run_id == "run"

    run_in_virtual_time(scene())


def test_a_start_that_is_held_back_for_good_is_not_encoded():
    async def scene():
        client, unencodable = await refused_client(Server(busy())), object()
        with pytest.raises(ResourceExhausted):
            await client.start("any", unencodable, task_queue="any", id=BUSY_ID)
        with pytest.raises(PayloadError):
            await client.start("any", unencodable, task_queue="any", id=OTHER_ID)

    run_in_virtual_time(scene())


def test_other_calls_and_starts_for_other_hosts_are_sent():
    async def scene():
        server = Server(busy())
        client = await refused_client(server)
        await start(client, OTHER_ID)
        await client.handle(BUSY_ID).signal("any")
        await client.start("any", task_queue="any", id=BUSY_ID, signal="any")
        assert server.received[1:] == [calls.START, calls.SIGNAL, calls.SIGNAL_WITH_START]

    run_in_virtual_time(scene())


def test_another_kind_of_refusal_pauses_nothing():
    async def scene():
        client = await refused_client(Server(storage_limit("The store is full.")))
        assert (await start(client)).run_id == "run"

    run_in_virtual_time(scene())


def test_a_patient_client_waits_out_the_pause():
    async def scene():
        server, now = Server(busy()), asyncio.get_running_loop().time
        began = now()
        assert (await start(perdure.Client(server))).run_id == "run"
        assert len(server.received) == 2 and now() - began >= 0.4

    run_in_virtual_time(scene())


def test_a_start_that_may_have_taken_effect_is_always_sent_again():
    async def scene():
        server = Server(Unavailable("The reply was lost."), busy())
        assert (await start(perdure.Client(server, patience=0.2))).run_id == "run"
        assert len(server.received) == 3

    run_in_virtual_time(scene())


def test_a_client_with_no_patience_still_gives_its_one_attempt_time():
    async def scene():
        server = Server()
        await start(perdure.Client(server, patience=0))
        assert server.deadline is None

    run_in_virtual_time(scene())
