"""Serves the task search, a task's page and the page of one event."""

import asyncio
from collections.abc import Sequence
from datetime import datetime
from zoneinfo import ZoneInfo

import msgspec
from aiohttp import web

from handrail.api.describe import describe, describe_journal
from handrail.api.filters import TaskFilter
from handrail.api.messages import Refusal
from handrail.api.responses import STATUSES, TaskPage
from handrail.core.fold import replay
from handrail.core.masking import Mask, masked_journal
from handrail.core.model import events as ev
from handrail.core.traces import trace_id
from handrail.engine.task_handle import TaskHandle, unknown_task
from handrail.intervention.admin.explain import explain
from handrail.intervention.console import graph
from handrail.intervention.console.browser import Browser
from handrail.intervention.console.links import link
from handrail.llm import replay_prompt
from handrail.store import ref_of
from handrail.util.json import JsonObject, as_text

TIMELINE_PAGE_SIZE = 300  # A timeline starts with this many of the latest events.
# These kinds of `Description` announce a call's first attempt. The timeline leaves them out,
# because the entries before and after already show the call and its outcome.
_HIDDEN_KINDS = ("read", "write")


async def page_of(browser: Browser, task_filter: TaskFilter, limit: int) -> TaskPage:
    """Returns the page of matching tasks that the URL's cursor points to."""
    cursor = _whole_number(browser, "cursor")
    return await browser.app.store.views.page(browser.caller.tenant, task_filter, cursor, limit)


async def open_task(browser: Browser) -> TaskHandle:
    """Reads the task that the URL names."""
    return await TaskHandle.read(browser.app, _ref(browser))


async def search(browser: Browser) -> web.Response:
    app, caller, query = browser.app, browser.caller, browser.query
    if task_id := query.get("id", "").strip():
        return web.Response(status=303, headers={"Location": link("task", task=task_id)})
    page, error = None, None
    try:
        page = await page_of(browser, _filter(browser), 50)
    except Refusal as refusal:
        error = refusal.detail
    tenant = app.project.tenants[caller.tenant]
    return browser.page(
        "tasks",
        422 if error else 200,
        page=page,
        error=error,
        query=query,
        statuses=STATUSES,
        agents=[name for name in app.project.programs if tenant.allows(None, "agents", name)],
    )


async def task(browser: Browser) -> web.Response:
    app, task_id = browser.app, browser.query.get("task", "")
    # Read the view before the journal. Otherwise the page could show an ended task, and so stop
    # polling, while its timeline lacks the last events.
    view = await app.store.views.get(_ref(browser))
    if view is None:
        raise unknown_task(task_id)
    handle, events = await _read_journal(browser)
    start = _whole_number(browser, "from")
    start = max(len(events) - TIMELINE_PAGE_SIZE, 0) if start is None else start
    reasons = [] if view.final else (await explain(app, view.tenant, view.task_id)).reasons

    def render() -> web.Response:
        masked = masked_journal(handle.state, events)[1]
        state = replay(masked)
        replies = [event for event in events if isinstance(event, ev.ModelReplied)]
        timeline = [
            (index, masked[index], description)
            for index, description in enumerate(describe_journal(masked))
            if index >= start and description and description.kind not in _HIDDEN_KINDS
        ]
        return browser.page(
            "task",
            task=view,
            state=state,
            reasons=reasons,
            trace_id=trace_id(handle.state.accepted),
            entries=timeline,
            start=start,
            length=len(events),
            earlier=max(start - TIMELINE_PAGE_SIZE, 0),
            replies=replies,
            drawing=graph.draw(handle.flow, state) if len(handle.flow.steps) > 1 else None,
        )

    return await asyncio.to_thread(render)  # A long journal must not block the event loop.


async def event(browser: Browser) -> web.Response:
    handle, events = await _read_journal(browser)
    _ = browser.translator
    index = _whole_number(browser, "n") or 0
    if index >= len(events):
        raise Refusal("not_found", _("The task has no such event."))

    def render() -> web.Response:
        mask, masked = masked_journal(handle.state, events)
        prompt = None
        if browser.caller.sees_prompts:
            prompt = _prompt(handle, mask, events[: index + 1], masked[: index + 1])
        return browser.page(
            "event",
            task_id=handle.state.accepted.task_id,
            index=index,
            description=describe(masked[index], replay(masked[: index + 1])),
            event=msgspec.to_builtins(masked[index]),
            prompt=prompt,
        )

    return await asyncio.to_thread(render)


def _prompt(
    handle: TaskHandle,
    mask: Mask,
    events: Sequence[ev.AnyEvent],
    masked: Sequence[ev.AnyEvent],
) -> JsonObject | None:
    """Returns the masked prompt that led to the last event.

    Returns None if that event is not a model reply, or if an intervention made the reply obsolete.
    """
    if not isinstance(reply := events[-1], ev.ModelReplied):
        return None
    if not (prompt := replay_prompt(handle.flow, replay(events[:-1]), replay(masked[:-1]), reply)):
        return None
    masked_messages = mask.hide_as("messages", prompt["messages"])
    messages = [
        (message["role"], "\n".join(_message_lines(message))) for message in masked_messages
    ]
    return prompt | {"messages": messages, "is_masked": bool(mask)}


def _message_lines(message: JsonObject) -> list[str]:
    """Returns a prompt message's content and tool calls as lines of text."""
    calls = (call["function"] for call in message.get("tool_calls") or ())
    text = [as_text(message["content"])] if message.get("content") else []
    return text + [f"{call['name']}({as_text(call['arguments'])})" for call in calls]


async def _read_journal(browser: Browser) -> tuple[TaskHandle, list[ev.AnyEvent]]:
    journal = await browser.app.store.journal.read(_ref(browser))
    return await TaskHandle.of(browser.app, journal), journal.events


def _filter(browser: Browser) -> TaskFilter:
    """Builds a filter from the search form. Raises Refusal."""
    query = browser.query
    conditions = [(name, query.get(name, "")) for name in ("status", "agent")]
    conditions += (("label", label.strip()) for label in query.get("label", "").split(","))
    for name in ("since", "until"):
        if typed := query.get(name):
            try:  # A browser's time field has no zone, so the form sends it as `zone`.
                moment = datetime.fromisoformat(typed)
                zone = moment.tzinfo or ZoneInfo(query.get("zone") or "UTC")
            except (ValueError, KeyError, OSError):
                detail = browser.translator("{field} is not a time in a known zone.", field=name)
                raise Refusal("invalid", detail) from None
            conditions.append((name, moment.replace(tzinfo=zone).isoformat()))
    return TaskFilter.from_query(conditions)


def _ref(browser: Browser) -> str:
    return ref_of(browser.caller.tenant, browser.query.get("task", ""))


def _whole_number(browser: Browser, name: str) -> int | None:
    """Returns a numeric query parameter, or None if it is absent. Raises Refusal."""
    if not (text := browser.query.get(name)):
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 16):
        raise Refusal("invalid", browser.translator("{field} must be a number.", field=name))
    return int(text)
