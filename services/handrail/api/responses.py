"""What other systems receive. It is imported from `messages`, with what they send."""

from datetime import datetime
from typing import Literal, TypeAlias, get_args

from pydantic import BaseModel, Field

from handrail.core.model.events import Decision, FinalStatus, RequestKind
from handrail.util.json import Json, JsonObject

Status: TypeAlias = Literal["queued", "running", "waiting", "undoing", FinalStatus]
STATUSES: tuple[Status, ...] = get_args(Status)
FINAL_STATUSES: tuple[Status, ...] = get_args(FinalStatus)


class Outgoing(BaseModel, frozen=True, use_attribute_docstrings=True):
    pass


def _absent(value: object) -> bool:
    return value is None


class Verdict(Outgoing, frozen=True):
    """The one answer that an intervention gets."""

    applied: bool
    reason: str | None = Field(None, exclude_if=_absent)
    detail: str | None = Field(None, exclude_if=_absent)

    def __bool__(self) -> bool:
        return self.applied


class Error(Outgoing, frozen=True):
    reason: str
    detail: str


class RejectedTask(Outgoing, frozen=True):
    """The answer on `reply_to` to a task message that was not accepted."""

    task_id: str | None
    status: Literal["rejected"]
    error: Error


class HttpProblem(Outgoing, frozen=True):
    """An RFC 9457 problem."""

    type: str
    title: str
    status: int
    detail: str
    reason: str


class RequestView(Outgoing, frozen=True):
    """What a task needs from a person."""

    request_id: str
    kind: RequestKind
    tool: str | None
    arguments: JsonObject | None
    expires_at: datetime | None
    step: str
    text: str | None
    """The approval's card, the question, or what went wrong."""
    decisions: list[Decision]
    approvers: list[str]
    """Empty: any operator."""
    required: int
    approved_by: list[str]
    undelivered: str | None = None
    """Why its card has not reached everyone."""
    result_schema: JsonObject | None = Field(None, exclude_if=_absent)
    """The JSON Schema of the answer or result, if that goes into a field or must be text."""


class WaitingFor(Outgoing, frozen=True):
    """What a task waits for, other than a person."""

    reason: str
    until: datetime | None


class NotUndone(Outgoing, frozen=True):
    call: str
    tool: str
    arguments: JsonObject
    why: str


class TaskView(Outgoing, frozen=True):
    """A task as it stands, and in the end its result."""

    task_id: str
    tenant: str
    agent: str
    status: Status
    step: str
    output: Json
    outcome: str | None
    """The business outcome that a workflow ended with."""
    partial: bool
    """The agent stopped early, as `error` says, and `output` is the best that it had."""
    discarded: str | None = None
    """Text that watchers were shown of an answer that was never finished."""
    error: Error | None
    requests: list[RequestView]
    waiting_for: WaitingFor | None
    not_undone: list[NotUndone]
    """The effects that still stand although the task was meant to take them back."""
    dry_run: bool
    labels: dict[str, str] = {}
    metadata: JsonObject = {}
    trace_id: str | None = None
    created_at: datetime
    finished_at: datetime | None

    @property
    def final(self) -> bool:
        return self.status in FINAL_STATUSES

    @property
    def at_rest(self) -> bool:
        """The task has ended or needs a person."""
        return self.final or bool(self.requests)


class TaskPage(Outgoing, frozen=True):
    """Tasks, newest first."""

    tasks: list[TaskView]
    next: str | None
    """The `cursor` of the next page."""
