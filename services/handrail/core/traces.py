"""Derives a task's trace and span ids from its first event, so that all replicas agree."""

from msgspec import Struct

from handrail.core.model.events import TaskAccepted
from handrail.util.hashing import digest


class ParentSpan(Struct, frozen=True):
    trace_id: str
    span_id: str
    sampled: bool


def parent_of(accepted: TaskAccepted) -> ParentSpan | None:
    """Returns the submitter's span, if the task came with a `traceparent`."""
    if not accepted.traceparent:
        return None
    # Intake drops a malformed `traceparent`, so this one has all its parts.
    _, trace, span, flags, *_ = accepted.traceparent.split("-")
    return ParentSpan(trace, span, bool(int(flags, 16) & 1))


def trace_id(accepted: TaskAccepted) -> str:
    """Returns the id of the submitter's trace, or else an id that is derived from the run id."""
    # Traces must not reveal the run id, because idempotency keys are computed from it.
    return parent.trace_id if (parent := parent_of(accepted)) else digest("trace", accepted.run_id)


def root_span_id(accepted: TaskAccepted) -> str:
    return digest("span", accepted.run_id)[:16]
