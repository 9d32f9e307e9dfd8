"""Records spans, and tracks which task the running code is working on.

Spans go to Handrail's own tracer provider. The global provider is not used, because libraries
report to it, and their spans quote whole error messages, which may hold task content.
"""

import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal, Protocol, Self, TypeAlias

from handrail.core.model.events import TaskAccepted
from handrail.core.traces import root_span_id, trace_id

Kind: TypeAlias = Literal["INTERNAL", "CLIENT", "SERVER", "CONSUMER"]
Attributes: TypeAlias = dict[str, str | int | float | list[str] | None]


class Sink(Protocol):
    """Decides which tasks are traced, and receives their finished spans."""

    def samples(self, task: TaskAccepted) -> bool: ...
    def export(self, span: "Span") -> None: ...


@dataclass(slots=True)
class Span:
    """Holds one span. In a `with` block it is the current span, and it ends with the block."""

    task: TaskAccepted
    id: str
    parent: str | None = None  # The parent's id, or None for the task's root span.
    name: str = ""
    kind: Kind = "INTERNAL"
    attributes: Attributes = field(default_factory=dict)
    start_ns: int = field(default_factory=time.time_ns)
    failure: str | None = None
    _outer: "Span | None" = None  # The span that was current before this span's `with` block.

    def child(self, name: str, attributes: Attributes, kind: Kind = "INTERNAL") -> "Span":
        return Span(
            task=self.task,
            id=f"{random.getrandbits(64):016x}",
            parent=self.id,
            name=name,
            kind=kind,
            attributes=attributes,
        )

    def fail(self, error_type: str, message: str) -> None:
        """Marks the span as failed. The first failure is kept, as it is nearest the cause."""
        if self.failure is None:
            self.attributes["error.type"] = error_type
            self.failure = message

    def end(self) -> None:
        if _sink:
            _sink.export(self)

    def __enter__(self) -> Self:
        self._outer = _span.get()
        _span.set(self)
        return self

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        _span.set(self._outer)
        if raised and issubclass(raised, Exception):
            self.fail(raised.__name__, f"it raised {raised.__name__}")
        elif raised:
            self.attributes["handrail.cancelled"] = True
        self.end()


class _Unrecorded:
    """Replaces a span in a `with` statement when the task is not traced."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass


_UNRECORDED = _Unrecorded()
_sink: Sink | None = None
_task: ContextVar[TaskAccepted | None] = ContextVar("task", default=None)
_span: ContextVar[Span | None] = ContextVar("span", default=None)

current_task = _task.get
current = _span.get


@contextmanager
def sent_to(sink: Sink) -> Iterator[None]:
    """Sends finished spans to `sink` while the block runs."""
    global _sink
    _sink = sink
    try:
        yield
    finally:
        _sink = None


def root(task: TaskAccepted) -> Span | None:
    """Returns the task's root span, or None if the task is not traced."""
    return Span(task, root_span_id(task)) if _sink and _sink.samples(task) else None


def set_current_task(task: TaskAccepted) -> None:
    """Attributes later logs and spans of this asyncio task, and of its children, to `task`."""
    _task.set(task)
    _span.set(root(task))


def span(name: str, kind: Kind = "INTERNAL") -> Span | _Unrecorded:
    """Returns a child of the current span. In `with … as`, it gives None if nothing is traced."""
    parent = _span.get()
    return parent.child(name, {}, kind) if parent else _UNRECORDED


def traceparent() -> str | None:
    """Returns the W3C `traceparent` for an outgoing call.

    If the task was not sampled, the value says so. If tracing is off, it is the submitter's value.
    """
    if current_span := _span.get():
        return f"00-{trace_id(current_span.task)}-{current_span.id}-01"
    task = _task.get()
    if task and _sink:
        return f"00-{trace_id(task)}-{root_span_id(task)}-00"
    return task.traceparent if task else None


def headers() -> dict[str, str]:
    return {"traceparent": value} if (value := traceparent()) else {}
