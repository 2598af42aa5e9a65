"""Failures as a definition sees them."""

from perdure.definitions.progress import Error
from perdure.failures import ActivityError, ApplicationError, ChildError, Failure, TimedOut
from perdure.payloads import PayloadError
from perdure_model.definition.expression.meter import ExpressionError
from perdure_model.definition.summary import TIMED_OUT

STEP_ERRORS = (Failure, ExpressionError, PayloadError)
RECURSION_LIMIT = "RecursionLimit"
TOO_MANY_GROUPS = "TooManyGroups"

_MAX_MESSAGE_LENGTH = 4000


class StepFailed(Exception):
    """Ends the steps of a group."""

    def __init__(self, error: Error) -> None:
        self.error = error

    @property
    def innermost_cause(self) -> BaseException | None:
        return self.__cause__.__cause__ if isinstance(self.__cause__, GroupFailed) else self.__cause__


class GroupFailed(ApplicationError):
    """The failure of the step that ran a group. It keeps the innermost error, however deep the groups are."""

    def __init__(self, error: Error, path: str) -> None:
        # Retries at every level of a runaway recursion would multiply.
        is_runaway = error["type"] in (RECURSION_LIMIT, TOO_MANY_GROUPS)
        super().__init__(error["message"], type=error["type"], non_retryable=is_runaway)
        self.error = error.copy()
        self.error.setdefault("path", path)


def explain(error: Exception) -> tuple[str, str]:
    """A failure's message and type."""
    error = _innermost(error)
    if isinstance(error, ApplicationError):
        return error.message, "Timeout" if error.type == TIMED_OUT else error.type
    return str(error), "Timeout" if isinstance(error, TimedOut) else type(error).__name__


def step_error(cause: Exception, step: str | None, index: int | None = None) -> Error:
    if isinstance(cause, GroupFailed):
        return {**cause.error, "step": step}
    message, kind = explain(cause)
    prefix = "" if index is None else f"item {index}: "
    error = Error(message=prefix + message[:_MAX_MESSAGE_LENGTH], type=kind[:200], step=step)
    match _innermost(cause):
        case ApplicationError(details=[{"exitCode": int(code)}, *_], type="JobFailed"):
            error["exitCode"] = code
    return error


def _innermost(error: Exception) -> Exception:
    while isinstance(error, ActivityError | ChildError) and isinstance(error.cause, Exception):
        error = error.cause
    return error
