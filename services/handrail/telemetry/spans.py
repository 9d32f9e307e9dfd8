"""Spans, and the task that the running code works for.

They go to a provider of Handrail's own. Libraries report to the global one, and quote errors whole.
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
    def samples(self, task: TaskAccepted) -> bool: ...
    def take(self, span: "Span") -> None: ...


@dataclass(slots=True)
class Span:
    """As a context, it is the parent of the spans made inside, and ends with the block."""

    task: TaskAccepted
    id: str
    parent: str | None = None  # None: the task's root span.
    name: str = ""
    kind: Kind = "INTERNAL"
    attributes: Attributes = field(default_factory=dict)
    began: int = field(default_factory=time.time_ns)
    failure: str | None = None
    _outer: "Span | None" = None

    def child(self, name: str, attributes: Attributes, kind: Kind = "INTERNAL") -> "Span":
        return Span(
            task=self.task,
            id=f"{random.getrandbits(64):016x}",
            parent=self.id,
            name=name,
            kind=kind,
            attributes=attributes,
        )

    def fail(self, error_type: str, why: str) -> None:
        """The first word stands, since it comes from nearest the cause."""
        if self.failure is None:
            self.attributes["error.type"], self.failure = error_type, why

    def end(self) -> None:
        if _sink:
            _sink.take(self)

    def __enter__(self) -> Self:
        self._outer = _span.get()
        _span.set(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        _span.set(self._outer)
        if kind and issubclass(kind, Exception):
            self.fail(kind.__name__, f"it raised {kind.__name__}")
        elif kind:
            self.attributes["handrail.cancelled"] = True
        self.end()


class _Unrecorded:
    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass


_UNRECORDED = _Unrecorded()
_sink: Sink | None = None
_task: ContextVar[TaskAccepted | None] = ContextVar("task", default=None)
_span: ContextVar[Span | None] = ContextVar("span", default=None)

current_task, current = _task.get, _span.get


@contextmanager
def sent_to(sink: Sink) -> Iterator[None]:
    global _sink
    _sink = sink
    try:
        yield
    finally:
        _sink = None


def root(task: TaskAccepted) -> Span | None:
    """None if the task's trace is not recorded."""
    return Span(task, root_span_id(task)) if _sink and _sink.samples(task) else None


def work_for(task: TaskAccepted) -> None:
    """From here on, the logs and spans of this asyncio task and its children are that task's."""
    _task.set(task)
    _span.set(root(task))


def span(name: str, kind: Kind = "INTERNAL") -> Span | _Unrecorded:
    """For `with`, which gives None if nothing is recorded."""
    parent = _span.get()
    return parent.child(name, {}, kind) if parent else _UNRECORDED


def traceparent() -> str | None:
    """For whoever is called next. Where no span is recorded, the sender's goes on."""
    if now := _span.get():
        return f"00-{trace_id(now.task)}-{now.id}-01"
    task = _task.get()
    if task and _sink:
        return f"00-{trace_id(task)}-{root_span_id(task)}-00"
    return task.traceparent if task else None


def headers() -> dict[str, str]:
    return {"traceparent": value} if (value := traceparent()) else {}
