"""Hands finished spans to the OpenTelemetry SDK. It is imported only if tracing is on."""

import threading
from importlib.metadata import version

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import Decision

from handrail.core.model.events import TaskAccepted
from handrail.core.traces import parent_of, trace_id
from handrail.sdk.fields import require_http_url
from handrail.telemetry.export import setting
from handrail.telemetry.spans import Span

FLUSH_TIMEOUT_SECONDS = 3.0


class _PresetIds(IdGenerator):
    """Gives the SDK the ids that a span already has, instead of random ones.

    The SDK sees a span only once it has ended. By then other spans, even on other replicas, may
    have named its id as their parent.
    """

    trace = span = 0

    def generate_trace_id(self) -> int:
        return self.trace

    def generate_span_id(self) -> int:
        return self.span


class Otlp:
    """Samples and exports spans, as the `OTEL_` environment variables configure."""

    def __init__(self, service: str) -> None:
        defaults = {"service.name": f"handrail-{service}", "service.version": version("handrail")}
        resource = Resource.create(defaults).merge(OTELResourceDetector().detect())
        self._ids = _PresetIds()
        self._provider = TracerProvider(
            resource=resource, id_generator=self._ids, shutdown_on_exit=False
        )
        self._provider.add_span_processor(BatchSpanProcessor(_exporter()))
        self._tracer = self._provider.get_tracer("handrail")

    def samples(self, task: TaskAccepted) -> bool:
        sampling = self._provider.sampler.should_sample(
            _sender_context(task), int(trace_id(task), 16), ""
        )
        return sampling.decision is Decision.RECORD_AND_SAMPLE

    def export(self, span: Span) -> None:
        task = span.task
        self._ids.trace = int(trace_id(task), 16)
        self._ids.span = int(span.id, 16)
        if span.parent:
            parent = _parent_context(trace_id(task), span.parent, sampled=True, remote=False)
        else:
            parent = _sender_context(task)
        attributes = {"handrail.tenant": task.tenant, "handrail.task.id": task.task_id}
        sdk_span = self._tracer.start_span(
            span.name,
            parent,
            trace.SpanKind[span.kind],
            attributes | {name: v for name, v in span.attributes.items() if v is not None},
            start_time=span.start_ns,
        )
        if span.failure is not None:
            sdk_span.set_status(trace.StatusCode.ERROR, span.failure)
        sdk_span.end()

    def close(self) -> None:
        """Flushes the buffered spans, but gives up sooner than the SDK's 30 s."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(FLUSH_TIMEOUT_SECONDS)


def _exporter() -> SpanExporter:
    kind = setting("TRACES_EXPORTER").lower() or "otlp"
    if kind == "console":
        return ConsoleSpanExporter()
    if kind != "otlp":
        raise ValueError("OTEL_TRACES_EXPORTER must be otlp, console or none")
    protocol = setting("EXPORTER_OTLP_TRACES_PROTOCOL", "EXPORTER_OTLP_PROTOCOL")
    if protocol not in ("", "http/protobuf"):
        raise ValueError("OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf, usually on port 4318")
    if endpoint := setting("EXPORTER_OTLP_TRACES_ENDPOINT", "EXPORTER_OTLP_ENDPOINT"):
        try:
            require_http_url(endpoint)
        except ValueError as error:
            raise ValueError(f"OTEL_EXPORTER_OTLP_ENDPOINT {error}") from None
    return OTLPSpanExporter()


def _sender_context(task: TaskAccepted) -> Context:
    """Returns the context of the task's `traceparent`, or an empty context if it has none."""
    if (parent := parent_of(task)) is None:
        return Context()
    return _parent_context(parent.trace_id, parent.span_id, parent.sampled, remote=True)


def _parent_context(trace_hex: str, span_hex: str, sampled: bool, remote: bool) -> Context:
    ids = trace.SpanContext(
        int(trace_hex, 16), int(span_hex, 16), remote, trace.TraceFlags(sampled)
    )
    return trace.set_span_in_context(trace.NonRecordingSpan(ids), Context())
