"""Checks the limits of an agent, and those on the size of a whole task."""

from collections.abc import Callable, Sequence
from itertools import takewhile

from handrail.core.model.commands import AskModel, Command
from handrail.core.model.events import Problem, StepFinished
from handrail.core.model.flow import Agent, EndStep, Flow
from handrail.core.model.state import TaskState, Turn

CALLS_PER_TURN = 64  # A turn runs at most this many calls. Each further call fails with an error.
MAX_CALLS_PER_REPLY = 99  # A reply with more calls than this is rejected as a whole.
MAX_JOURNAL_BYTES = 64 << 20
MAX_STEPS = 20_000  # The limit on a task's visits, turns and calls together.
MAX_REFUSED_BYTES = 2 << 20

_MAX_CYCLE_TURNS = 6  # How many turns back to look for one that the last turn repeats.


def journal_limit_reached(
    flow: Flow, task: TaskState, commands: Sequence[Command]
) -> Problem | None:
    """Returns an error if the task is too large, and the commands would begin a turn or a step.

    The task may still finish the calls that it has begun, and may still go to an end step.
    """
    if task.size > MAX_JOURNAL_BYTES:
        reason = f"its journal has passed {MAX_JOURNAL_BYTES >> 20} MiB"
    elif len(task.past) + len(task.loop.turns) + len(task.calls) > MAX_STEPS:
        reason = f"it has passed {MAX_STEPS} steps, model turns and calls"
    else:
        return None
    begins_more = any(
        isinstance(command, AskModel)
        or (isinstance(command, StepFinished) and not isinstance(flow.steps[command.to], EndStep))
        for command in commands
    )
    return Problem("journal_limit", f"the task was stopped: {reason}") if begins_more else None


def has_room_for_refusals(task: TaskState) -> bool:
    """Returns True if the journal may record another refused intervention.

    Without a cap, someone with no rights could end a task by filling its journal with refusals.
    """
    return task.refused_bytes < MAX_REFUSED_BYTES


def is_repeat(task: TaskState) -> bool:
    """Returns True if the last turn was empty, or repeated a recent turn's calls and results.

    Turns from before a new write do not count, because reading again shows what the write changed.
    """
    *recent, last = task.loop.turns[-_MAX_CYCLE_TURNS - 1 :]
    if not last.calls:
        return not last.text
    last_calls = _calls_and_results(task, last)
    for turn in reversed(recent):
        if _calls_and_results(task, turn) == last_calls:
            return True
        if not turn.repeat and any(task.calls[name].position is not None for name in turn.calls):
            return False
    return False


def reached(flow: Flow, task: TaskState, agent: Agent, keep_a_turn: bool) -> Problem | None:
    """Returns the first of its limits that the agent has reached, or None.

    With `keep_a_turn`, the step and token limits apply one turn early, which leaves room for a
    partial answer.
    """
    limits, turns = agent.limits, task.loop.turns[task.loop.limits_reset_at :]
    if not turns:
        return None

    def stop(reason: str, what: str) -> Problem:
        last = f"; its last reply was unusable: {turns[-1].problem}" if turns[-1].problem else ""
        return Problem(reason, f"{agent.name} was stopped: {what}{last}")

    if _streak(turns, lambda turn: turn.repeat) >= limits.repeats:
        return stop("no_progress", f"{limits.repeats} turns in a row brought nothing new")
    if _streak(turns, lambda turn: _went_wrong(task, turn)) >= limits.errors:
        return stop("error_limit", f"{limits.errors} turns in a row ended in errors")
    if len(turns) + keep_a_turn >= limits.steps:
        return stop("step_limit", f"it has only {limits.steps} steps")
    if limits.calls and sum(len(turn.calls) for turn in turns) > limits.calls:
        return stop("call_limit", f"it has only {limits.calls} tool calls")
    if limits.tokens and _tokens_after(turns, 1 + keep_a_turn) > limits.tokens:
        return stop("token_limit", f"it has only {limits.tokens} tokens")
    if limits.cost and sum(_cost(flow, task, turn) for turn in turns) >= limits.cost:
        return stop("cost_limit", f"it may cost only {limits.cost:g}")
    if limits.deadline and sum(_working_time(task, turn) for turn in turns) >= limits.deadline:
        return stop("time_limit", f"it may work for only {limits.deadline / 1000:g} s")
    return None


def calls_left(task: TaskState, agent: Agent) -> int:
    """Returns how many calls the agent may make in its next turn."""
    if agent.limits.calls is None:
        return CALLS_PER_TURN
    made = sum(len(turn.calls) for turn in task.loop.turns[task.loop.limits_reset_at :])
    return max(min(agent.limits.calls - made, CALLS_PER_TURN), 0)


def _tokens_after(turns: Sequence[Turn], more: int) -> int:
    """Estimates the tokens used in total after `more` further turns.

    Each prompt contains the previous one, and is assumed to grow by as much as the last did.
    """
    last = turns[-1].tokens
    growth = max(last - turns[-2].tokens, 0) if len(turns) > 1 else 0
    return sum(turn.tokens for turn in turns) + sum(last + growth * (n + 1) for n in range(more))


def _calls_and_results(task: TaskState, turn: Turn) -> list[object]:
    calls = (task.calls[name] for name in turn.calls)
    return [(call.tool, call.arguments, call.value, call.error) for call in calls]


def _streak(turns: Sequence[Turn], predicate: Callable[[Turn], bool]) -> int:
    """Returns how many of the latest turns in a row satisfy the predicate."""
    return len(list(takewhile(predicate, reversed(turns))))


def _went_wrong(task: TaskState, turn: Turn) -> bool:
    """Returns True if all the turn's calls failed, or if it has none, as with an unusable reply."""
    return all(task.calls[name].phase == "failed" for name in turn.calls)


def _cost(flow: Flow, task: TaskState, turn: Turn) -> float:
    calls = (task.calls[name] for name in turn.calls)
    return turn.cost + sum(flow.tools[call.tool].cost for call in calls if call.phase == "done")


def _working_time(task: TaskState, turn: Turn) -> int:
    """Returns the time that a turn spent in the model and in each call's latest attempt.

    Time spent waiting for a person, a retry or a worker does not count.
    """
    calls = (task.calls[name] for name in turn.calls)
    worked, counted_until = turn.took, 0
    for began, ended in sorted((call.started.at, call.ended_at) for call in calls if call.started):
        worked += max(ended - max(began, counted_until), 0)  # Parallel reads count once.
        counted_until = max(counted_until, ended)
    return worked
