"""Defines what operators' commands send and receive. `contracts/` is generated from it."""

from datetime import datetime
from typing import Annotated, Literal, Self, TypeAlias

from pydantic import Field, model_validator

from handrail.api.filters import TaskFilter
from handrail.api.lenient_input import Id
from handrail.api.messages import Incoming
from handrail.api.responses import Outgoing, Status, Verdict
from handrail.util.json import Json, JsonObject

BATCH = 200  # The most tasks or rejected messages that one command handles.

# Why a task is not moving. `lane` means that it waits behind another task in a serial queue.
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
    """Holds the fields that all operators' commands have.

    A tenant's `ignore_fields` do not apply, because ignoring a field could make a command affect
    more tasks than was meant.
    """

    approver_id: Id | None = None
    """The person whom a system's key acts for. An operator's key may name only that operator."""
    comment: Annotated[str, Field(max_length=2000)] | None = None


class BulkOrder(AdminCommand, frozen=True):
    """Selects the tasks of a bulk command, by their ids or by a filter."""

    task_ids: Annotated[list[Id], Field(max_length=BATCH)] | None = None
    filter: TaskFilter | None = None
    cursor: Annotated[int, Field(ge=0, lt=2**53)] | None = None
    """The `next` value of the previous page."""
    confirm: bool = False
    """If false, nothing is changed, and the response is a preview."""
    order_id: Id | None = None
    """An idempotency key. A command that is sent again with it gets the same verdicts."""

    @model_validator(mode="after")
    def _check_selection(self) -> Self:
        if (self.task_ids is None) == (self.filter is None):
            raise ValueError("give either task_ids or a filter")
        if self.task_ids is not None and self.cursor:
            raise ValueError("cursor: can be used only with a filter")
        if self.filter == TaskFilter():
            raise ValueError("filter: needs at least one condition")
        if self.filter and self.filter.agent == "":
            raise ValueError("filter.agent: must not be empty")
        return self


class BulkAbort(BulkOrder, frozen=True):
    """Aborts the selected tasks."""

    undo: bool = True


class ForkOrder(AdminCommand, frozen=True):
    """Forks a task. The fork begins at the start, unless `step` or `turn` is given."""

    step: Id | None = None
    """A workflow's step. The fork begins at the last visit to it."""
    turn: Annotated[int, Field(ge=1)] | None = None
    """The turn for which the agent's model is asked again, counted from 1."""
    dry_run: bool = False
    order_id: Id | None = None
    """An idempotency key. A command that is sent again with it returns the same fork."""


class EraseOrder(AdminCommand, frozen=True):
    """Erases a task that has ended."""

    force: bool = False
    """Whether to erase the task even if a write is unsettled. This requires a comment."""


class PauseOrder(AdminCommand, frozen=True):
    """Pauses or resumes an agent, or the whole tenant."""

    agent: Id | None = None
    """If this is left out, the command applies to the whole tenant."""


class RejectedOrder(AdminCommand, frozen=True):
    """Selects the rejected messages to resend or discard."""

    ids: Annotated[list[Id], Field(min_length=1, max_length=BATCH)]


class Reason(Outgoing, frozen=True):
    """Gives one reason why a task is not moving."""

    cause: Cause
    detail: str
    remedy: str
    """What would let the task continue."""
    since: datetime | None = None
    until: datetime | None = None


class Explanation(Outgoing, frozen=True):
    """Explains why a task has its current status."""

    task_id: str
    status: Status
    reasons: list[Reason]
    """The most immediate reason comes first."""


class Outcome(Verdict, frozen=True):
    """Holds the verdict for one task or rejected message."""

    id: str
    fork: str | None = None
    """The id of the fork that continues the task's work."""


class Outcomes(Outgoing, frozen=True):
    """Holds the verdicts of a command on several tasks or rejected messages."""

    confirmed: bool
    """False for a preview, in which `applied` means that the command would be applied."""
    outcomes: list[Outcome]
    next: str | None = None
    """The `cursor` for more tasks that match the filter."""


class Pause(Outgoing, frozen=True):
    agent: str | None
    """Null if the whole tenant is paused."""
    by: str
    since: datetime
    comment: str | None


class Pauses(Outgoing, frozen=True):
    """Lists the tenant's pauses."""

    pauses: list[Pause]
    lifted: bool = False
    """True if the command was a resume, and it lifted a pause."""


class RejectedMessage(Outgoing, frozen=True):
    """Describes a dead letter, which is an invalid AMQP message."""

    id: str
    entrance: str
    """The entry point that the message was sent to: `tasks` or `interventions`."""
    rejected_at: datetime
    user: str | None
    """The broker login that sent the message."""
    reason: str
    detail: str
    body: Json
    """The message's body, masked, and cut short if it is long."""


class RejectedMessages(Outgoing, frozen=True):
    """Lists the tenant's messages in the queue `rejected`, oldest first."""

    messages: list[RejectedMessage]
    complete: bool
    """False if there may be more messages. They appear once these are resent or discarded."""


class AuditPage(Outgoing, frozen=True):
    """Holds a masked page of the audit log: tasks' events first, then operators' commands."""

    lines: list[JsonObject]
    next: str | None


class Erased(Outgoing, frozen=True):
    """Confirms that a task was erased."""

    task_id: str
    """The id stays reserved, so a new task with this id is refused as a conflict."""
    relatives: list[str]
    """The task's parent and fork. They hold much the same data, and are not erased with it."""
