"""How an agent's turns add up."""

from msgspec.structs import replace

from handrail.core.fold.calls import add
from handrail.core.model import events as ev
from handrail.core.model.state import Call, Loop, TaskState, Turn, turn_path


def replied(task: TaskState, event: ev.ModelReplied) -> TaskState:
    if not _awaits(task, event.turn):
        return task
    ids = tuple(f"{event.turn}/{index + 1}" for index in range(len(event.calls)))
    for call_id, asked in zip(ids, event.calls, strict=True):
        call = Call(call_id, asked.tool, asked.arguments)
        if asked.problem:
            call = replace(call, phase="failed", cause="invalid_arguments", error=asked.problem)
        task = task.with_call(call)
    tokens = event.prompt_tokens + event.completion_tokens
    turn = Turn(
        text=event.text,
        calls=ids,
        problem=event.problem,
        tokens=tokens,
        took=event.took,
        cost=event.cost,
    )
    return _with(task, turns=(*task.loop.turns, turn), failures=())


def failed(task: TaskState, event: ev.ModelFailed) -> TaskState:
    return _with(task, failures=(*task.loop.failures, event)) if _awaits(task, event.turn) else task


def recalled(task: TaskState, event: ev.Recalled) -> TaskState:
    return replace(task, history=event.exchanges)


def intent_found(task: TaskState, event: ev.IntentFound) -> TaskState:
    return _with(task, intent=event, failures=()) if _awaits(task, event.turn) else task


def condensed(task: TaskState, event: ev.Condensed) -> TaskState:
    return _with(task, layout=event) if _awaits(task, event.turn) else task


def repeat_noticed(task: TaskState, event: ev.RepeatNoticed) -> TaskState:
    *earlier, last = task.loop.turns
    return _with(task, turns=(*earlier, replace(last, repeat=True)))


def stopped(task: TaskState, event: ev.AgentStopped) -> TaskState:
    return _with(task, stopped=event.why, stopped_at=len(task.loop.turns))


def forgive(task: TaskState, advice: str | None) -> TaskState:
    """A person lets the agent go on, with its limits counted afresh."""
    turns = task.loop.turns
    if turns and advice:
        turns = (*turns[:-1], replace(turns[-1], advice=advice))
    return _with(task, turns=turns, limits_reset_at=len(turns), failures=(), stopped=None)


def replan(task: TaskState, edit: ev.Modified, target: Call) -> TaskState:
    """Forget the turns after a call, and plan it and the rest of its turn afresh."""
    number = next(n for n, turn in enumerate(task.loop.turns) if target.id in turn.calls)
    turn = task.loop.turns[number]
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
    return _ending_with(task, number, ids)


def go_on_after(task: TaskState, count: int) -> TaskState:
    """Keep so many turns, and plan afresh the calls of the last that did not go through."""
    ids: list[str] = []
    for call in (task.calls[name] for name in task.loop.turns[count - 1].calls):
        if not call.settled or call.cause == "tool_failed":
            name = f"{turn_path(task, count - 1)}/{len(ids) + 1}"
            call = Call(name, call.tool, call.arguments, edit=call.edit)
            task = task.with_call(call)
        ids.append(call.id)
    return forgive(_ending_with(task, count - 1, ids), None)


def _ending_with(task: TaskState, number: int, calls: list[str]) -> TaskState:
    loop, layout = task.loop, task.loop.layout
    turns = (*loop.turns[:number], replace(loop.turns[number], calls=tuple(calls), repeat=False))
    if layout.briefed > number:
        layout = ev.Condensed(forgotten=layout.forgotten)  # It tells of turns that are now undone.
    return replace(
        task, loop=Loop(turns, min(loop.limits_reset_at, number), (), loop.intent, layout)
    )


def _awaits(task: TaskState, turn: str) -> bool:
    """A reply to a turn that a person has overtaken stays in the journal and changes nothing."""
    return turn == task.next_turn and task.stop is None


def _with(task: TaskState, **changes: object) -> TaskState:
    return replace(task, loop=replace(task.loop, **changes))
