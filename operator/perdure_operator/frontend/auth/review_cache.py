"""Kubernetes' answers, remembered briefly and asked for again before they lapse."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

from perdure_protocol.errors import CallError, ResourceExhausted
from perdure_protocol.util.background import Background

Question = TypeVar("Question", bound=Hashable)
Answer = TypeVar("Answer")

log = logging.getLogger(__name__)

_REFUSAL_SECONDS = 1
_RETRY_SECONDS = 1
_MAX_ENTRIES = 20_000
# Bounds the load that made-up tokens can put on the API server. Renewals do not count against it.
_MAX_IN_FLIGHT = 200


@dataclass(slots=True)
class _CachedReview(Generic[Answer]):
    answer: Answer | None
    renew_at: float
    lapses_at: float


class ReviewCache(Generic[Question, Answer]):
    """None is a refusal. Callers with the same question share one request."""

    def __init__(self, ask: Callable[[Question], Awaitable[Answer | None]], seconds: float, background: Background):
        self._ask = ask
        self._seconds = seconds
        self._background = background
        self._time = asyncio.get_running_loop().time
        self._granted: dict[Question, _CachedReview[Answer]] = {}
        # Apart, so that a flood of refusals cannot push the grants out.
        self._refused: dict[Question, _CachedReview[Answer]] = {}
        self._open: dict[Question, asyncio.Task[Answer | CallError | None]] = {}

    async def get(self, question: Question) -> Answer | None:
        kept, now = self._granted.get(question) or self._refused.get(question), self._time()
        if kept and now < kept.lapses_at:
            if now > kept.renew_at:
                kept.renew_at = now + _RETRY_SECONDS
                self._request(question)
            return kept.answer
        if len(self._open) >= _MAX_IN_FLIGHT and question not in self._open and question not in self._granted:
            raise ResourceExhausted("Too many callers are waiting to be checked. Try again.")
        answer = await asyncio.shield(self._request(question))
        if isinstance(answer, CallError):
            raise type(answer)(answer.message)
        return answer

    def _request(self, question: Question) -> asyncio.Task[Answer | CallError | None]:
        if question not in self._open:
            self._open[question] = self._background.spawn(self._learn(question))
        return self._open[question]

    async def _learn(self, question: Question) -> Answer | CallError | None:
        asked_at = self._time()
        try:
            answer = await self._ask(question)
        except CallError as error:
            log.warning("%s", error)
            return error
        finally:
            del self._open[question]
        self._granted.pop(question, None)
        self._refused.pop(question, None)
        if answer is None:
            shelf, lapses_at = self._refused, self._time() + _REFUSAL_SECONDS
            shelf[question] = _CachedReview(None, lapses_at, lapses_at)
        else:
            shelf = self._granted
            shelf[question] = _CachedReview(answer, asked_at + self._seconds / 3, asked_at + self._seconds)
        while shelf and (len(shelf) > _MAX_ENTRIES or shelf[next(iter(shelf))].lapses_at < asked_at):
            del shelf[next(iter(shelf))]
        return answer
