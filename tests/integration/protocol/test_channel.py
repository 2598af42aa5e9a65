"""A channel's dialing, on uvloop, which servers and workers run on."""

import asyncio
import socket

import pytest
import uvloop

from perdure_protocol.errors import Moved
from perdure_protocol.stream.keepalive import PEER
from perdure_protocol.transport.channel import Channel
from perdure_protocol.transport.client import ClientConnection


def test_a_dial_that_is_given_up_as_it_connects_leaves_nothing_behind(monkeypatch):
    made, errors = [], []
    connection_made = ClientConnection.connection_made

    async def dial(address):
        asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
        channel = Channel(address, None, PEER, 60)

        def give_up(connection, transport):
            channel._dialing.cancel()
            channel._is_closed = True
            connection_made(connection, transport)
            made.append(connection)

        monkeypatch.setattr(ClientConnection, "connection_made", give_up)
        with pytest.raises(Moved):
            await channel.connect()
        await channel.close()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        uvloop.run(dial(f"127.0.0.1:{listener.getsockname()[1]}"))

    assert [connection.is_closed for connection in made] == [True]
    assert errors == []
