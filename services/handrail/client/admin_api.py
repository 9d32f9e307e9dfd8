"""Describes the HTTP requests of the operators' commands.

Each public function returns an `Operation`, and becomes a method of `Client` and `AsyncClient`. Its
docstring describes that method.
"""

import uuid
from collections.abc import Sequence
from typing import TypedDict, TypeVar, Unpack

from pydantic import BaseModel

from handrail.api import admin
from handrail.api.filters import TaskFilter
from handrail.api.overview import Overview
from handrail.api.responses import Status, TaskView
from handrail.client.task_api import Operation, Search, query_for, task_path
from handrail.util.json import Json

M = TypeVar("M", bound=BaseModel)


class Attribution(TypedDict, total=False):
    """Says who takes an action and why, for the audit log."""

    comment: str | None
    approver_id: str | None
    """The operator to act as, if the key belongs to a system or to `handrail dev`."""


def explain(task_id: str) -> Operation[admin.Explanation]:
    """Returns the reason why a task is not moving, and what would move it."""
    return _get(f"{task_path(task_id)}/explanation", admin.Explanation)


def overview() -> Operation[Overview]:
    """Returns a summary of workers, backlog, quotas, breakers, cost and health."""
    return _get("/v1/overview", Overview)


def retry(
    tasks: str | Sequence[str] | TaskFilter,
    *,
    confirm: bool = False,
    cursor: str | None = None,
    **attribution: Unpack[Attribution],
) -> Operation[admin.Outcomes]:
    """Retries failed and aborted tasks. Without `confirm`, only reports what would be done."""
    return _bulk("retry", tasks, confirm=confirm, cursor=cursor, **attribution)


def abort_all(
    tasks: str | Sequence[str] | TaskFilter,
    *,
    undo: bool = True,
    confirm: bool = False,
    cursor: str | None = None,
    **attribution: Unpack[Attribution],
) -> Operation[admin.Outcomes]:
    """Stops tasks and undoes their effects. Without `confirm`, only reports what would be done."""
    return _bulk("abort", tasks, undo=undo, confirm=confirm, cursor=cursor, **attribution)


def fork(
    task_id: str,
    *,
    step: str | None = None,
    turn: int | None = None,
    dry_run: bool = False,
    **attribution: Unpack[Attribution],
) -> Operation[TaskView]:
    """Starts a new task that continues from a step, or an agent's turn, of a finished task."""
    body = {"step": step, "turn": turn, "dry_run": dry_run, "order_id": uuid.uuid4().hex}
    return _post(f"{task_path(task_id)}/forks", TaskView, **body, **attribution)


def pause(agent: str | None = None, **attribution: Unpack[Attribution]) -> Operation[admin.Pauses]:
    """Holds back the model calls and writes of an agent, or of the whole tenant."""
    return _post("/v1/pause", admin.Pauses, agent=agent, **attribution)


def resume(agent: str | None = None, **attribution: Unpack[Attribution]) -> Operation[admin.Pauses]:
    """Lifts the pause of an agent, or that of the whole tenant. Returns the remaining pauses."""
    return _post("/v1/resume", admin.Pauses, agent=agent, **attribution)


def pauses() -> Operation[admin.Pauses]:
    """Returns the pauses that are in effect."""
    return _get("/v1/pauses", admin.Pauses)


def rejected() -> Operation[admin.RejectedMessages]:
    """Returns the tenant's dead letters: the AMQP messages that were not accepted."""
    return _get("/v1/rejected", admin.RejectedMessages)


def resend(*ids: str, **attribution: Unpack[Attribution]) -> Operation[admin.Outcomes]:
    """Has rejected messages processed again, with their original senders and deadlines."""
    return _post("/v1/rejected/resend", admin.Outcomes, ids=ids, **attribution)


def discard(*ids: str, **attribution: Unpack[Attribution]) -> Operation[admin.Outcomes]:
    """Deletes rejected messages."""
    return _post("/v1/rejected/discard", admin.Outcomes, ids=ids, **attribution)


def audit(
    status: Status | None = None, *, cursor: str | None = None, **search: Unpack[Search]
) -> Operation[admin.AuditPage]:
    """Returns a page of the audit log."""
    return _get("/v1/audit", admin.AuditPage, **query_for(status, search), cursor=cursor)


def erase(
    task_id: str, *, force: bool = False, **attribution: Unpack[Attribution]
) -> Operation[admin.Erased]:
    """Deletes a finished task for good. With `force`, does so even if a write is unsettled."""
    return _post(f"{task_path(task_id)}/erasure", admin.Erased, force=force or None, **attribution)


def _bulk(
    verb: str, tasks: str | Sequence[str] | TaskFilter, **body: Json
) -> Operation[admin.Outcomes]:
    if isinstance(tasks, TaskFilter):
        body["filter"] = tasks
    else:
        body["task_ids"] = [tasks] if isinstance(tasks, str) else list(tasks)
    return _post(f"/v1/bulk/{verb}", admin.Outcomes, order_id=uuid.uuid4().hex, **body)


def _get(path: str, response_type: type[M], **query: Json) -> Operation[M]:
    return Operation(path, response_type.model_validate_json, query=query, service="intervention")


def _post(path: str, response_type: type[M], **body: Json) -> Operation[M]:
    return Operation(path, response_type.model_validate_json, body, service="intervention")
