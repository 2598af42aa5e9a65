"""Spans for calls, workflow tasks and activities. Their names and their header are those of Temporal's SDKs.

None is made by workflow code. A task's span is made as its commands are sent, which a replay never does.
"""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from opentelemetry import trace
from opentelemetry.baggage.propagation import W3CBaggagePropagator
from opentelemetry.context import Context, attach, detach
from opentelemetry.propagators.composite import CompositePropagator
from opentelemetry.trace import NonRecordingSpan, Span, SpanContext, SpanKind, StatusCode, TraceFlags
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from perdure.activity_context import FinishesElsewhere, activity_info
from perdure.codecs.codec import CodecError
from perdure.failures import text_of
from perdure.middleware import SENDING_COMMANDS, HeaderValues, Operation
from perdure.payloads import PayloadError
from perdure.replay.instance import PendingCommand, WorkflowInstance
from perdure_protocol.names import TRACE_HEADER

_PROPAGATOR = CompositePropagator([TraceContextTextMapPropagator(), W3CBaggagePropagator()])
_CLIENT_SPANS = {
    "start_workflow": "StartWorkflow",
    "signal_with_start_workflow": "SignalWithStartWorkflow",
    "signal_workflow": "SignalWorkflow",
    "query_workflow": "QueryWorkflow",
    "update_workflow": "StartWorkflowUpdate",
}


class Spans:
    """With encryption on, a span gives only the type of an error, since its message may quote a value."""

    def __init__(self, provider: trace.TracerProvider, encrypts: bool) -> None:
        self._encrypts = encrypts
        self._tracer = provider.get_tracer("perdure")
        self._sampler = getattr(provider, "sampler", None)

    def __call__(self, operation: Operation) -> contextlib.AbstractContextManager[object]:
        """The middleware for client calls and activities."""
        return self._of_activity(operation) if operation.kind == "run_activity" else self._of_call(operation)

    @contextlib.contextmanager
    def _of_call(self, operation: Operation) -> Iterator[None]:
        name, ids = f"{_CLIENT_SPANS[operation.kind]}:{operation.name}", {"temporalWorkflowID": operation.workflow_id}
        with self._tracer.start_as_current_span(
            name, kind=SpanKind.CLIENT, attributes=ids, record_exception=False, set_status_on_exception=False
        ) as span:
            _write(operation.header, None)
            try:
                yield
            except Exception as error:
                self._record(span, error)
                raise

    def of_workflow_task(
        self, run: WorkflowInstance, issued: list[PendingCommand], error: BaseException | None = None
    ) -> None:
        """Records a workflow task's span, and makes it the parent of the activities, children and signals sent."""
        name = f"RunWorkflow:{run.started.workflow_type.name}"
        parent = _read(HeaderValues(run.started.header)) or self._root_of(run, name)
        ids = {"temporalWorkflowID": run.workflow_id, "temporalRunID": run.run_id}
        span = self._tracer.start_span(name, parent, SpanKind.SERVER, ids)
        context = trace.set_span_in_context(span, parent)
        for pending in issued:
            kind = pending.command.WhichOneof("attributes")
            if kind and kind in SENDING_COMMANDS:
                _write(HeaderValues(getattr(pending.command, kind).header), context)
            elif kind == "fail_workflow_execution_command_attributes":
                failure = getattr(pending.command, kind).failure
                text = failure.application_failure_info.type if self._encrypts else failure.message
                span.set_status(StatusCode.ERROR, text)
        self._end(span, error)

    def _of_activity(self, operation: Operation) -> contextlib.ExitStack:
        """Spans that the activity's code makes are children of this one."""
        info, parent = activity_info(), _read(operation.header) or Context()
        ids: dict[str, str | int] = {"temporalWorkflowID": info.workflow_id, "temporalRunID": info.run_id}
        ids |= {"temporalActivityID": info.activity_id, "attempt": info.attempt}
        span = self._tracer.start_span(f"RunActivity:{info.name}", parent, SpanKind.SERVER, ids)
        stack = contextlib.ExitStack()
        stack.push(lambda _kind, error, _trace: self._end(span, error))
        stack.callback(detach, attach(trace.set_span_in_context(span, parent)))
        return stack

    def trace_id(self) -> str:
        current = trace.get_current_span().get_span_context()
        return trace.format_trace_id(current.trace_id) if current.is_valid else ""

    def _end(self, span: Span, error: BaseException | None) -> None:
        if error is not None and not isinstance(error, FinishesElsewhere):
            self._record(span, error)
        span.end()

    def _record(self, span: Span, error: BaseException) -> None:
        if self._encrypts:
            span.set_status(StatusCode.ERROR, type(error).__name__)
            return
        # record_exception calls the error's __str__, and a broken one must not keep the failure from being reported.
        with contextlib.suppress(Exception):
            span.record_exception(error)
        span.set_status(StatusCode.ERROR, f"{type(error).__name__}: {text_of(error)}")

    def _root_of(self, run: WorkflowInstance, name: str) -> Context:
        """For a run that was started with no trace, as by kubectl: every worker derives the same one from its id."""
        digest = hashlib.sha256((run.started.first_execution_run_id or run.run_id).encode()).digest()
        trace_id, span_id = int.from_bytes(digest[:16]), int.from_bytes(digest[16:24])
        sampled = not self._sampler or self._sampler.should_sample(Context(), trace_id, name).decision.is_sampled()
        flags = TraceFlags(TraceFlags.SAMPLED if sampled else TraceFlags.DEFAULT)
        return trace.set_span_in_context(NonRecordingSpan(SpanContext(trace_id, span_id, True, flags)), Context())


# Compared by identity, since some providers, such as logfire's, cannot be hashed.
_latest: tuple[trace.TracerProvider, dict[bool, Spans]] | None = None


def spans_if_provided(encrypts: bool) -> Spans | None:
    global _latest
    provider = trace.get_tracer_provider()
    if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
        return None
    if _latest is None or _latest[0] is not provider:
        _latest = provider, {each: Spans(provider, each) for each in (False, True)}
    return _latest[1][encrypts]


def _write(header: MutableMapping[str, Any], context: Context | None) -> None:
    carrier: dict[str, str] = {}
    _PROPAGATOR.inject(carrier, context)
    if carrier:
        header[TRACE_HEADER] = carrier


def _read(header: Mapping[str, Any]) -> Context | None:
    """Any client can write a header, and a bad one must not stall the run."""
    try:
        carrier = header.get(TRACE_HEADER)
    except (PayloadError, CodecError):
        return None
    if not isinstance(carrier, dict):
        return None
    return _PROPAGATOR.extract({key: value for key, value in carrier.items() if isinstance(value, str)}, Context())
