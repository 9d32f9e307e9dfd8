"""How a task moves through turns and steps, forward and back."""

from msgspec.structs import replace

from handrail.core import events as ev
from handrail.core.fold.calls import add, close_request
from handrail.core.state import Call, TaskState, Turn, Values, Visit, in_generation, turn_path
from handrail.core.values import Instant


def begin(event: ev.TaskAccepted) -> TaskState:
    values = Values(event.state, dict.fromkeys(event.inputs, "input"))
    visit = Visit(event.step, f"1.{event.step}", event.at, values)
    return TaskState(event, values, visit, (event.reply_to,) if event.reply_to else ())


def reply_requested(task: TaskState, event: ev.ReplyRequested) -> TaskState:
    return replace(task, reply_to=(*task.reply_to, event.reply_to))


def model_replied(task: TaskState, event: ev.ModelReplied) -> TaskState:
    if not _awaits(task, event.turn):
        return task
    ids = tuple(f"{event.turn}/{index + 1}" for index in range(len(event.calls)))
    for call_id, asked in zip(ids, event.calls, strict=True):
        call = Call(call_id, asked.tool, asked.arguments)
        if asked.problem:
            call = replace(call, phase="failed", cause="invalid_arguments", error=asked.problem)
        task = task.having(call)
    turn = Turn(event.text, ids, event.problem)
    return replace(task, turns=(*task.turns, turn), model_failures=())


def model_failed(task: TaskState, event: ev.ModelFailed) -> TaskState:
    if not _awaits(task, event.turn):
        return task
    return replace(task, model_failures=(*task.model_failures, event))


def step_finished(task: TaskState, event: ev.StepFinished) -> TaskState:
    task = replace(
        task,
        values=task.values.updated(event.updates, event.sources),
        past=(*task.past, replace(task.visit, why=event.why)),
        skips={step: skip for step, skip in task.skips.items() if step != event.step},
        rewound=None,
    )
    return _enter(task, event.to, event.at)


def rewound(task: TaskState, event: ev.Rewound) -> TaskState:
    edit = task.rewind
    assert edit and edit.visit is not None
    task = replace(task, rewind=None, rewound=edit, model_failures=())
    if edit.call:
        return _replan(task, edit, task.calls[edit.call])
    dropped = (*task.past, task.visit)[edit.visit :]
    # People's changes outlive a rewind: each applies again when its step is reached.
    changes: dict[str, Values] = {}
    for step, change in [*((visit.step, visit.change) for visit in dropped), *task.changes.items()]:
        changes[step] = changes.get(step, Values()).updated(change.data, change.sources)
    task = replace(task, values=dropped[0].before, past=task.past[: edit.visit], changes=changes)
    return _enter(task, edit.step, event.at)


def stopping(task: TaskState, event: ev.Stopping) -> TaskState:
    if task.request and task.request.kind != "unknown_outcome":
        task = close_request(task, event.at)
    return replace(task, stop=event, rewind=None)


def finished(task: TaskState, event: ev.TaskFinished) -> TaskState:
    return replace(close_request(task, event.at), finished=event)


def _awaits(task: TaskState, turn: str) -> bool:
    """A reply to a turn that a person has overtaken stays in the journal and changes nothing."""
    return turn == task.next_turn and task.stop is None


def _enter(task: TaskState, step: str, at: Instant) -> TaskState:
    change = task.changes.get(step, Values())
    path = in_generation(f"{len(task.past) + 1}.{step}", task.generation)
    return replace(
        task,
        visit=Visit(step, path, at, task.values, len(task.effects), change),
        values=task.values.updated(change.data, change.sources),
        changes={other: change for other, change in task.changes.items() if other != step},
        turns=(),
        turns_forgiven=0,
        model_failures=(),
    )


def _replan(task: TaskState, edit: ev.Modified, target: Call) -> TaskState:
    """Forget the turns after a call, and plan it and the rest of its turn afresh."""
    number = next(n for n, turn in enumerate(task.turns) if target.id in turn.calls)
    turn = task.turns[number]
    start = turn.calls.index(target.id)
    ids = list(turn.calls[:start])
    for old in (task.calls[call_id] for call_id in turn.calls[start:]):
        ids.append(f"{turn_path(task, number)}/{len(ids) + 1}")
        call = Call(ids[-1], old.tool, old.arguments, edit=old.edit)
        if old is target:
            call = replace(call, arguments=old.arguments | edit.params, edit=edit)
        elif old.cause == "invalid_arguments":
            call = replace(old, id=call.id)
        task = add(task, call)
    turns = (*task.turns[:number], replace(turn, calls=tuple(ids)))
    return replace(task, turns=turns, turns_forgiven=min(task.turns_forgiven, number))
