"""Takes effects back, newest first, and says what is left."""

from bisect import bisect_right
from collections.abc import Sequence

from handrail.core import requests
from handrail.core.calls.machine import DecisionContext, drive, obtain
from handrail.core.model import events as ev
from handrail.core.model.commands import Command
from handrail.core.model.flow import Flow
from handrail.core.model.state import Call, TaskState


def fail(at: DecisionContext, ending: ev.Ending, call: Call | None = None) -> ev.AnyEvent:
    """End badly and undo; or, past the point of no return, ask a person how to go on."""
    assert ending.error
    if point_of_no_return(at.flow, at.task):
        return requests.for_failure(at.task, ending.error.detail, call)
    return ev.Stopping(ending, undo=True)


def wind_down(at: DecisionContext, stop: ev.Stopping) -> list[Command]:
    flow, task = at.flow, at.task
    undoing = stop.undo and not point_of_no_return(flow, task)
    write = task.unsettled_write
    if write and write.phase == "running":
        return drive(at, write)
    if undoing and task.has_written:
        matters = hinges_on_its_write(flow, task)
        if task.request and (matters or not write):
            return [requests.wait(task, task.request, at.now)]
        if commands := drive(at, write) if write and matters else unwind(at, task.effects):
            return commands
    return [finish(flow, task, stop)]


def hinges_on_its_write(flow: Flow, task: TaskState) -> bool:
    """Say whether what to undo, and whether to, depends on a write of unknown outcome."""
    writes = task.unsettled_writes
    return bool(writes) and any(flow.tools[c.tool].has_undo for c in [*writes, *task.standing])


def takes_result(task: TaskState, call: Call) -> bool:
    """A failed undo, of a write whose result is missing or was a person's word."""
    if call.role != "undo" or call.phase != "failed" or not call.of:
        return False
    return bool((effect := task.calls[call.of]).by) or effect.value is None


def unwind(at: DecisionContext, effects: Sequence[str]) -> list[Command]:
    """Undo these effects, which are listed oldest first, from where the undo has got to."""
    calls, end = at.task.calls, len(effects)
    if at.task.undone_above is not None:
        end = bisect_right(
            effects, at.task.undone_above, key=lambda name: calls[name].position or 0
        )
    for effect in (calls[effects[place]] for place in reversed(range(end))):
        if not can_undo(at.flow, effect):
            continue
        plan = ev.CallPlanned(effect.undo_id, effect.tool, effect.effective, "undo", effect.id)
        undo = obtain(at, plan)
        if not isinstance(undo, Call):
            return undo
        if undo.phase == "failed":
            text = f"{effect.tool} could not be undone: {undo.error}"
            if takes_result(at.task, undo):
                text += f"\nIf the undo needs what {effect.tool} returned, retry with that result."
            return [requests.for_failure(at.task, text, undo)]
    return []


def finish(flow: Flow, task: TaskState, stop: ev.Stopping) -> ev.TaskFinished:
    meant_to_stand = stop.ending.status == "succeeded" and not stop.undo
    calls = [task.calls[name] for name in task.inherited if not meant_to_stand]
    calls += [c for c in task.standing if not meant_to_stand or c.undo_id in task.calls]
    calls += (write for write in task.unsettled_writes if write.role == "tool")
    leftovers = (
        ev.Leftover(call.id, call.tool, call.effective, _why_left(flow, task, stop, call))
        for call in calls
    )
    return ev.TaskFinished(stop.ending, tuple(leftovers))


def can_undo(flow: Flow, effect: Call) -> bool:
    tool = flow.tools[effect.tool]
    lacks_result = effect.result_lost and tool.undo_takes_result
    return tool.has_undo and effect.phase == "done" and not lacks_result


def point_of_no_return(flow: Flow, task: TaskState) -> Call | None:
    tools = task.effect_tools.union(task.calls[name].tool for name in task.inherited)
    if not any(flow.tools[tool].final for tool in tools):
        return None
    effects = [*_built_on(task), *task.standing] if task.inherited else task.standing
    return next((effect for effect in effects if flow.tools[effect.tool].final), None)


def _built_on(task: TaskState) -> list[Call]:
    """The inherited writes that a fork has kept as its own past."""
    calls = [call for visit in task.visits for call in task.calls_of(visit)]
    calls += (task.calls[name] for turn in task.loop.turns for name in turn.calls)
    return [call for call in calls if call.id in task.inherited]


def _why_left(flow: Flow, task: TaskState, stop: ev.Stopping, call: Call) -> str:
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
