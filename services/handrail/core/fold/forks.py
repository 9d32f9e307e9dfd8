"""Folds the events of forks."""

from msgspec.structs import replace

from handrail.core.fold import steps, turns
from handrail.core.model import events as ev
from handrail.core.model.state import StateValues, TaskState, Visit
from handrail.util.persistent import Log


def branch(parent: TaskState, event: ev.Forked) -> TaskState:
    """Turns the parent's final state into the fork's first, at the point that the event names.

    The parent's effects become `inherited`: the fork knows about them, but never undoes them.
    """
    skipped = {visit.step: visit.skip for visit in parent.visits[event.visit :] if visit.skip}
    task = replace(
        parent,
        inherited=parent.possible_effects,
        denied=tuple(call.id for call in parent.denials),
        effects=Log(),
        effect_tools=frozenset(),
        has_written=False,
        open_writes=(),
        undo_position=None,
        closed_requests=Log(),
        skip_votes=(),
        generation=parent.generation + 1,
        values=_without_waivers(parent.values),
        past=Log(map(_as_inherited, parent.past)),
        visit=_as_inherited(parent.visit),
        # A skipped step stays skipped, because the person may have done its work by hand.
        skips=skipped | parent.skips,
        request_event=None,
        rewind=None,
        last_rewind=None,
        stop=None,
        finished=None,
    )
    if event.turn:
        return turns.resume_after(task, event.turn)
    return steps.go_back(task, event.visit, event.at)


def made(task: TaskState, event: ev.ForkMade) -> TaskState:
    return replace(task, fork=event)


def _as_inherited(visit: Visit) -> Visit:
    return replace(visit, effects_before=0, inherited=True, before=_without_waivers(visit.before))


def _without_waivers(values: StateValues) -> StateValues:
    """Returns the values with each `rule:` source renamed, so that they waive no approval.

    Only a flag that a rule set can waive an approval. The parent's waivers do not carry over to a
    fork, because the rules judged the circumstances of that time.
    """
    from_rules = {field: "parent" for field, by in values.sources.items() if by.startswith("rule:")}
    return StateValues(values.data, values.sources | from_rules)
