"""What operators' commands send and receive. `contracts/` is generated from these models."""

from datetime import datetime
from typing import Annotated, Literal, Self, TypeAlias

from pydantic import Field, model_validator

from handrail.api.filters import TaskFilter
from handrail.api.lenient_input import Id
from handrail.api.messages import Incoming
from handrail.api.responses import Outgoing, Status, Verdict
from handrail.util.json import Json, JsonObject

BATCH = 200

Cause: TypeAlias = Literal[
    "finished",
    "running",
    "queued",
    "no_worker",
    "workers_busy",
    "max_running",
    "suspect",
    "lane",
    "quota",
    "breaker",
    "budget",
    "paused",
    "person",
    "back_off",
    "timer",
    "missing_code",
    "newer_format",
]


class AdminCommand(Incoming, frozen=True, extra="forbid"):
    """An operator's command. A tenant's `ignore_fields` do not apply, as they could widen it."""

    approver_id: Id | None = None
    """The person, where the key is a system's. An operator's key may name only its holder."""
    comment: Annotated[str, Field(max_length=2000)] | None = None


class BulkOrder(AdminCommand, frozen=True):
    """Some tasks, by their ids or by a filter."""

    task_ids: Annotated[list[Id], Field(max_length=BATCH)] | None = None
    filter: TaskFilter | None = None
    cursor: Annotated[int, Field(ge=0, lt=2**53)] | None = None
    """`next` of the page before."""
    confirm: bool = False
    """Without it nothing is changed, and the answer says what would be."""
    order_id: Id | None = None
    """A resend under the same id gets the same verdicts."""

    @model_validator(mode="after")
    def _names_tasks(self) -> Self:
        if (self.task_ids is None) == (self.filter is None):
            raise ValueError("give either task_ids or a filter")
        if self.task_ids is not None and self.cursor:
            raise ValueError("cursor: it is only for a filter")
        if self.filter == TaskFilter():
            raise ValueError("filter: needs at least one condition")
        if self.filter and self.filter.agent == "":
            raise ValueError("filter.agent: must not be empty")
        return self


class BulkAbort(BulkOrder, frozen=True):
    undo: bool = True


class ForkOrder(AdminCommand, frozen=True):
    """Where a fork begins. By default at the start."""

    step: Id | None = None
    """A workflow's step. The fork begins at the last visit to it."""
    turn: Annotated[int, Field(ge=1)] | None = None
    """The turn for which the agent's model is asked again, counted from 1."""
    dry_run: bool = False
    order_id: Id | None = None
    """A resend of a dry run under the same id returns the first."""


class EraseOrder(AdminCommand, frozen=True):
    force: bool = False
    """Erase it even if a write is unsettled. That takes a comment."""


class PauseOrder(AdminCommand, frozen=True):
    agent: Id | None = None
    """By default the whole tenant."""


class RejectedOrder(AdminCommand, frozen=True):
    ids: Annotated[list[Id], Field(min_length=1, max_length=BATCH)]


class Reason(Outgoing, frozen=True):
    cause: Cause
    detail: str
    remedy: str
    """What would move the task."""
    since: datetime | None = None
    until: datetime | None = None


class Explanation(Outgoing, frozen=True):
    """Why a task is where it is."""

    task_id: str
    status: Status
    reasons: list[Reason]
    """The most immediate first."""


class Outcome(Verdict, frozen=True):
    """The verdict for one task or rejected message."""

    id: str
    fork: str | None = None
    """The task in which the work goes on."""


class Outcomes(Outgoing, frozen=True):
    confirmed: bool
    """False for a preview, in which `applied` means that it would be."""
    outcomes: list[Outcome]
    next: str | None = None
    """The `cursor` for more tasks that match the filter."""


class Pause(Outgoing, frozen=True):
    agent: str | None
    """Null: the whole tenant."""
    by: str
    since: datetime
    comment: str | None


class Pauses(Outgoing, frozen=True):
    """All that is paused for the tenant."""

    pauses: list[Pause]
    lifted: bool = False
    """Whether this command was a resume that found its pause."""


class RejectedMessage(Outgoing, frozen=True):
    id: str
    entrance: str
    """`tasks` or `interventions`."""
    rejected_at: datetime
    user: str | None
    """The broker login that sent it."""
    reason: str
    detail: str
    body: Json
    """Masked, and cut if it is long."""


class RejectedMessages(Outgoing, frozen=True):
    """The tenant's messages in the queue `rejected`, oldest first."""

    messages: list[RejectedMessage]
    complete: bool
    """False if there may be more, which show once these are resent or discarded."""


class AuditPage(Outgoing, frozen=True):
    """Journals' events with their task, and then operators' commands. All are masked."""

    lines: list[JsonObject]
    next: str | None


class Erased(Outgoing, frozen=True):
    task_id: str
    """It stays taken: a submission under it is a conflict."""
    relatives: list[str]
    """Its parent and its fork, which hold much the same data and are not erased with it."""
