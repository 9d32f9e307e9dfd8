"""Lists every way in which a call can change its phase.

`calls.machine` explains the phases, and `fold` makes the moves. Nothing reads this table while a
task runs. Instead, the tests check that the fold makes no move that is missing here, and that it
can make each one that is listed.
"""

from typing import NamedTuple

from handrail.core.model import events as ev
from handrail.core.model.state import Phase


class Transition(NamedTuple):
    """Says that an event can move a call from one phase to another."""

    source: Phase | None  # None means that the event creates the call.
    event: type[ev.Event]
    target: Phase
    label: str  # Two to four words, for the arrow in a diagram.
    rare: bool = False


# An event that leaves the phase as it is has no row. An approval is such an event.
CALL_TRANSITIONS: tuple[Transition, ...] = (
    Transition(None, ev.CallPlanned, "planned", "Handrail plans it"),
    Transition(None, ev.ModelReplied, "planned", "the model asks"),
    Transition("planned", ev.CallStarted, "running", "an attempt starts"),
    Transition("planned", ev.CallAbandoned, "failed", "a check refuses it"),
    Transition("planned", ev.RequestDecided, "failed", "an approver rejects it"),
    Transition("planned", ev.CallOverridden, "skipped", "a person skips it"),
    Transition("planned", ev.CallSimulated, "skipped", "dry run"),
    Transition("running", ev.CallSucceeded, "done", "it succeeds"),
    Transition("running", ev.CallFailed, "retrying", "temporary error"),
    Transition("running", ev.CallFailed, "failed", "permanent error"),
    Transition("running", ev.CallUnknown, "unknown", "no reply"),
    Transition("retrying", ev.CallStarted, "running", "back-off ends"),
    Transition("retrying", ev.CallAbandoned, "failed", "retries run out"),
    Transition("unknown", ev.CallStarted, "running", "if idempotent"),
    Transition("unknown", ev.CallReconciled, "done", "reconcile finds it"),
    Transition("unknown", ev.CallReconciled, "retrying", "reconcile finds nothing"),
    Transition("unknown", ev.CallAssumed, "skipped", "on_unknown is continue"),
    Transition("unknown", ev.RequestDecided, "done", "a person confirms it"),
    Transition("unknown", ev.RequestDecided, "planned", "a person retries it"),
    # The call is created in an unusual way.
    Transition(None, ev.ModelReplied, "failed", "malformed tool call", rare=True),
    Transition(None, ev.Rewound, "planned", "replanned after a modify", rare=True),
    Transition(None, ev.Rewound, "failed", "malformed call is copied", rare=True),
    Transition(None, ev.Forked, "planned", "replanned in a fork", rare=True),
    # The call is settled without an attempt.
    Transition("planned", ev.CallSucceeded, "done", "built-in, or late success", rare=True),
    Transition("planned", ev.RequestDecided, "done", "a question is answered", rare=True),
    Transition("planned", ev.RequestExpired, "failed", "its request expires", rare=True),
    Transition("planned", ev.CallReused, "skipped", "duplicate of last write", rare=True),
    # News of an earlier attempt at a write changes the outcome. Such news can come late, because a
    # worker that has lost its lease still reports how its write ended.
    Transition("planned", ev.CallReconciled, "done", "second reconcile finds it", rare=True),
    Transition("running", ev.CallFailed, "unknown", "earlier attempt still unknown", rare=True),
    Transition("running", ev.CallFailed, "done", "earlier attempt succeeded", rare=True),
    Transition("running", ev.CallUnknown, "done", "earlier attempt succeeded", rare=True),
    Transition("unknown", ev.CallFailed, "retrying", "late temporary error", rare=True),
    Transition("unknown", ev.CallFailed, "failed", "late permanent error", rare=True),
    Transition("unknown", ev.CallSucceeded, "done", "late success", rare=True),
    Transition("retrying", ev.CallSucceeded, "done", "late success", rare=True),
    Transition("skipped", ev.CallSucceeded, "done", "late success", rare=True),
    Transition("failed", ev.CallSucceeded, "done", "late success", rare=True),
    # A check stops a retry. The checks run again before each retry, and a deploy may have made them
    # stricter.
    Transition("retrying", ev.RequestDecided, "failed", "an approver rejects it", rare=True),
    Transition("retrying", ev.RequestExpired, "failed", "its request expires", rare=True),
    Transition("retrying", ev.CallSimulated, "skipped", "dry run", rare=True),
    Transition("retrying", ev.CallReused, "skipped", "duplicate of last write", rare=True),
    # A person skips an agent's call that has started, or deals with an undo that is stuck.
    Transition("running", ev.CallOverridden, "skipped", "a read is skipped", rare=True),
    Transition("retrying", ev.CallOverridden, "skipped", "a person skips it", rare=True),
    Transition("unknown", ev.CallOverridden, "skipped", "an undo is skipped", rare=True),
    Transition("failed", ev.CallOverridden, "skipped", "an undo is skipped", rare=True),
    Transition("failed", ev.RequestDecided, "done", "undone by hand", rare=True),
    # A person retries a failed undo, or a step that failed after a write by a `final` tool.
    Transition("failed", ev.RequestDecided, "planned", "a person retries it", rare=True),
    Transition("retrying", ev.RequestDecided, "planned", "its step is retried", rare=True),
    Transition("done", ev.RequestDecided, "planned", "its step is retried", rare=True),
    Transition("skipped", ev.RequestDecided, "planned", "its step is retried", rare=True),
)
