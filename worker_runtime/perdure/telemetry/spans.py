"""Spans for calls, workflow tasks and activities. Their names and their header are those of Temporal's SDKs.

None is made by workflow code. A task's span is made as its commands are sent, which a replay never does.
"""

import contextlib
import hashlib
from collections.abc import Awaitable, Iterator
from operator import attrgetter
from typing import Any

from opentelemetry import trace
from opentelemetry.baggage.propagation import W3CBaggagePropagator
from opentelemetry.context import Context, attach, detach
from opentelemetry.propagators.composite import CompositePropagator
from opentelemetry.trace import NonRecordingSpan, Span, SpanContext, SpanKind, StatusCode, TraceFlags
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from temporalio.api.common.v1 import Header

from perdure.activity_context import ActivityInfo
from perdure.codecs.codec import CodecError
from perdure.failures import text_of
from perdure.payloads import ANY, PayloadError
from perdure.replay.instance import PendingCommand, WorkflowInstance
from perdure_protocol import calls
from perdure_protocol.endpoint import Call
from perdure_protocol.names import TRACE_HEADER

_PROPAGATOR = CompositePropagator([TraceContextTextMapPropagator(), W3CBaggagePropagator()])
_START_FIELDS = attrgetter("workflow_type.name", "workflow_id", "header")
# A span's name, and where the request keeps its subject, its workflow id and its header.
_CALLS: dict[Call[Any, Any], tuple[str, Any]] = {
    calls.START: ("StartWorkflow", _START_FIELDS),
    calls.SIGNAL_WITH_START: ("SignalWithStartWorkflow", _START_FIELDS),
    calls.SIGNAL: ("SignalWorkflow", attrgetter("signal_name", "workflow_execution.workflow_id", "header")),
    calls.QUERY: ("QueryWorkflow", attrgetter("query.query_type", "execution.workflow_id", "query.header")),
    calls.UPDATE: (
        "StartWorkflowUpdate",
        attrgetter("request.input.name", "workflow_execution.workflow_id", "request.input.header"),
    ),
}
_PROPAGATING_COMMANDS = (
    "schedule_activity_task_command_attributes",
    "start_child_workflow_execution_command_attributes",
    "signal_external_workflow_execution_command_attributes",
)


class Spans:
    def __init__(self, provider: trace.TracerProvider) -> None:
        self._tracer = provider.get_tracer("perdure")
        self._sampler = getattr(provider, "sampler", None)

    @contextlib.contextmanager
    def of_call(self, call: Call[Any, Any], request: Any) -> Iterator[None]:
        if call not in _CALLS:
            yield
            return
        operation, parts = _CALLS[call]
        subject, workflow_id, header = parts(request)
        ids = {"temporalWorkflowID": workflow_id}
        with self._tracer.start_as_current_span(f"{operation}:{subject}", kind=SpanKind.CLIENT, attributes=ids):
            _write(header, None)
            yield

    def of_workflow_task(
        self, run: WorkflowInstance, issued: list[PendingCommand], error: BaseException | None = None
    ) -> None:
        """Records a workflow task's span, and makes it the parent of the activities, children and signals sent."""
        name = f"RunWorkflow:{run.started.workflow_type.name}"
        parent = _read(run.started.header) or self._root_of(run, name)
        ids = {"temporalWorkflowID": run.workflow_id, "temporalRunID": run.run_id}
        span = self._tracer.start_span(name, parent, SpanKind.SERVER, ids)
        context = trace.set_span_in_context(span, parent)
        for pending in issued:
            kind = pending.command.WhichOneof("attributes")
            if kind in _PROPAGATING_COMMANDS:
                _write(getattr(pending.command, kind).header, context)
            elif kind == "fail_workflow_execution_command_attributes":
                span.set_status(StatusCode.ERROR, getattr(pending.command, kind).failure.message)
        _end(span, error)

    async def of_activity(
        self, info: ActivityInfo, header: Header, attempt: Awaitable[BaseException | None]
    ) -> BaseException | None:
        """Spans that the activity's code makes are children of this one."""
        parent = _read(header) or Context()
        ids: dict[str, str | int] = {"temporalWorkflowID": info.workflow_id, "temporalRunID": info.run_id}
        ids |= {"temporalActivityID": info.activity_id, "attempt": info.attempt}
        span = self._tracer.start_span(f"RunActivity:{info.name}", parent, SpanKind.SERVER, ids)
        token, error = attach(trace.set_span_in_context(span, parent)), None
        try:
            error = await attempt
            return error
        finally:
            detach(token)
            _end(span, error)

    def trace_id(self) -> str:
        current = trace.get_current_span().get_span_context()
        return trace.format_trace_id(current.trace_id) if current.is_valid else ""

    def _root_of(self, run: WorkflowInstance, name: str) -> Context:
        """For a run that was started with no trace, as by kubectl: every worker derives the same one from its id."""
        digest = hashlib.sha256((run.started.first_execution_run_id or run.run_id).encode()).digest()
        trace_id, span_id = int.from_bytes(digest[:16]), int.from_bytes(digest[16:24])
        sampled = not self._sampler or self._sampler.should_sample(Context(), trace_id, name).decision.is_sampled()
        flags = TraceFlags(TraceFlags.SAMPLED if sampled else TraceFlags.DEFAULT)
        return trace.set_span_in_context(NonRecordingSpan(SpanContext(trace_id, span_id, True, flags)), Context())


# Compared by identity, since some providers, such as logfire's, cannot be hashed.
_latest: tuple[trace.TracerProvider, Spans] | None = None


def spans_if_provided() -> Spans | None:
    global _latest
    provider = trace.get_tracer_provider()
    if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
        return None
    if _latest is None or _latest[0] is not provider:
        _latest = provider, Spans(provider)
    return _latest[1]


def _end(span: Span, error: BaseException | None) -> None:
    if error is not None:
        # record_exception calls the error's __str__, and a broken one must not keep the failure from being reported.
        with contextlib.suppress(Exception):
            span.record_exception(error)
        span.set_status(StatusCode.ERROR, f"{type(error).__name__}: {text_of(error)}")
    span.end()


def _write(header: Header, context: Context | None) -> None:
    carrier: dict[str, str] = {}
    _PROPAGATOR.inject(carrier, context)
    if carrier:
        ANY.encode(carrier, header.fields[TRACE_HEADER])


def _read(header: Header) -> Context | None:
    """Any client can write a header, and a bad one must not stall the run."""
    try:
        carrier = ANY.decode(header.fields[TRACE_HEADER]) if TRACE_HEADER in header.fields else None
    except (PayloadError, CodecError):
        return None
    if not isinstance(carrier, dict):
        return None
    return _PROPAGATOR.extract({key: value for key, value in carrier.items() if isinstance(value, str)}, Context())
