"""Turns tracing on, if the standard variables ask for it."""

import logging
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager

from handrail.telemetry import spans

log = logging.getLogger(__name__)


@contextmanager
def traces_exported(service: str) -> Iterator[None]:
    """What is still buffered is sent when the block ends."""
    if not _wanted():
        yield
        return
    from handrail.telemetry.otlp import Otlp

    try:
        sink = Otlp(service)
    except Exception as error:  # These variables are often set for a whole cluster.
        log.error("no traces are sent: %s", error, extra={"event": "tracing_refused"})
        yield
        return
    with closing(sink), spans.sent_to(sink):
        yield


def setting(*names: str) -> str:
    """The first of these `OTEL_` variables that is not empty."""
    return next(filter(None, (os.environ.get(f"OTEL_{name}", "").strip() for name in names)), "")


def _wanted() -> bool:
    asked = setting(
        "TRACES_EXPORTER", "EXPORTER_OTLP_TRACES_ENDPOINT", "EXPORTER_OTLP_ENDPOINT"
    ).lower()
    return asked not in ("", "none") and setting("SDK_DISABLED").lower() != "true"
