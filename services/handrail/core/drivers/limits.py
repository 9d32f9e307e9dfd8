"""When an agent, or a whole task, has had enough."""

from collections.abc import Callable, Sequence
from itertools import takewhile

from handrail.core.model.commands import AskModel, Command
from handrail.core.model.events import Problem, StepFinished
from handrail.core.model.flow import Agent, EndStep, Flow
from handrail.core.model.state import TaskState, Turn
from handrail.util.json import encode

CALLS_PER_TURN = 64
CALLS_PER_REPLY = 99  # Those beyond the turn's are told so. Beyond these, the reply is of no use.
MAX_JOURNAL_BYTES = 64 << 20
MAX_STEPS = 20_000
MAX_REFUSED_BYTES = 2 << 20

_LONGEST_CYCLE = 6


def outgrown(flow: Flow, task: TaskState, commands: Sequence[Command]) -> Problem | None:
    """Why the task may not go on to a new turn or step. What it has begun, it may finish."""
    if task.size > MAX_JOURNAL_BYTES:
        why = f"its journal has passed {MAX_JOURNAL_BYTES >> 20} MiB"
    elif len(task.past) + len(task.loop.turns) + len(task.calls) > MAX_STEPS:
        why = f"it has passed {MAX_STEPS} steps, model turns and calls"
    else:
        return None
    goes_on = any(
        isinstance(command, AskModel)
        or (isinstance(command, StepFinished) and not isinstance(flow.steps[command.to], EndStep))
        for command in commands
    )
    return Problem("journal_limit", f"the task was stopped: {why}") if goes_on else None


def has_room_for_refusals(task: TaskState) -> bool:
    """Or anyone whose messages are refused could still fill a journal, and so end its task."""
    refused = [verdict for verdict in task.verdicts.values() if not verdict.applied]
    return len(encode(refused)) < MAX_REFUSED_BYTES


def is_repeat(task: TaskState) -> bool:
    """Say whether the last turn was empty, or made a recent turn's calls with the same results.

    Turns from before a new write do not count, because reading again shows what it changed.
    """
    *recent, last = task.loop.turns[-_LONGEST_CYCLE - 1 :]
    if not last.calls:
        return not last.text
    trace = _trace(task, last)
    for turn in reversed(recent):
        if _trace(task, turn) == trace:
            return True
        if not turn.repeat and any(task.calls[name].position is not None for name in turn.calls):
            return False
    return False


def reached(flow: Flow, task: TaskState, agent: Agent, keep_a_turn: bool) -> Problem | None:
    """With `keep_a_turn`, steps and tokens run out early, to leave room for a partial answer."""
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
    if agent.limits.calls is None:
        return CALLS_PER_TURN
    made = sum(len(turn.calls) for turn in task.loop.turns[task.loop.limits_reset_at :])
    return max(min(agent.limits.calls - made, CALLS_PER_TURN), 0)


def _tokens_after(turns: Sequence[Turn], more: int) -> int:
    """A forecast. Each prompt holds the last, and is taken to grow as that one did."""
    last = turns[-1].tokens
    growth = max(last - turns[-2].tokens, 0) if len(turns) > 1 else 0
    return sum(turn.tokens for turn in turns) + sum(last + growth * (n + 1) for n in range(more))


def _trace(task: TaskState, turn: Turn) -> list[object]:
    calls = (task.calls[name] for name in turn.calls)
    return [(call.tool, call.arguments, call.value, call.error) for call in calls]


def _streak(turns: Sequence[Turn], counts: Callable[[Turn], bool]) -> int:
    return len(list(takewhile(counts, reversed(turns))))


def _went_wrong(task: TaskState, turn: Turn) -> bool:
    return all(task.calls[name].phase == "failed" for name in turn.calls)


def _cost(flow: Flow, task: TaskState, turn: Turn) -> float:
    calls = (task.calls[name] for name in turn.calls)
    return turn.cost + sum(flow.tools[call.tool].cost for call in calls if call.phase == "done")


def _working_time(task: TaskState, turn: Turn) -> int:
    """Model and tools only: waiting for a person, a retry or a worker is not work."""
    calls = (task.calls[name] for name in turn.calls)
    worked, counted_to = turn.took, 0
    for began, ended in sorted((call.started.at, call.ended_at) for call in calls if call.started):
        worked += max(ended - max(began, counted_to), 0)  # Parallel reads count once.
        counted_to = max(counted_to, ended)
    return worked
