"""How a fork turns its parent's state into its own."""

from msgspec.structs import replace

from handrail.core.fold import steps, turns
from handrail.core.model import events as ev
from handrail.core.model.state import TaskState, Values, Visit
from handrail.util.persistent import Log


def branch(parent: TaskState, event: ev.Forked) -> TaskState:
    """The parent's effects are known to the fork but are not its own, so it never undoes them."""
    skipped = {visit.step: visit.skip for visit in parent.visits[event.visit :] if visit.skip}
    task = replace(
        parent,
        inherited=parent.left_behind,
        denied=tuple(call.id for call in parent.denials),
        effects=Log(),
        effect_tools=frozenset(),
        has_written=False,
        open_writes=(),
        undone_above=None,
        closed_requests=Log(),
        skip_votes=(),
        generation=parent.generation + 1,
        values=_unwaived(parent.values),
        past=Log(map(_taken_over, parent.past)),
        visit=_taken_over(parent.visit),
        skips=skipped | parent.skips,  # Whoever skipped a step may have done it by hand.
        asking=None,
        rewind=None,
        rewound=None,
        stop=None,
        finished=None,
    )
    if event.turn:
        return turns.go_on_after(task, event.turn)
    return steps.go_back(task, event.visit, event.at)


def made(task: TaskState, event: ev.ForkMade) -> TaskState:
    return replace(task, fork=event)


def _taken_over(visit: Visit) -> Visit:
    return replace(visit, effects_before=0, inherited=True, before=_unwaived(visit.before))


def _unwaived(values: Values) -> Values:
    """A rule that waived an approval did so for the parent, at that time."""
    stale = {field: "parent" for field, by in values.sources.items() if by.startswith("rule:")}
    return Values(values.data, values.sources | stale)
