"""Receives OTLP/HTTP traces on loopback, and decodes them with OpenTelemetry's protobuf classes."""

import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from support.waiting import until


@dataclass
class Span:
    """One received span. `failure` is its status message, which is empty unless it failed."""

    name: str
    trace: str
    id: str
    parent: str
    attributes: dict
    failure: str
    resource: dict


class Collector:
    """A fake trace collector. `spans` holds the decoded spans, and `bytes` all the raw bodies."""

    def __init__(self):
        self.spans, self.bytes = [], b""
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                collector._receive(self.rfile.read(int(self.headers["Content-Length"])))
                self.send_response(200)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    async def first(self, name):
        """Waits for a span with this name, and returns the earliest to arrive."""
        return (await until(lambda: self.named(name)))[0]

    def _receive(self, body):
        self.bytes += body
        for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
            resource = _as_dict(batch.resource.attributes)
            for span in (span for scope in batch.scope_spans for span in scope.spans):
                ids = (span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex())
                attributes = _as_dict(span.attributes)
                self.spans.append(Span(span.name, *ids, attributes, span.status.message, resource))


def _as_dict(attributes):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in attributes}
