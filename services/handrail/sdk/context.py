"""What a Python tool is given, and what it may raise."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime

from handrail.util.json import Json


@dataclass(frozen=True, slots=True)
class Context:
    """Passed to any parameter that is annotated with it."""

    tenant: str
    task_id: str
    idempotency_key: str
    """The same on every attempt of a call. A `reconcile` gets that of the write it asks about."""
    attempt: int
    requester: str | None
    context: dict[str, Json]
    """The task's business context, by source."""
    now: Callable[[], datetime]
    """The fleet's clock."""
    settings: Mapping[str, str] = field(default_factory=dict)
    """The tenant's own addresses and the like."""
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The tenant's. They are taken out of whatever the tool returns or raises."""
    traceparent: str | None = None
    """The W3C trace context of this attempt, to send on with the function's own requests."""


class ToolError(Exception):
    """The tool did nothing, and trying again will not help. The model reads the message."""


class TryAgain(Exception):
    """The tool did nothing, and may work later: in `after` seconds, if that is known."""

    def __init__(self, message: str, *, after: float = 0) -> None:
        super().__init__(message)
        self.after = float(after or 0)
