"""Computes a task's state by applying its events in order.

Nothing here reads a flow, a clock or user code, so a journal always folds to the same state.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from handrail.core.fold import calls, forks, people, steps, turns
from handrail.core.model import events as ev
from handrail.core.model.state import TaskState
from handrail.util.json import encode


def _forked(task: TaskState, event: ev.Forked) -> TaskState:
    """Replays the parent's history, then turns the resulting state into the fork's own."""
    return forks.branch(apply_all(task, event.history), event)


# The function that folds each type of event. `TaskAccepted` has none: it starts the fold.
TRANSITIONS: dict[type[ev.Event], Callable[[TaskState, Any], TaskState]] = {
    ev.ReplyRequested: steps.reply_requested,
    ev.ModelReplied: turns.replied,
    ev.ModelFailed: turns.failed,
    ev.Recalled: turns.recalled,
    ev.IntentFound: turns.intent_found,
    ev.Condensed: turns.condensed,
    ev.RepeatNoticed: turns.repeat_noticed,
    ev.AgentStopped: turns.stopped,
    ev.StepFinished: steps.step_finished,
    ev.Rewound: steps.rewound,
    ev.Stopping: steps.stopping,
    ev.TaskFinished: steps.finished,
    ev.Forked: _forked,
    ev.ForkMade: forks.made,
    ev.CallPlanned: calls.planned,
    ev.CallResolved: calls.resolved,
    ev.CallStarted: calls.started,
    ev.CallSucceeded: calls.succeeded,
    ev.CallFailed: calls.failed,
    ev.CallUnknown: calls.unknown,
    ev.CallReconciled: calls.reconciled,
    ev.CallAssumed: calls.assumed,
    ev.CallSimulated: calls.simulated,
    ev.CallReused: calls.reused,
    ev.CallAbandoned: calls.abandoned,
    ev.RequestOpened: people.opened,
    ev.RequestReminded: people.reminded,
    ev.CardSent: people.card_sent,
    ev.RequestExpired: people.expired,
    ev.RequestDecided: people.decided,
    ev.Intervened: people.intervened,
    ev.Modified: people.modified,
    ev.SkipProposed: people.skip_proposed,
    ev.SkipLapsed: people.skip_lapsed,
    ev.CallOverridden: people.call_overridden,
    ev.StepOverridden: people.step_overridden,
}


def apply(task: TaskState, event: ev.AnyEvent) -> TaskState:
    """Returns the state after one more event."""
    return replace(TRANSITIONS[type(event)](task, event), size=task.size + len(encode(event)))


def apply_all(task: TaskState, events: Iterable[ev.AnyEvent]) -> TaskState:
    for event in events:
        task = apply(task, event)
    return task


def replay(journal: Sequence[ev.AnyEvent]) -> TaskState:
    """Returns the state of a task from its whole journal."""
    accepted, *rest = journal
    assert isinstance(accepted, ev.TaskAccepted)
    return apply_all(steps.begin(accepted), rest)
