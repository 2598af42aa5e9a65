"""Decides which of pydantic-ai's errors are retried, and carries a model's errors back to the workflow."""

import contextlib
from collections.abc import Iterator
from typing import Any

from pydantic_ai.agent import AbstractAgent
from pydantic_ai.capabilities import ModelFallback, RetryOnModelErrors
from pydantic_ai.durable_exec import is_non_retryable, model_error_retry_after
from pydantic_ai.durable_exec._model_error_codec import decode_model_error, encode_model_error
from pydantic_ai.durable_exec._utils import streamed_before_failing
from pydantic_ai.exceptions import (
    ModelAPIError,
    ModelQuotaExceededError,
    ModelRequestRejectedError,
    ModelRequestTimeout,
)

from perdure.agents.json_forms import Json
from perdure.failures import ActivityError, ApplicationError, text_of

# The same request would get the same answer, or has used up its own deadline.
_FINAL = (ModelRequestRejectedError, ModelQuotaExceededError, ModelRequestTimeout)
_MAX_RETRY_AFTER_SECONDS = 600


@contextlib.contextmanager
def reporting_errors(agent: AbstractAgent[Any, Any]) -> Iterator[None]:
    """Wraps an attempt."""
    try:
        yield
    except Exception as error:
        is_final = _is_final(error)
        if not is_final and not isinstance(error, ModelAPIError):
            raise
        details = _details_for_workflow(error)
        raise ApplicationError(
            text_of(error),
            *details,
            type=type(error).__name__,
            non_retryable=is_final or (bool(details) and _handles_model_errors(agent)),
            retry_after=model_error_retry_after(error, maximum=_MAX_RETRY_AFTER_SECONDS),
        ) from error


def _details_for_workflow(error: Exception) -> list[Json]:
    # Another model must not take over in the middle of a response: only an activity's retry withdraws its tokens.
    if not isinstance(error, ModelAPIError) or streamed_before_failing(error):
        return []
    encoded = encode_model_error(error)
    return [{"model_error": encoded}] if encoded else []


def _handles_model_errors(agent: AbstractAgent[Any, Any]) -> bool:
    """Such a capability runs in the workflow, so it would never hear of an error that the activity keeps retrying."""
    capabilities: list[object] = []
    agent.root_capability.apply(capabilities.append)
    return any(isinstance(each, ModelFallback | RetryOnModelErrors) for each in capabilities)


def _is_final(error: BaseException) -> bool:
    if isinstance(error, ExceptionGroup):
        # As from a FallbackModel, which is worth another try if any of its models is.
        return all(map(_is_final, error.exceptions))
    return isinstance(error, _FINAL) or is_non_retryable(error)


@contextlib.contextmanager
def restoring_model_errors() -> Iterator[None]:
    """Wraps the wait for an activity. Hooks and fallbacks in the workflow know a model's errors by their classes."""
    try:
        yield
    except ActivityError as failed:
        match failed.cause:
            case ApplicationError(details=[{"model_error": encoded}]) if restored := decode_model_error(encoded):
                raise restored from failed
        raise
