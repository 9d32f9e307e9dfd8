"""Defines the responses that other systems receive. `contracts/` is generated from it."""

from datetime import datetime
from typing import Literal, TypeAlias, get_args

from pydantic import BaseModel, Field

from handrail.core.model.events import Decision, FinalStatus, RequestKind
from handrail.util.json import Json, JsonObject

Status: TypeAlias = Literal["queued", "running", "waiting", "undoing", FinalStatus]
STATUSES: tuple[Status, ...] = get_args(Status)
FINAL_STATUSES: tuple[Status, ...] = get_args(FinalStatus)


class Outgoing(BaseModel, frozen=True, use_attribute_docstrings=True):
    pass  # This is the base class of all that callers receive.


def _is_none(value: object) -> bool:
    return value is None


class Verdict(Outgoing, frozen=True):
    """Says whether an intervention was applied, and if not, why it was refused."""

    applied: bool
    reason: str | None = Field(None, exclude_if=_is_none)
    detail: str | None = Field(None, exclude_if=_is_none)

    def __bool__(self) -> bool:
        return self.applied


class Error(Outgoing, frozen=True):
    reason: str
    detail: str


class RejectedTask(Outgoing, frozen=True):
    """Tells the sender, on its `reply_to` queue, that a task message was not accepted."""

    task_id: str | None
    status: Literal["rejected"]
    error: Error


class HttpProblem(Outgoing, frozen=True):
    """Describes an HTTP error in the format of RFC 9457."""

    type: str
    title: str
    status: int
    detail: str
    reason: str


class RequestView(Outgoing, frozen=True):
    """Describes what a task needs from a person."""

    request_id: str
    kind: RequestKind
    tool: str | None
    arguments: JsonObject | None
    expires_at: datetime | None
    step: str
    text: str | None
    """The text of the approval's card, the question, or what went wrong."""
    decisions: list[Decision]
    approvers: list[str]
    """Who may decide. If the list is empty, any operator may."""
    required: int
    approved_by: list[str]
    undelivered: str | None = None
    """Why the request's card has not reached everyone."""
    result_schema: JsonObject | None = Field(None, exclude_if=_is_none)
    """The JSON Schema of the answer or result, if it goes into a state field or must be text."""


class WaitingFor(Outgoing, frozen=True):
    """Says what a task waits for, other than a person."""

    reason: str
    until: datetime | None


class NotUndone(Outgoing, frozen=True):
    """Describes a write that should have been undone, and says why it was not."""

    call: str
    tool: str
    arguments: JsonObject
    why: str


class TaskView(Outgoing, frozen=True):
    """Summarizes a task's current state, and includes its result once the task has ended."""

    task_id: str
    tenant: str
    agent: str
    status: Status
    step: str
    output: Json
    outcome: str | None
    """The business outcome that a workflow ended with."""
    partial: bool
    """True if the agent stopped early. `error` says why, and `output` is its best answer."""
    discarded: str | None = None
    """The part of an unfinished answer that was streamed to watchers."""
    error: Error | None
    requests: list[RequestView]
    waiting_for: WaitingFor | None
    not_undone: list[NotUndone]
    """The writes that are still in effect, although the task should have undone them."""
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
        """Returns True if the task has ended or needs a person."""
        return self.final or bool(self.requests)


class TaskPage(Outgoing, frozen=True):
    """Holds one page of tasks, newest first."""

    tasks: list[TaskView]
    next: str | None
    """The `cursor` of the next page."""
