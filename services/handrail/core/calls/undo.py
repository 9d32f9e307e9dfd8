"""Stops a task: undoes its effects, newest first, and reports those that remain."""

from bisect import bisect_right
from collections.abc import Sequence

from handrail.core import requests
from handrail.core.calls.machine import DecisionContext, drive, plan_or_drive
from handrail.core.model import events as ev
from handrail.core.model.commands import Command
from handrail.core.model.flow import Flow
from handrail.core.model.state import Call, TaskState


def fail(context: DecisionContext, ending: ev.Ending, call: Call | None = None) -> ev.AnyEvent:
    """Returns the event that stops the task with an error and undoes its effects.

    Nothing may be undone after a write by a `final` tool. In that case it returns the event that
    opens a request instead, with which a person can retry `call`.
    """
    assert ending.error
    if point_of_no_return(context.flow, context.task):
        return requests.for_failure(context.task, ending.error.detail, call)
    return ev.Stopping(ending, undo=True)


def decide_stopping(context: DecisionContext, stop: ev.Stopping) -> list[Command]:
    """Returns the next commands for a task that is stopping.

    A running write is always awaited. A write of unknown outcome is settled only if the undo
    depends on it. Then the effects are undone, if that is wanted, and the task finishes.
    """
    flow, task = context.flow, context.task
    undoing = stop.undo and not point_of_no_return(flow, task)
    write = task.unsettled_write
    if write and write.phase == "running":
        return drive(context, write)
    if undoing and task.has_written:
        must_settle = must_settle_before_undo(flow, task)
        if task.request and (must_settle or not write):
            return [requests.wait(task, task.request, context.now)]
        if write and must_settle:
            commands = drive(context, write)
        else:
            commands = undo_effects(context, task.effects)
        if commands:
            return commands
    return [finish(flow, task, stop)]


def must_settle_before_undo(flow: Flow, task: TaskState) -> bool:
    """Returns True if an unsettled write must be settled before the task can undo anything.

    That is so if the write itself, or any write that is in effect, has an undo.
    """
    writes = task.unsettled_writes
    return bool(writes) and any(
        flow.tools[c.tool].has_undo for c in [*writes, *task.writes_in_effect]
    )


def takes_result(task: TaskState, call: Call) -> bool:
    """Returns True if the call is a failed undo, and a person may supply its write's result.

    The person does so when they retry the undo. It is allowed if no result was recorded for the
    write, or if the recorded one also came from a person.
    """
    if call.role != "undo" or call.phase != "failed" or not call.of:
        return False
    effect = task.calls[call.of]
    return bool(effect.by) or effect.value is None


def undo_effects(context: DecisionContext, effects: Sequence[str]) -> list[Command]:
    """Returns the next commands to undo the effects, or an empty list once none is left to undo.

    `effects` lists call ids oldest first. They are undone one at a time, newest first.
    """
    calls, end = context.task.calls, len(effects)
    if context.task.undo_position is not None:
        # The newer effects have been dealt with. Skipping them keeps a long undo fast.
        end = bisect_right(
            effects, context.task.undo_position, key=lambda name: calls[name].position or 0
        )
    for effect in (calls[effects[index]] for index in reversed(range(end))):
        if not can_undo(context.flow, effect):
            continue
        plan = ev.CallPlanned(effect.undo_id, effect.tool, effect.effective, "undo", effect.id)
        undo = plan_or_drive(context, plan)
        if not isinstance(undo, Call):
            return undo
        if undo.phase == "failed":
            text = f"{effect.tool} could not be undone: {undo.error}"
            if takes_result(context.task, undo):
                text += f"\nIf the undo needs what {effect.tool} returned, retry with that result."
            return [requests.for_failure(context.task, text, undo)]
    return []


def finish(flow: Flow, task: TaskState, stop: ev.Stopping) -> ev.TaskFinished:
    """Returns the task's final event, which lists the writes that were unwanted but not undone."""
    keeps_effects = stop.ending.status == "succeeded" and not stop.undo
    calls = [task.calls[name] for name in task.inherited if not keeps_effects]
    calls += [c for c in task.writes_in_effect if not keeps_effects or c.undo_id in task.calls]
    calls = [call for call in calls if not _is_sent_notice(flow, call)]
    calls += (write for write in task.unsettled_writes if write.role == "tool")
    leftovers = (
        ev.Leftover(call.id, call.tool, call.effective, _reason_not_undone(flow, task, stop, call))
        for call in calls
    )
    return ev.TaskFinished(stop.ending, tuple(leftovers))


def can_undo(flow: Flow, effect: Call) -> bool:
    """Returns True if the write is known to have happened, and has an undo that can run."""
    tool = flow.tools[effect.tool]
    lacks_result = effect.result_lost and tool.undo_takes_result
    return tool.has_undo and effect.phase == "done" and not lacks_result


def point_of_no_return(flow: Flow, task: TaskState) -> Call | None:
    """Returns the oldest write in effect whose tool is `final`. Nothing is undone after one."""
    tools = task.effect_tools.union(task.calls[name].tool for name in task.inherited)
    if not any(flow.tools[tool].final for tool in tools):
        return None
    effects = (
        [*_inherited_in_history(task), *task.writes_in_effect]
        if task.inherited
        else task.writes_in_effect
    )
    return next((effect for effect in effects if flow.tools[effect.tool].final), None)


def _is_sent_notice(flow: Flow, call: Call) -> bool:
    """Returns True for a notice that was sent and has no undo. Nobody expects to take one back."""
    tool = flow.tools[call.tool]
    return tool.notice and not tool.has_undo and call.phase == "done"


def _inherited_in_history(task: TaskState) -> list[Call]:
    """Returns the inherited writes that were made in the visits and turns that the fork kept."""
    calls = [call for visit in task.visits for call in task.calls_of(visit)]
    calls += (task.calls[name] for turn in task.loop.turns for name in turn.calls)
    return [call for call in calls if call.id in task.inherited]


def _reason_not_undone(flow: Flow, task: TaskState, stop: ev.Stopping, call: Call) -> str:
    """Returns the reason why a write was not undone."""
    if call.phase != "done":
        return "its outcome is unknown"
    if call.id in task.inherited:
        return "it was done before this task was forked"
    if undo := task.calls.get(call.undo_id):
        return f"{undo.by} skipped its undo" if undo.by else f"its undo is {undo.phase}"
    if final := point_of_no_return(flow, task):
        return f"{final.tool} is a point of no return"
    if stop.undo and flow.tools[call.tool].has_undo and call.result_lost:
        return "its undo needs its result, which could not be recorded"
    return "the tool has no undo" if stop.undo else "undo was not asked for"
