"""Retries or aborts many tasks in one command, with a verdict for each task.

A command without `confirm` is a preview: it reports the verdicts and changes nothing.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Iterable
from functools import partial

from handrail.api.admin import BATCH, BulkAbort, BulkOrder, Outcome, Outcomes
from handrail.api.messages import Intervention, Refusal
from handrail.core.calls.undo import can_undo, must_settle_before_undo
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


async def retry(app: AppContext, caller: Caller, command: BulkOrder) -> Outcomes:
    return await _for_each(app, caller, command, partial(_retry, app, caller, command))


async def abort(app: AppContext, caller: Caller, command: BulkAbort) -> Outcomes:
    return await _for_each(app, caller, command, partial(_abort, app, caller, command))


async def _for_each(
    app: AppContext, caller: Caller, command: BulkOrder, act: Callable[[str], Awaitable[Outcome]]
) -> Outcomes:
    """Calls `act` for each task that the command names, or for one page of its filter."""
    task_ids, next_cursor = command.task_ids or [], None
    if command.filter:
        page = await app.store.views.page(caller.tenant, command.filter, command.cursor, BATCH)
        task_ids, next_cursor = [view.task_id for view in page.tasks], page.next
        if not task_ids and command.filter.agent:
            require_agent(app.project, caller.tenant, None, command.filter.agent)

    async def verdict(task_id: str) -> Outcome:
        try:
            return await act(task_id)
        except Refusal as refusal:
            return Outcome(id=task_id, **dict(refusal.verdict()))

    outcomes = await asyncio.gather(*map(verdict, dict.fromkeys(task_ids)))
    return Outcomes(confirmed=command.confirm, outcomes=outcomes, next=next_cursor)


async def _retry(app: AppContext, caller: Caller, command: BulkOrder, task_id: str) -> Outcome:
    """Retries a finished task by forking it, or an unfinished one by deciding its request."""
    parent = await ForkSource.read(app, caller, task_id)
    state = parent.task.state
    # A command that is resent with the same `order_id` gets its first verdict again. This check
    # must come first: the task may have ended since the command retried it in place, and would then
    # be forked as well.
    if earlier := state.verdicts.get((caller.name, command.order_id or "")):
        return Outcome(
            id=task_id, applied=earlier.applied, reason=earlier.reason, detail=earlier.detail
        )
    if not state.finished:
        return await _retry_in_place(app, caller, command, task_id, parent.task)
    if state.finished.ending.status == "succeeded":
        raise Refusal("succeeded", "the task has succeeded; use fork to run it again")
    point, fork_id = forks.point_of_retry(state), None
    if command.confirm:
        fork_id = await parent.fork(
            point, dry_run=False, order_id=command.order_id, comment=command.comment
        )
    else:
        parent.check(point, dry_run=False, order_id=command.order_id)
    detail = f"runs again from {forks.describe(state, point)}"
    if tools := _tool_names(state, [*state.possible_effects, *(call.id for call in state.denials)]):
        detail += f"; a person is asked before any new call of {tools}"
    return Outcome(id=task_id, applied=True, detail=detail, fork=fork_id)


async def _retry_in_place(
    app: AppContext, caller: Caller, command: BulkOrder, task_id: str, task: TaskHandle
) -> Outcome:
    """Answers the task's open failure request with `retry`. Raises Refusal if it has none."""
    request = task.state.request
    if request and request.kind == "unknown_outcome":
        detail = f"{request.tool} may have happened; find out, then settle this task separately"
        raise Refusal("write_unsettled", detail)
    if request is None or request.kind != "failure":
        raise Refusal("not_failed", "the task has not failed")
    msg = Intervention(intervention_type="confirm", decision="retry", request_id=request.id)
    detail = Mask.of(task.state).hide(f"tries again after: {request.text}")
    return await _intervene(app, caller, command, task_id, task, msg, detail)


async def _abort(app: AppContext, caller: Caller, command: BulkAbort, task_id: str) -> Outcome:
    task = await TaskHandle.read(app, ref_of(caller.tenant, task_id))
    msg = Intervention(intervention_type="abort", undo=command.undo)
    effect = _describe_abort(task.flow, task.state, command.undo)
    return await _intervene(app, caller, command, task_id, task, msg, effect)


def _describe_abort(flow: Flow, state: TaskState, undo: bool) -> str:
    """Describes what an abort would do, as in "stops; undoes reserve; leaves send_email"."""
    summary, write = "stops", state.unsettled_write
    undone = [effect.id for effect in state.writes_in_effect if undo and can_undo(flow, effect)]
    if write and (write.phase == "running" or (undo and must_settle_before_undo(flow, state))):
        summary += f" once it is known whether {write.name} happened"
        if undo and write.role == "tool" and flow.tools[write.tool].has_undo:
            undone.append(write.id)
    left = [call_id for call_id in state.possible_effects if call_id not in undone]
    parts = {"undoes": _tool_names(state, undone), "leaves": _tool_names(state, left)}
    return "; ".join([summary, *(f"{verb} {tools}" for verb, tools in parts.items() if tools)])


async def _intervene(
    app: AppContext,
    caller: Caller,
    command: BulkOrder,
    task_id: str,
    task: TaskHandle,
    msg: Intervention,
    effect: str,
) -> Outcome:
    """Applies an intervention. For a preview, only works out what its verdict would be.

    `effect` becomes the outcome's `detail` if the verdict has none.
    """
    msg = msg.model_copy(update={"task_id": task_id, "comment": command.comment})
    sender = app.access.sender(caller, "bulk", command.order_id or secrets.token_hex(16), app.now())
    if command.confirm:
        verdict = await intervene(app, caller.tenant, msg, sender)
    else:
        verdict = judge(task.flow, task.state, msg, sender, app.now()).verdict
    detail = verdict.detail or effect
    return Outcome(id=task_id, applied=verdict.applied, reason=verdict.reason, detail=detail)


def _tool_names(state: TaskState, call_ids: Iterable[str]) -> str:
    """Lists the tools of the calls with these ids, each once."""
    return ", ".join(dict.fromkeys(state.calls[call_id].tool for call_id in call_ids))
