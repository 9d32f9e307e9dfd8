"""A task's place in a trace. It follows from the first event, so every replica agrees on it."""

from msgspec import Struct

from handrail.core.model.events import TaskAccepted
from handrail.util.hashing import digest


class ParentSpan(Struct, frozen=True):
    trace_id: str
    span_id: str
    sampled: bool


def parent_of(accepted: TaskAccepted) -> ParentSpan | None:
    """The sender's span. Intake has dropped a `traceparent` that is malformed."""
    if not accepted.traceparent:
        return None
    _, trace, span, flags, *_ = accepted.traceparent.split("-")
    return ParentSpan(trace, span, bool(int(flags, 16) & 1))


def trace_id(accepted: TaskAccepted) -> str:
    # Hashed, because the run id is a part of every idempotency key.
    return parent.trace_id if (parent := parent_of(accepted)) else digest("trace", accepted.run_id)


def root_span_id(accepted: TaskAccepted) -> str:
    return digest("span", accepted.run_id)[:16]
