"""How one part calls another: directly in one process, over a stream between processes."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from google.protobuf.message import DecodeError, Message

from perdure_protocol.errors import CallError, Internal, InvalidArgument, Unimplemented
from perdure_protocol.proto.roles_pb2 import Partition

Request = TypeVar("Request", bound=Message)
Response = TypeVar("Response", bound=Message)

log = logging.getLogger(__name__)

# When the caller stops waiting, in the event loop's time. It follows a call from role to role.
deadline: ContextVar[float | None] = ContextVar("deadline", default=None)


@dataclass(slots=True, eq=False)
class Caller:
    """Who is at the other end of a call or a stream."""

    token: bytes = field(default=b"", repr=False)
    # The names in a client certificate that TLS has verified.
    certified: tuple[str, ...] = ()
    # The Kubernetes user, such as system:serviceaccount:NAMESPACE:NAME. Empty if the server does not authenticate.
    name: str = ""
    # What it has been allowed, in which namespace, so that a stream can be checked again.
    allowed: dict[tuple[str, Any], None] = field(default_factory=dict)


# None when the call is the server's own, such as the operator's or a batch operation's.
caller: ContextVar[Caller | None] = ContextVar("caller", default=None)


@dataclass(frozen=True, slots=True, eq=False)
class Call(Generic[Request, Response]):
    name: str
    request: type[Request]
    response: type[Response]


def define(request: type[Request], response: type[Response]) -> Call[Request, Response]:
    """The call that is named, as in Temporal's API, after its request."""
    return Call(request.__name__.removesuffix("Request"), request, response)


class Endpoint(Protocol):
    def call(self, call: Call[Request, Response], request: Request) -> Awaitable[Response]:
        """Raises CallError. Cancelling withdraws the call, which may have been applied already."""


class Routes(Protocol):
    """Finds the host that owns a thing. The endpoints wait out a move, for a while."""

    def history(self, namespace: str, workflow_id: str) -> Endpoint: ...

    def matching(self, partition: Partition) -> Endpoint: ...

    def history_hosts(self) -> Sequence[Endpoint]: ...

    def matching_hosts(self) -> Sequence[Endpoint]: ...


class Handlers:
    """The calls that a role serves."""

    def __init__(self) -> None:
        self._by_name: dict[str, tuple[Call[Any, Any], Callable[[Any], Awaitable[Any]]]] = {}

    def add(self, call: Call[Request, Response], handler: Callable[[Request], Awaitable[Response]]) -> None:
        self._by_name[call.name] = (call, handler)

    def call(self, call: Call[Request, Response], request: Request) -> Awaitable[Response]:
        return self._find(call.name)[1](request)

    async def answer(self, name: str, body: bytes) -> bytes:
        """Serves a call that came over the network. Raises nothing but CallError."""
        call, handler = self._find(name)
        try:
            request = call.request.FromString(body)
        except DecodeError as error:
            raise InvalidArgument(f"The request is not a {call.request.__name__}: {error}") from None
        try:
            response: Message = await handler(request)
        except CallError:
            raise
        except Exception as error:
            log.exception("%s failed", name)
            raise Internal(f"{name} failed with {type(error).__name__}; see the server's log.") from None
        return response.SerializeToString()

    def handler(self, call: Call[Request, Response]) -> Callable[[Request], Awaitable[Response]]:
        return self._find(call.name)[1]

    def calls(self) -> list[Call[Any, Any]]:
        return [call for call, _ in self._by_name.values()]

    async def supervise(self, who: Caller) -> None:
        """Runs beside a stream, and raises CallError if the stream must end."""
        await asyncio.get_running_loop().create_future()

    def _find(self, name: str) -> tuple[Call[Any, Any], Callable[[Any], Awaitable[Any]]]:
        try:
            return self._by_name[name]
        except KeyError:
            raise Unimplemented(f"Perdure does not implement {name[:100]}.") from None


class BearerEndpoint:
    """Calls the API in process, with only the rights of a bearer token."""

    def __init__(self, api: Endpoint, token: str) -> None:
        self._api = api
        self._caller = Caller(token.encode(errors="replace"))

    async def call(self, call: Call[Request, Response], request: Request) -> Response:
        before = caller.set(self._caller)
        try:
            return await self._api.call(call, request)
        finally:
            caller.reset(before)


class SerializingEndpoint:
    """Handlers in this process, whose caller shares no message with them and sees no error but CallError."""

    def __init__(self, handlers: Handlers) -> None:
        self._handlers = handlers

    async def call(self, call: Call[Request, Response], request: Request) -> Response:
        return call.response.FromString(await self._handlers.answer(call.name, request.SerializeToString()))


def time_left(most: float) -> float:
    """The seconds until the caller gives up."""
    ends = deadline.get()
    return most if ends is None else min(most, ends - asyncio.get_running_loop().time())


def long_poll_timeout(most: float) -> float:
    """The seconds that a long poll may wait and still answer before its caller gives up."""
    left = time_left(math.inf)
    return min(most, max(left - 1, left / 2))
