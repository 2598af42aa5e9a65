"""The one way in: unary calls, the stream and the web page all reach Frontend's handlers through it."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from perdure_cluster.registry.namespaces import NamespaceRegistry
from perdure_operator.frontend.auth.review_cache import ReviewCache
from perdure_operator.frontend.auth.reviews import Reviewer, User, user_from_certificate
from perdure_operator.frontend.auth.task_tokens import TaskTokenSigner, token_fields
from perdure_protocol import calls, limits
from perdure_protocol.conversions import read_token
from perdure_protocol.endpoint import Call, Caller, Handlers, caller
from perdure_protocol.errors import InvalidArgument, NotFound, PermissionDenied, Unauthenticated
from perdure_protocol.rbac import CONFIGURE, OPERATE, Permission
from perdure_protocol.util.background import Background
from perdure_protocol.util.clock import SECOND, Clock

# With a stream's next check and the API server's own 10 s cache of tokens, a revocation takes at most 60 s.
REVIEW_TTL_SECONDS = 45.0
_CHECKS_PER_MEMORY = 9


class AuthInterceptor(Handlers):
    def __init__(
        self,
        frontend: Handlers,
        reviews: Reviewer,
        task_tokens: TaskTokenSigner,
        namespaces: NamespaceRegistry,
        clock: Clock,
        background: Background,
    ) -> None:
        super().__init__()
        self._reviews = reviews
        self._task_tokens = task_tokens
        self._namespaces = namespaces
        self._clock = clock
        self._users = ReviewCache(reviews.identify, REVIEW_TTL_SECONDS, background)
        self._grants = ReviewCache(self._decide, REVIEW_TTL_SECONDS, background)
        for call in frontend.calls():
            self.add(call, self._guard(call, partial(frontend.call, call)))

    async def answer(self, name: str, body: bytes) -> bytes:
        # First, so that a stranger's request is not even parsed.
        await self._identify(caller.get() or Caller())
        return await super().answer(name, body)

    async def supervise(self, who: Caller) -> None:
        """A call on a stream can stay open for ever, so what let it in is checked again."""
        while True:
            await asyncio.sleep(REVIEW_TTL_SECONDS / _CHECKS_PER_MEMORY)
            user = await self._identify(who)
            for namespace, right in list(who.allowed):
                await self._require(user, namespace, right)

    def _guard(self, call: Call[Any, Any], handler: Callable[[Any], Awaitable[Any]]) -> Callable[[Any], Awaitable[Any]]:
        rights = call.permissions
        namespace_of = _namespace_reader(call) if OPERATE not in rights else lambda request: ""
        arriving, leaving = token_fields(call.request.DESCRIPTOR), token_fields(call.response.DESCRIPTOR)

        async def guarded(request: Any) -> Any:
            who = caller.get() or Caller()
            user = await self._identify(who)
            namespace = namespace_of(request)
            for right in rights:
                await self._require(user, namespace, right)
                who.allowed[namespace, right] = None
            if arriving:
                for holder in arriving.holders(request):
                    self._task_tokens.verify(namespace, holder.task_token)
            response = await handler(request)
            if leaving:
                for holder in leaving.holders(response):
                    holder.task_token = self._task_tokens.sign(namespace, holder.task_token)
            return response

        return guarded

    async def _identify(self, who: Caller) -> User:
        if who.token:
            user = await self._users.get(who.token)
            if user is None:
                raise Unauthenticated("Kubernetes does not accept this token. It may have expired or been revoked.")
            if user.expires_at * SECOND <= self._clock.now():
                raise Unauthenticated("The token has expired.")
        elif (user := user_from_certificate(who.certified)) is None:
            raise Unauthenticated(
                "The client certificate names no ServiceAccount."
                if who.certified
                else "Present a ServiceAccount token: set PERDURE_TOKEN_FILE, or a Temporal client's API key."
            )
        who.name = user.name
        return user

    async def _require(self, user: User, namespace: str, right: Permission) -> None:
        if len(namespace) > limits.NAME_BYTES:
            raise InvalidArgument(f"The namespace is longer than {limits.NAME_BYTES} bytes.")
        if not await self._grants.get((user, namespace, right)):
            where = f"in the namespace {namespace}" if namespace else "in all namespaces"
            raise PermissionDenied(f"{user.name} may not {right} {where}.")

    async def _decide(self, question: tuple[User, str, Permission]) -> bool | None:
        _, namespace, right = question
        if not await self._reviews.allows(*question):
            return None
        # Not ahead of RegisterNamespace, which would find its work done.
        if namespace and right != CONFIGURE:
            await self._adopt(namespace)
        return True

    async def _adopt(self, namespace: str) -> None:
        """A Kubernetes namespace is a workflow namespace, with no step to register it."""
        try:
            await self._namespaces.get(namespace)
        except NotFound:
            if await self._reviews.has_namespace(namespace):
                await self._namespaces.ensure(namespace)


def _namespace_reader(call: Call[Any, Any]) -> Callable[[Any], str]:
    """An empty namespace needs the right in all of them."""
    fields = call.request.DESCRIPTOR.fields_by_name
    if call is calls.COMPLETE_AND_CONTINUE:
        return lambda request: _of_answer(request.activity if request.HasField("activity") else request.workflow_task)
    if "namespace" not in fields:
        return lambda request: ""
    return _of_answer if "task_token" in fields else lambda request: str(request.namespace)


def _of_answer(request: Any) -> str:
    if request.namespace:
        return str(request.namespace)
    token = read_token(request.task_token)
    return token.worker_namespace or token.namespace
