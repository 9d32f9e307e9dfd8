"""Folds the events of an agent's turns."""

from msgspec.structs import replace

from handrail.core.fold.calls import add
from handrail.core.model import events as ev
from handrail.core.model.state import AgentLoop, Call, TaskState, Turn, turn_path


def replied(task: TaskState, event: ev.ModelReplied) -> TaskState:
    """Adds the model's reply as a turn, and plans the calls that it asks for."""
    if not _is_awaited(task, event.turn):
        return task
    ids = tuple(f"{event.turn}/{index + 1}" for index in range(len(event.calls)))
    for call_id, requested in zip(ids, event.calls, strict=True):
        call = Call(call_id, requested.tool, requested.arguments)
        if requested.problem:
            call = replace(call, phase="failed", cause="invalid_arguments", error=requested.problem)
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
    return _with_loop(task, turns=(*task.loop.turns, turn), failures=())


def failed(task: TaskState, event: ev.ModelFailed) -> TaskState:
    if not _is_awaited(task, event.turn):
        return task
    return _with_loop(task, failures=(*task.loop.failures, event))


def recalled(task: TaskState, event: ev.Recalled) -> TaskState:
    return replace(task, history=event.exchanges)


def intent_found(task: TaskState, event: ev.IntentFound) -> TaskState:
    return _with_loop(task, intent=event, failures=()) if _is_awaited(task, event.turn) else task


def condensed(task: TaskState, event: ev.Condensed) -> TaskState:
    return _with_loop(task, condensed=event) if _is_awaited(task, event.turn) else task


def repeat_noticed(task: TaskState, event: ev.RepeatNoticed) -> TaskState:
    *earlier, last = task.loop.turns
    return _with_loop(task, turns=(*earlier, replace(last, repeat=True)))


def stopped(task: TaskState, event: ev.AgentStopped) -> TaskState:
    return _with_loop(task, stopped=event.why, stopped_at=len(task.loop.turns))


def reset_limits(task: TaskState, advice: str | None) -> TaskState:
    """Lets a stopped agent go on, with its limits counted from now. The model is shown `advice`."""
    turns = task.loop.turns
    if turns and advice:
        turns = (*turns[:-1], replace(turns[-1], advice=advice))
    return _with_loop(task, turns=turns, limits_reset_at=len(turns), failures=(), stopped=None)


def replan(task: TaskState, edit: ev.Modified, target: Call) -> TaskState:
    """Rewinds an agent to the edited call `target`.

    Later turns are dropped. The edited call and the calls after it in its turn are planned again
    under new ids.
    """
    index = next(n for n, turn in enumerate(task.loop.turns) if target.id in turn.calls)
    turn = task.loop.turns[index]
    start = turn.calls.index(target.id)
    ids = list(turn.calls[:start])
    for old in (task.calls[call_id] for call_id in turn.calls[start:]):
        ids.append(f"{turn_path(task, index)}/{len(ids) + 1}")
        call = Call(ids[-1], old.tool, old.arguments, edit=old.edit)
        if old is target:
            call = replace(call, arguments=old.arguments | edit.params, edit=edit)
        elif old.cause == "invalid_arguments":
            call = replace(old, id=call.id)
        task = add(task, call)
    return _truncate_turns(task, index, ids)


def resume_after(task: TaskState, count: int) -> TaskState:
    """Keeps the first `count` turns for a fork, and resets the agent's limits.

    Calls of the last kept turn are planned again if they are unsettled, or if their tool failed.
    """
    ids: list[str] = []
    for call in (task.calls[name] for name in task.loop.turns[count - 1].calls):
        if not call.settled or call.cause == "tool_failed":
            name = f"{turn_path(task, count - 1)}/{len(ids) + 1}"
            call = Call(name, call.tool, call.arguments, edit=call.edit)
            task = task.with_call(call)
        ids.append(call.id)
    return reset_limits(_truncate_turns(task, count - 1, ids), None)


def _truncate_turns(task: TaskState, index: int, calls: list[str]) -> TaskState:
    """Makes the turn at `index` the agent's last, and gives it these calls."""
    loop, condensed = task.loop, task.loop.condensed
    turns = (*loop.turns[:index], replace(loop.turns[index], calls=tuple(calls), repeat=False))
    if condensed.briefed > index:
        # Start condensing afresh, because the condensed part of the prompt describes turns that are
        # now dropped or changed.
        condensed = ev.Condensed(forgotten=condensed.forgotten)
    limits_reset_at = min(loop.limits_reset_at, index)
    return replace(
        task, loop=AgentLoop(turns, limits_reset_at, intent=loop.intent, condensed=condensed)
    )


def _is_awaited(task: TaskState, turn: str) -> bool:
    """Returns True if the task still needs the model's reply for this turn.

    After a rewind or a stop, a late reply stays in the journal but changes nothing.
    """
    return turn == task.next_turn and task.stop is None


def _with_loop(task: TaskState, **changes: object) -> TaskState:
    return replace(task, loop=replace(task.loop, **changes))
