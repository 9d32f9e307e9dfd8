"""Folds the events that start a task, move it between steps, rewind it and end it."""

from collections import Counter

from msgspec.structs import replace

from handrail.core.fold.calls import close_request
from handrail.core.fold.turns import replan
from handrail.core.model import events as ev
from handrail.core.model.state import (
    AgentLoop,
    Change,
    StateValues,
    TaskState,
    Visit,
    in_generation,
    person,
)
from handrail.util.json import encode
from handrail.util.persistent import Log
from handrail.util.time import Instant


def begin(event: ev.TaskAccepted) -> TaskState:
    """Returns the state of a task that has just been accepted."""
    values = StateValues(event.state, dict.fromkeys(event.inputs, "input"))
    visit = Visit(event.step, f"1.{event.step}", event.at, values, entered_with=event.state)
    reply_to = (event.reply_to,) if event.reply_to else ()
    return TaskState(event, values, visit, reply_to, size=len(encode(event)))


def reply_requested(task: TaskState, event: ev.ReplyRequested) -> TaskState:
    return replace(task, reply_to=(*task.reply_to, event.reply_to))


def step_finished(task: TaskState, event: ev.StepFinished) -> TaskState:
    """Moves the current visit to `past`, applies the step's updates, and enters the next step."""
    skip = task.skips.get(event.step)
    for who in skip.people if skip else ():
        task = task.with_change(Change(who, "skip", event.step, event.updates))
    visit = replace(
        task.visit,
        why=event.why,
        turns=task.loop.turns,
        skip=skip,
        changes_by_end=len(task.changes),
        updated=tuple(event.updates),
    )
    task = replace(
        task,
        values=task.values.updated(event.updates, event.sources),
        past=task.past.plus(visit),
        visits_to=task.visits_to | {event.step: task.visits_to.get(event.step, 0) + 1},
        skip_votes=task.skip_votes and tuple(v for v in task.skip_votes if v.target != event.step),
        skips={step: skip for step, skip in task.skips.items() if step != event.step},
        last_rewind=None,
    )
    return _enter(task, event.to, event.at)


def rewound(task: TaskState, event: ev.Rewound) -> TaskState:
    """Goes back to the call or the step that the pending edit changed."""
    edit = task.rewind
    assert edit and edit.visit is not None
    task = replace(task, rewind=None, last_rewind=edit)
    if edit.call:
        return replan(task, edit, task.calls[edit.call])
    return go_back(task, edit.visit, event.at)


def go_back(task: TaskState, index: int, now: Instant) -> TaskState:
    """Drops the visit at `index` and all later ones, and enters that visit's step again."""
    dropped = task.visits[index:]
    # People's edits survive a rewind. Each is applied again when the task reaches its step.
    edits = dict(task.pending_edits)
    for visit in dropped:
        edits[visit.step] = visit.edited_fields.union(edits.get(visit.step, ()))
    past = Log(task.past[:index])
    visits_to = dict(Counter(visit.step for visit in past))
    task = replace(
        task, values=dropped[0].before, past=past, visits_to=visits_to, pending_edits=edits
    )
    return _enter(task, dropped[0].step, now)


def stopping(task: TaskState, event: ev.Stopping) -> TaskState:
    """Records that the task is stopping, and cancels any rewind.

    A request about an unknown outcome stays open, because the undo may depend on the answer.
    """
    if task.request and task.request.kind != "unknown_outcome":
        task = close_request(task, event.at)
    return replace(task, stop=event, rewind=None, undo_position=None)


def finished(task: TaskState, event: ev.TaskFinished) -> TaskState:
    return replace(close_request(task, event.at), finished=event)


def _enter(task: TaskState, step: str, now: Instant) -> TaskState:
    """Starts a visit to the step, and applies the edits that were waiting for that step."""
    fields, before = task.pending_edits.get(step, frozenset()), task.values
    path = in_generation(f"{len(task.past) + 1}.{step}", task.generation)
    visit = Visit(
        step=step,
        path=path,
        entered_at=now,
        before=before,
        effects_before=len(task.effects),
        edited_fields=fields,
        entered_with=before.data,
    )
    task = replace(task, visit=visit, loop=AgentLoop())
    if step not in task.pending_edits:
        return task
    for field in sorted(fields):
        edit = task.last_edit[field]
        old, new = {field: before.data.get(field)}, {field: edit.params[field]}
        task = replace(task, values=task.values.updated(new, {field: person(edit.by)}))
        task = task.with_change(Change(ev.author(edit), "state", step, new, old))
    return replace(
        task,
        visit=replace(task.visit, entered_with=task.values.data),
        pending_edits={other: edit for other, edit in task.pending_edits.items() if other != step},
    )
