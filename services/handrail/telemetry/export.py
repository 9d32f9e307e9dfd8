"""Turns tracing on if the standard `OTEL_` environment variables ask for it."""

import logging
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager

from handrail.telemetry import spans

log = logging.getLogger(__name__)


@contextmanager
def traces_exported(service: str) -> Iterator[None]:
    """Exports spans while the block runs, and flushes the buffered spans when it ends."""
    if not _tracing_is_on():
        yield
        return
    from handrail.telemetry.otlp import Otlp

    try:
        sink = Otlp(service)
    except Exception as error:
        # `OTEL_` variables are often set for a whole cluster, so a bad one must not stop a service.
        log.error("no traces are sent: %s", error, extra={"event": "tracing_refused"})
        yield
        return
    with closing(sink), spans.sent_to(sink):
        yield


def setting(*names: str) -> str:
    """Returns the value of the first variable `OTEL_<name>` that is not empty, if there is one."""
    return next(filter(None, (os.environ.get(f"OTEL_{name}", "").strip() for name in names)), "")


def _tracing_is_on() -> bool:
    exporter_or_endpoint = setting(
        "TRACES_EXPORTER", "EXPORTER_OTLP_TRACES_ENDPOINT", "EXPORTER_OTLP_ENDPOINT"
    ).lower()
    return exporter_or_endpoint not in ("", "none") and setting("SDK_DISABLED").lower() != "true"
