"""The audit trail: every task's journal, and the commands that belong to no journal."""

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


async def export(app: AppContext, caller: Caller, wanted: TaskFilter, cursor: str) -> AuditPage:
    """Raises Refusal."""
    if not (place := re.fullmatch(r"(?:(tasks|commands)-([0-9]{1,15}))?", cursor)):
        raise Refusal("invalid", "cursor: must be `next` of the page before")
    if place[1] == "commands":
        return await _commands(app, caller.tenant, wanted, int(place[2]))
    if not cursor:
        asked = wanted.model_dump(mode="json", exclude_defaults=True)
        await record(app, caller, "export", filter=asked)
    below = int(place[2]) if cursor else None
    page = await app.store.views.page(caller.tenant, wanted, below, TASKS_PER_PAGE)
    lines = [line for view in page.tasks for line in await _journal(app, view)]
    if page.next:
        return AuditPage(lines=lines, next=f"tasks-{page.next}")
    only_by_time = wanted == TaskFilter(since=wanted.since, until=wanted.until)
    return AuditPage(lines=lines, next="commands-0" if only_by_time else None)


async def _journal(app: AppContext, view: TaskView) -> list[JsonObject]:
    whose = {"tenant": view.tenant, "task_id": view.task_id}
    try:
        events = (await app.store.journal.read(ref_of(view.tenant, view.task_id))).events
    except NewerFormat as error:  # Its secrets cannot be told from the rest.
        return [whose | {"seq": 1, "event": {"type": "unreadable", "detail": error.detail}}]
    mask = Mask(next((e.sensitive for e in events[:1] if isinstance(e, ev.TaskAccepted)), ()))
    plain = msgspec.to_builtins(events)
    mask.learn(plain)
    return [whose | {"seq": seq, "event": mask.hide(e)} for seq, e in enumerate(plain, 1)]


async def _commands(app: AppContext, tenant: str, wanted: TaskFilter, start: int) -> AuditPage:
    commands = await app.store.admin.read_audit_log(tenant, start, COMMANDS_PER_PAGE)
    tools = app.project.of(tenant).tool_data.values()
    mask = Mask({name for tool in tools for name in tool.sensitive})  # A filter holds labels.
    lines = [
        {"tenant": tenant, "task_id": command.get("task_id"), "seq": seq, "event": command}
        for seq, command in enumerate(mask.hide(commands), start + 1)
        if (wanted.since is None or to_datetime(command["at"]) >= wanted.since)
        and (wanted.until is None or to_datetime(command["at"]) < wanted.until)
    ]
    more = len(commands) == COMMANDS_PER_PAGE
    return AuditPage(lines=lines, next=f"commands-{start + COMMANDS_PER_PAGE}" if more else None)
