"""Decides where a fork may begin, and which events it takes over from its parent."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from handrail.api.messages import Refusal
from handrail.core.model import events as ev
from handrail.core.model.state import Call, TaskState
from handrail.util.errors import suggest

# A fork does not inherit these events, which are about the parent's callers and cards and not about
# its work.
_NOT_INHERITED = (ev.TaskAccepted, ev.ReplyRequested, ev.Intervened, ev.CardSent, ev.ForkMade)


class ForkPoint(NamedTuple):
    """Says how many visits a fork keeps, and how many model turns of the visit after them."""

    visit: int = 0
    turn: int = 0


class _Write(NamedTuple):
    """Holds a write with the nearest fork points before and after it."""

    call: Call
    before: ForkPoint
    after: ForkPoint


def point_at(task: TaskState, step: str | None, turn: int | None) -> ForkPoint:
    """Returns the point just before the latest visit to `step`, or before a turn of the last step.

    Turns count from 1. With neither `step` nor `turn`, it returns the start of the task. Raises
    Refusal for an unknown point.
    """
    steps = [visit.step for visit in task.visits]
    last_visit = len(task.past)
    if step is not None and step not in steps:
        detail = f"this task has not been to {step!r}; {suggest(step, set(steps))}"
        raise Refusal("unknown_step", detail)
    if turn is None:
        return ForkPoint(last_visit - steps[::-1].index(step)) if step else ForkPoint()
    if step not in (None, task.visit.step):
        raise Refusal("invalid", f"turn: only the last step, {task.visit.step}, has turns")
    if turn > len(task.loop.turns):
        raise Refusal("invalid", f"turn: {task.visit.step} has had {len(task.loop.turns)} turns")
    return ForkPoint(last_visit, turn - 1)


def point_of_retry(task: TaskState) -> ForkPoint:
    """Returns the point from which a retry runs the task again.

    That is the earliest point that repeats no write which may be in effect. Starting early means
    that as many reads as possible run again, and give fresh results. If a write before that point
    may have been undone, the retry starts before that write instead.
    """
    writes = _writes(task)
    in_effect = task.possible_effects
    after_effects = max((w.after for w in writes if w.call.id in in_effect), default=ForkPoint())
    return min([after_effects, *(w.before for w in writes if _may_be_undone(task, w.call))])


def require_sound(task: TaskState, point: ForkPoint) -> None:
    """Raises Refusal if a fork from this point would build on a write that may have been undone."""
    for call, before, _ in _writes(task):
        if before < point and _may_be_undone(task, call):
            where = describe(task, before)
            raise Refusal("undone", f"{call.tool} was undone; fork from {where} or earlier")


def describe(task: TaskState, point: ForkPoint) -> str:
    """Returns the point in words, such as "step pay", "turn 2" or "the start"."""
    if point.turn:
        return f"turn {point.turn + 1}"
    return f"step {task.visits[point.visit].step}" if point.visit else "the start"


def history(journal: Sequence[ev.AnyEvent]) -> tuple[ev.AnyEvent, ...]:
    """Returns the events that a fork inherits, with any earlier fork's history flattened in."""
    events: list[ev.AnyEvent] = []
    for event in journal:
        if isinstance(event, ev.Forked):
            events += [*event.history, replace(event, history=())]
        elif not isinstance(event, _NOT_INHERITED):
            events.append(event)
    return tuple(events)


def _writes(task: TaskState) -> list[_Write]:
    """Returns the writes that the task has sent, except those that a rewind has dropped."""
    last_visit = len(task.past)
    calls = [
        _Write(call, ForkPoint(number), ForkPoint(min(number + 1, last_visit)))
        for number, visit in enumerate(task.visits)
        for call in task.calls_of(visit)
    ]
    for number, turn in enumerate(task.loop.turns):
        before, after = ForkPoint(last_visit, number), ForkPoint(last_visit, number + 1)
        calls += (_Write(task.calls[name], before, after) for name in turn.calls)
    return [write for write in calls if write.call.wrote]


def _may_be_undone(task: TaskState, write: Call) -> bool:
    """Returns True if the write was undone, or if its undo may have run."""
    undo = task.calls.get(write.undo_id)
    return undo is not None and (
        undo.outcome_in_doubt or undo.phase in ("running", "unknown", "done")
    )
