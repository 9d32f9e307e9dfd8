"""How a task moves through steps, forward and back."""

from msgspec.structs import replace

from handrail.core import events as ev
from handrail.core.fold.calls import close_request
from handrail.core.fold.turns import replan
from handrail.core.state import Loop, TaskState, Values, Visit, in_generation
from handrail.core.values import Instant, encode


def begin(event: ev.TaskAccepted) -> TaskState:
    values = Values(event.state, dict.fromkeys(event.inputs, "input"))
    visit = Visit(event.step, f"1.{event.step}", event.at, values)
    reply_to = (event.reply_to,) if event.reply_to else ()
    return TaskState(event, values, visit, reply_to, size=len(encode(event)))


def reply_requested(task: TaskState, event: ev.ReplyRequested) -> TaskState:
    return replace(task, reply_to=(*task.reply_to, event.reply_to))


def step_finished(task: TaskState, event: ev.StepFinished) -> TaskState:
    skip = task.skips.get(event.step)
    task = replace(
        task,
        values=task.values.updated(event.updates, event.sources),
        past=(*task.past, replace(task.visit, why=event.why, turns=task.loop.turns, skip=skip)),
        skips={step: skip for step, skip in task.skips.items() if step != event.step},
        rewound=None,
    )
    return _enter(task, event.to, event.at)


def rewound(task: TaskState, event: ev.Rewound) -> TaskState:
    edit = task.rewind
    assert edit and edit.visit is not None
    task = replace(task, rewind=None, rewound=edit)
    if edit.call:
        return replan(task, edit, task.calls[edit.call])
    return go_back(task, edit.visit, event.at)


def go_back(task: TaskState, number: int, at: Instant) -> TaskState:
    """Forget a visit and all after it, and enter its step again."""
    dropped = task.visits[number:]
    # People's changes outlive a rewind: each applies again when its step is reached.
    changes = dict(task.changes)
    for visit in dropped:
        changes[visit.step] = visit.changed.union(changes.get(visit.step, ()))
    task = replace(task, values=dropped[0].before, past=task.past[:number], changes=changes)
    return _enter(task, dropped[0].step, at)


def stopping(task: TaskState, event: ev.Stopping) -> TaskState:
    if task.request and task.request.kind != "unknown_outcome":
        task = close_request(task, event.at)
    return replace(task, stop=event, rewind=None)


def finished(task: TaskState, event: ev.TaskFinished) -> TaskState:
    return replace(close_request(task, event.at), finished=event)


def _enter(task: TaskState, step: str, at: Instant) -> TaskState:
    changed, said = task.changes.get(step, frozenset()), task.last_word
    data = {field: value for field, value in said.data.items() if field in changed}
    path = in_generation(f"{len(task.past) + 1}.{step}", task.generation)
    return replace(
        task,
        visit=Visit(step, path, at, task.values, len(task.effects), changed),
        values=task.values.updated(data, {field: said.sources[field] for field in data}),
        changes={other: fields for other, fields in task.changes.items() if other != step},
        loop=Loop(),
    )
