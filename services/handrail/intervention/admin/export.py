"""Exports the audit trail: every task's journal, then the commands that belong to no journal."""

import re

import msgspec

from handrail.api.admin import AuditPage
from handrail.api.filters import TaskFilter
from handrail.api.messages import Refusal
from handrail.api.responses import TaskView
from handrail.core.masking import Mask
from handrail.core.model import events as ev
from handrail.engine.auth import Caller
from handrail.engine.context import AppContext
from handrail.intervention.admin.audit_log import record
from handrail.store import NewerFormat, ref_of
from handrail.util.json import JsonObject
from handrail.util.time import to_datetime

TASKS_PER_PAGE = 50
COMMANDS_PER_PAGE = 1000


async def export(
    app: AppContext, caller: Caller, task_filter: TaskFilter, cursor: str
) -> AuditPage:
    """Returns one page of the audit trail. Raises Refusal if the cursor is invalid.

    The cursor is empty at first, then `tasks-<n>`, and then `commands-<n>`. Commands are included
    only if the filter selects by time alone.
    """
    if not (position := re.fullmatch(r"(?:(tasks|commands)-([0-9]{1,15}))?", cursor)):
        raise Refusal("invalid", "cursor: must be the `next` value of the previous page")
    if position[1] == "commands":
        return await _commands_page(app, caller.tenant, task_filter, int(position[2]))
    if not cursor:
        recorded_filter = task_filter.model_dump(mode="json", exclude_defaults=True)
        await record(app, caller, "export", filter=recorded_filter)
    task_cursor = int(position[2]) if cursor else None
    page = await app.store.views.page(caller.tenant, task_filter, task_cursor, TASKS_PER_PAGE)
    lines = [line for view in page.tasks for line in await _journal_lines(app, view)]
    if page.next:
        return AuditPage(lines=lines, next=f"tasks-{page.next}")
    only_by_time = task_filter == TaskFilter(since=task_filter.since, until=task_filter.until)
    return AuditPage(lines=lines, next="commands-0" if only_by_time else None)


async def _journal_lines(app: AppContext, view: TaskView) -> list[JsonObject]:
    """Returns one task's events as masked lines of the audit trail."""
    task_fields = {"tenant": view.tenant, "task_id": view.task_id}
    try:
        events = (await app.store.journal.read(ref_of(view.tenant, view.task_id))).events
    except NewerFormat as error:
        # The events are left out, because those in an unknown format cannot be masked.
        return [task_fields | {"seq": 1, "event": {"type": "unreadable", "detail": error.detail}}]
    mask = Mask(next((e.sensitive for e in events[:1] if isinstance(e, ev.TaskAccepted)), ()))
    plain = msgspec.to_builtins(events)
    mask.learn(plain)
    return [task_fields | {"seq": seq, "event": mask.hide(e)} for seq, e in enumerate(plain, 1)]


async def _commands_page(
    app: AppContext, tenant: str, task_filter: TaskFilter, start: int
) -> AuditPage:
    commands = await app.store.admin.read_audit_log(tenant, start, COMMANDS_PER_PAGE)
    tools = app.project.of(tenant).tool_data.values()
    # Commands are masked too, because a recorded filter can hold the values of labels.
    mask = Mask({name for tool in tools for name in tool.sensitive})
    lines = [
        {"tenant": tenant, "task_id": command.get("task_id"), "seq": seq, "event": command}
        for seq, command in enumerate(mask.hide(commands), start + 1)
        if (task_filter.since is None or to_datetime(command["at"]) >= task_filter.since)
        and (task_filter.until is None or to_datetime(command["at"]) < task_filter.until)
    ]
    has_more = len(commands) == COMMANDS_PER_PAGE
    return AuditPage(
        lines=lines, next=f"commands-{start + COMMANDS_PER_PAGE}" if has_more else None
    )
