"""Hands finished spans to the OpenTelemetry SDK. Imported only when traces are wanted."""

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

FLUSH_WITHIN = 3.0


class _Given(IdGenerator):
    """A span's ids are settled long before the SDK sees it, a root's even by another replica."""

    trace = span = 0

    def generate_trace_id(self) -> int:
        return self.trace

    def generate_span_id(self) -> int:
        return self.span


class Otlp:
    def __init__(self, service: str) -> None:
        own = {"service.name": f"handrail-{service}", "service.version": version("handrail")}
        resource = Resource.create(own).merge(OTELResourceDetector().detect())
        self._ids = _Given()
        self._provider = TracerProvider(
            resource=resource, id_generator=self._ids, shutdown_on_exit=False
        )
        self._provider.add_span_processor(BatchSpanProcessor(_exporter()))
        self._tracer = self._provider.get_tracer("handrail")

    def samples(self, task: TaskAccepted) -> bool:
        verdict = self._provider.sampler.should_sample(_sender(task), int(trace_id(task), 16), "")
        return verdict.decision is Decision.RECORD_AND_SAMPLE

    def take(self, span: Span) -> None:
        task = span.task
        self._ids.trace, self._ids.span = int(trace_id(task), 16), int(span.id, 16)
        attributes = {"handrail.tenant": task.tenant, "handrail.task.id": task.task_id}
        made = self._tracer.start_span(
            span.name,
            _under(trace_id(task), span.parent, True, False) if span.parent else _sender(task),
            trace.SpanKind[span.kind],
            attributes | {name: v for name, v in span.attributes.items() if v is not None},
            start_time=span.began,
        )
        if span.failure is not None:
            made.set_status(trace.StatusCode.ERROR, span.failure)
        made.end()

    def close(self) -> None:
        """The SDK would wait half a minute for a collector that is down."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(FLUSH_WITHIN)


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


def _sender(task: TaskAccepted) -> Context:
    parent = parent_of(task)
    return _under(parent.trace_id, parent.span_id, parent.sampled, True) if parent else Context()


def _under(trace_hex: str, span_hex: str, sampled: bool, remote: bool) -> Context:
    ids = trace.SpanContext(
        int(trace_hex, 16), int(span_hex, 16), remote, trace.TraceFlags(sampled)
    )
    return trace.set_span_in_context(trace.NonRecordingSpan(ids), Context())
