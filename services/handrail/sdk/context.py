"""Defines the context that a Python tool is given, and the errors that it may raise."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime

from handrail.util.json import Json


@dataclass(frozen=True, slots=True)
class Context:
    """Describes the current call. A tool gets it in any parameter that has this annotation."""

    tenant: str
    task_id: str
    idempotency_key: str
    """The same on every attempt of a call. A `reconcile` gets the key of the write in question."""
    attempt: int
    requester: str | None
    context: dict[str, Json]
    """The `context` data that was submitted with the task, by the name of its source."""
    now: Callable[[], datetime]
    """Returns the time by the fleet's clock."""
    settings: Mapping[str, str] = field(default_factory=dict)
    """The tenant's settings, such as the addresses of its own servers."""
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The tenant's secrets. Their values are removed from whatever the tool returns or raises."""
    traceparent: str | None = None
    """The W3C trace context of this attempt, to send on with the function's own requests."""


class ToolError(Exception):
    """Says that the tool did nothing, and that a retry will not help. The model sees the text."""


class TryAgain(Exception):
    """Says that the tool did nothing, and may work later: in `after` seconds, if that is known."""

    def __init__(self, message: str, *, after: float = 0) -> None:
        super().__init__(message)
        self.after = float(after or 0)
