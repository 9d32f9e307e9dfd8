"""Where a fork may begin, and what it takes over from its parent."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from handrail.api.messages import Refusal
from handrail.core.model import events as ev
from handrail.core.model.state import Call, TaskState
from handrail.util.errors import suggest

# These are about the parent's callers and cards, and say nothing of its work.
_NOT_INHERITED = (ev.TaskAccepted, ev.ReplyRequested, ev.Intervened, ev.CardSent, ev.ForkMade)


class ForkPoint(NamedTuple):
    """How many visits a fork keeps, and how many turns of the next."""

    visit: int = 0
    turn: int = 0


def point_at(task: TaskState, step: str | None, turn: int | None) -> ForkPoint:
    """Raises Refusal."""
    steps, last = [visit.step for visit in task.visits], len(task.past)
    if step is not None and step not in steps:
        detail = f"this task has not been to {step!r}; {suggest(step, set(steps))}"
        raise Refusal("unknown_step", detail)
    if turn is None:
        return ForkPoint(last - steps[::-1].index(step)) if step else ForkPoint()
    if step not in (None, task.visit.step):
        raise Refusal("invalid", f"turn: only the last step, {task.visit.step}, has turns")
    if turn > len(task.loop.turns):
        raise Refusal("invalid", f"turn: {task.visit.step} has had {len(task.loop.turns)} turns")
    return ForkPoint(last, turn - 1)


def point_of_retry(task: TaskState) -> ForkPoint:
    """As early as repeats no write, so that reads are fresh; but before any that was undone."""
    writes, left = _writes(task), task.left_behind
    past_all = max((after for call, _, after in writes if call.id in left), default=ForkPoint())
    return min([past_all, *(before for call, before, _ in writes if _taken_back(task, call))])


def require_sound(task: TaskState, point: ForkPoint) -> None:
    """A fork must not build on an effect that is gone. Raises Refusal."""
    for call, before, _ in _writes(task):
        if before < point and _taken_back(task, call):
            where = describe(task, before)
            raise Refusal("undone", f"{call.tool} was undone; fork from {where} or earlier")


def describe(task: TaskState, point: ForkPoint) -> str:
    if point.turn:
        return f"turn {point.turn + 1}"
    return f"step {task.visits[point.visit].step}" if point.visit else "the start"


def history(journal: Sequence[ev.AnyEvent]) -> tuple[ev.AnyEvent, ...]:
    """Flat, however many forks it has been through."""
    events: list[ev.AnyEvent] = []
    for event in journal:
        if isinstance(event, ev.Forked):
            events += [*event.history, replace(event, history=())]
        elif not isinstance(event, _NOT_INHERITED):
            events.append(event)
    return tuple(events)


def _writes(task: TaskState) -> list[tuple[Call, ForkPoint, ForkPoint]]:
    """The writes on the task's present path, each with the points just before and after it."""
    last = len(task.past)
    writes = [
        (call, ForkPoint(number), ForkPoint(min(number + 1, last)))
        for number, visit in enumerate(task.visits)
        for call in task.calls_of(visit)
    ]
    for number, turn in enumerate(task.loop.turns):
        around = ForkPoint(last, number), ForkPoint(last, number + 1)
        writes += ((task.calls[name], *around) for name in turn.calls)
    return [write for write in writes if write[0].wrote]


def _taken_back(task: TaskState, write: Call) -> bool:
    """Or it may have been."""
    undo = task.calls.get(write.undo_id)
    return undo is not None and (
        undo.outcome_in_doubt or undo.phase in ("running", "unknown", "done")
    )
