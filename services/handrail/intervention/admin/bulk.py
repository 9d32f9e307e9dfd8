"""Retry and abort, for many tasks at once and with one verdict for each."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Iterable
from functools import partial

from handrail.api.admin import BATCH, BulkAbort, BulkOrder, Outcome, Outcomes
from handrail.api.messages import Intervention, Refusal
from handrail.core.calls.undo import can_undo, hinges_on_its_write
from handrail.core.masking import Mask
from handrail.core.model.flow import Flow
from handrail.core.model.state import TaskState
from handrail.engine.auth import Caller
from handrail.engine.context import AppContext
from handrail.engine.intervene import intervene
from handrail.engine.submit.validate import require_agent
from handrail.engine.task_handle import TaskHandle
from handrail.intervention.admin.forks import ForkSource
from handrail.judge import forks, judge
from handrail.store import ref_of


async def retry(app: AppContext, caller: Caller, order: BulkOrder) -> Outcomes:
    return await _for_each(app, caller, order, partial(_retry, app, caller, order))


async def abort(app: AppContext, caller: Caller, order: BulkAbort) -> Outcomes:
    return await _for_each(app, caller, order, partial(_abort, app, caller, order))


async def _for_each(
    app: AppContext, caller: Caller, order: BulkOrder, act: Callable[[str], Awaitable[Outcome]]
) -> Outcomes:
    task_ids, following = order.task_ids or [], None
    if order.filter:
        page = await app.store.views.page(caller.tenant, order.filter, order.cursor, BATCH)
        task_ids, following = [view.task_id for view in page.tasks], page.next
        if not task_ids and order.filter.agent:
            require_agent(app.project, caller.tenant, None, order.filter.agent)

    async def verdict(task_id: str) -> Outcome:
        try:
            return await act(task_id)
        except Refusal as refusal:
            return Outcome(id=task_id, **dict(refusal.verdict()))

    outcomes = await asyncio.gather(*map(verdict, dict.fromkeys(task_ids)))
    return Outcomes(confirmed=order.confirm, outcomes=outcomes, next=following)


async def _retry(app: AppContext, caller: Caller, order: BulkOrder, task_id: str) -> Outcome:
    parent = await ForkSource.read(app, caller, task_id)
    state = parent.task.state
    # First, because the task may have ended since, and would now be forked as well.
    if first := state.verdicts.get((caller.name, order.order_id or "")):
        return Outcome(id=task_id, applied=first.applied, reason=first.reason, detail=first.detail)
    if not state.finished:
        return await _retry_in_place(app, caller, order, task_id, parent.task)
    if state.finished.ending.status == "succeeded":
        raise Refusal("succeeded", "it has succeeded; fork runs it again")
    point, made = forks.point_of_retry(state), None
    if order.confirm:
        made = await parent.fork(point, False, order.order_id, order.comment)
    else:
        parent.check(point, False, order.order_id)
    detail = f"runs again from {forks.describe(state, point)}"
    if tools := _tools(state, [*state.left_behind, *(call.id for call in state.denials)]):
        detail += f"; a person is asked before any new call of {tools}"
    return Outcome(id=task_id, applied=True, detail=detail, fork=made)


async def _retry_in_place(
    app: AppContext, caller: Caller, order: BulkOrder, task_id: str, task: TaskHandle
) -> Outcome:
    request = task.state.request
    if request and request.kind == "unknown_outcome":
        detail = f"{request.tool} may have happened; look, and then settle this task by itself"
        raise Refusal("write_unsettled", detail)
    if request is None or request.kind != "failure":
        raise Refusal("not_failed", "it has not failed")
    msg = Intervention(intervention_type="confirm", decision="retry", request_id=request.id)
    detail = Mask.of(task.state).hide(f"tries again after: {request.text}")
    return await _intervene(app, caller, order, task_id, task, msg, detail)


async def _abort(app: AppContext, caller: Caller, order: BulkAbort, task_id: str) -> Outcome:
    task = await TaskHandle.read(app, ref_of(caller.tenant, task_id))
    msg = Intervention(intervention_type="abort", undo=order.undo)
    effect = _effect_of_abort(task.flow, task.state, order.undo)
    return await _intervene(app, caller, order, task_id, task, msg, effect)


def _effect_of_abort(flow: Flow, state: TaskState, undo: bool) -> str:
    said, write = "stops", state.unsettled_write
    undone = [effect.id for effect in state.standing if undo and can_undo(flow, effect)]
    if write and (write.phase == "running" or (undo and hinges_on_its_write(flow, state))):
        said += f" once it is known whether {write.name} happened"
        if undo and write.role == "tool" and flow.tools[write.tool].has_undo:
            undone.append(write.id)
    left = [name for name in state.left_behind if name not in undone]
    parts = {"undoes": _tools(state, undone), "leaves": _tools(state, left)}
    return "; ".join([said, *(f"{verb} {tools}" for verb, tools in parts.items() if tools)])


async def _intervene(
    app: AppContext,
    caller: Caller,
    order: BulkOrder,
    task_id: str,
    task: TaskHandle,
    msg: Intervention,
    effect: str,
) -> Outcome:
    msg = msg.model_copy(update={"task_id": task_id, "comment": order.comment})
    sender = app.access.sender(caller, "bulk", order.order_id or secrets.token_hex(16), app.now())
    if order.confirm:
        verdict = await intervene(app, caller.tenant, msg, sender)
    else:
        verdict = judge(task.flow, task.state, msg, sender, app.now()).verdict
    detail = verdict.detail or effect
    return Outcome(id=task_id, applied=verdict.applied, reason=verdict.reason, detail=detail)


def _tools(state: TaskState, calls: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(state.calls[name].tool for name in calls))
