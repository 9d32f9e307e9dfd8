"""Operators' calls of the HTTP API, described once for the blocking and the async client."""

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


class Signed(TypedDict, total=False):
    comment: str | None
    approver_id: str | None
    """Whom the key of `handrail dev`, or of a system, acts as."""


def explain(task_id: str) -> Operation[admin.Explanation]:
    """Why the task is not moving, and what would move it."""
    return _get(f"{task_path(task_id)}/explanation", admin.Explanation)


def overview() -> Operation[Overview]:
    """Workers, backlog, quotas, breakers, cost and health."""
    return _get("/v1/overview", Overview)


def retry(
    tasks: str | Sequence[str] | TaskFilter,
    *,
    confirm: bool = False,
    cursor: str | None = None,
    **signed: Unpack[Signed],
) -> Operation[admin.Outcomes]:
    """Try failed and aborted tasks again. Without `confirm`, only say what would be done."""
    return _bulk("retry", tasks, confirm=confirm, cursor=cursor, **signed)


def abort_all(
    tasks: str | Sequence[str] | TaskFilter,
    *,
    undo: bool = True,
    confirm: bool = False,
    cursor: str | None = None,
    **signed: Unpack[Signed],
) -> Operation[admin.Outcomes]:
    """Stop tasks and undo their effects. Without `confirm`, only say what would be done."""
    return _bulk("abort", tasks, undo=undo, confirm=confirm, cursor=cursor, **signed)


def fork(
    task_id: str,
    *,
    step: str | None = None,
    turn: int | None = None,
    dry_run: bool = False,
    **signed: Unpack[Signed],
) -> Operation[TaskView]:
    """A new task that keeps this one's past up to a step, or to an agent's turn."""
    order = {"step": step, "turn": turn, "dry_run": dry_run, "order_id": uuid.uuid4().hex}
    return _post(f"{task_path(task_id)}/forks", TaskView, **order, **signed)


def pause(agent: str | None = None, **signed: Unpack[Signed]) -> Operation[admin.Pauses]:
    """Hold back the model calls and writes of an agent, or of the whole tenant."""
    return _post("/v1/pause", admin.Pauses, agent=agent, **signed)


def resume(agent: str | None = None, **signed: Unpack[Signed]) -> Operation[admin.Pauses]:
    """Lift that one pause. Returns those that are left."""
    return _post("/v1/resume", admin.Pauses, agent=agent, **signed)


def pauses() -> Operation[admin.Pauses]:
    return _get("/v1/pauses", admin.Pauses)


def rejected() -> Operation[admin.RejectedMessages]:
    """The tenant's AMQP messages that were not accepted."""
    return _get("/v1/rejected", admin.RejectedMessages)


def resend(*ids: str, **signed: Unpack[Signed]) -> Operation[admin.Outcomes]:
    """Have rejected messages judged again, as their senders' and with their first deadlines."""
    return _post("/v1/rejected/resend", admin.Outcomes, ids=ids, **signed)


def discard(*ids: str, **signed: Unpack[Signed]) -> Operation[admin.Outcomes]:
    """Delete rejected messages."""
    return _post("/v1/rejected/discard", admin.Outcomes, ids=ids, **signed)


def audit(
    status: Status | None = None, *, cursor: str | None = None, **search: Unpack[Search]
) -> Operation[admin.AuditPage]:
    """A page of the audit trail."""
    return _get("/v1/audit", admin.AuditPage, **query_for(status, search), cursor=cursor)


def erase(
    task_id: str, *, force: bool = False, **signed: Unpack[Signed]
) -> Operation[admin.Erased]:
    """Delete a task that has ended, for good. With `force`, even if a write is unsettled."""
    return _post(f"{task_path(task_id)}/erasure", admin.Erased, force=force or None, **signed)


def _bulk(
    verb: str, tasks: str | Sequence[str] | TaskFilter, **order: Json
) -> Operation[admin.Outcomes]:
    if isinstance(tasks, TaskFilter):
        order["filter"] = tasks
    else:
        order["task_ids"] = [tasks] if isinstance(tasks, str) else list(tasks)
    return _post(f"/v1/bulk/{verb}", admin.Outcomes, order_id=uuid.uuid4().hex, **order)


def _get(path: str, answer: type[M], **query: Json) -> Operation[M]:
    return Operation(path, answer.model_validate_json, query=query, service="intervention")


def _post(path: str, answer: type[M], **body: Json) -> Operation[M]:
    return Operation(path, answer.model_validate_json, body, service="intervention")
