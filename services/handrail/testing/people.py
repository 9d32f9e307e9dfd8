"""Defines the acts, such as `approve()`, that say what people do to a task under test."""

from collections.abc import Mapping
from dataclasses import field
from typing import Literal, TypedDict, Unpack

from handrail.api.messages import Intervention
from handrail.core.model.state import TaskState
from handrail.sdk.fields import Duration, definition
from handrail.sdk.routing import as_json
from handrail.testing.result import call_name
from handrail.util.json import Json, JsonObject

# These acts are intervention types of their own. The other decisions are sent as a `confirm`.
_NON_CONFIRM_ACTS = ("modify", "override", "abort")


@definition
class ScriptedIntervention:
    """Holds one act of a person. The functions below and the files of cases both make these."""

    do: Literal[
        "approve",
        "reject",
        "escalate",
        "happened",
        "retry",
        "answer",
        "modify",
        "override",
        "abort",
        "wait",
        "silence",
    ]
    by: str | None = None
    comment: str | None = None
    during: str | None = None
    refused: str | None = None
    result: Json = None
    params: JsonObject = field(default_factory=dict)
    step: str | None = None
    next_step: str | None = None
    approve: bool = False
    undo: bool = True
    duration: Duration | None = None

    def __post_init__(self) -> None:
        if (self.do == "wait") != (self.duration is not None):
            raise ValueError("wait needs a duration, and no other action takes one")
        if self.during and self.do not in _NON_CONFIRM_ACTS:
            raise ValueError("during is for modify, override and abort")
        if self.do not in ("wait", "silence"):
            self.message("check", None)  # This validates the other fields.

    def message(self, intervention_id: str, request_id: str | None) -> Intervention:
        """Returns the message that the person would send to the intervention service."""
        kind: str
        decision: str | None
        if self.do in _NON_CONFIRM_ACTS:
            kind, decision = self.do, "approve" if self.approve else None
        else:
            kind, decision = "confirm", self.do
        return Intervention.model_validate(
            {
                "intervention_type": kind,
                "decision": decision,
                "intervention_id": intervention_id,
                "request_id": request_id,
                "target_step": self.step,
                "new_params": as_json(self.params),
                "result": as_json(self.result),
                "next_step": self.next_step,
                "undo": self.undo,
                "comment": self.comment,
            }
        )


def progress_marker(task: TaskState) -> str:
    """Returns text that identifies exactly how far a task has got.

    `handrail record` stores it as an intervention's `during`, so that a replay of the case applies
    the intervention at the same point.
    """
    # Reads in flight are left out, because on a fleet they end in any order.
    pending = (
        c for c in task.calls.values() if not c.settled and (c.wrote or c.phase != "running")
    )
    calls = (f"{call.id} {call.phase} {call.attempt}" for call in pending)
    return ", ".join([f"{task.next_turn} {len(task.loop.failures)}", *calls])


def under_way(task: TaskState) -> set[str]:
    """Returns every value of `during` that matches the task now."""
    started = (call for call in task.calls.values() if call.attempt and not call.settled)
    return {
        progress_marker(task),
        task.visit.step,
        *(call_name(call.tool, call.role) for call in started),
    }


class Who(TypedDict, total=False):
    """Lists the options that every decision takes."""

    by: str
    """The operator or requester who acts. The default is someone who may decide anything."""
    comment: str
    refused: str
    """The reason for which the act must be refused, such as `not_entitled`."""


class When(Who, total=False):
    """Lists the options of `modify`, `override` and `abort`."""

    during: str
    """The tool or step during which to act. By default the act waits for the next request."""


def approve(**who: Unpack[Who]) -> ScriptedIntervention:
    return ScriptedIntervention(do="approve", **who)


def reject(**who: Unpack[Who]) -> ScriptedIntervention:
    return ScriptedIntervention(do="reject", **who)


def escalate(**who: Unpack[Who]) -> ScriptedIntervention:
    return ScriptedIntervention(do="escalate", **who)


def happened(result: object = None, **who: Unpack[Who]) -> ScriptedIntervention:
    """Says that a write of unknown outcome, or an undo that failed, took effect."""
    return ScriptedIntervention(do="happened", result=result, **who)


def retry(**who: Unpack[Who]) -> ScriptedIntervention:
    """Says that a call that failed, or whose outcome is unknown, should be tried again."""
    return ScriptedIntervention(do="retry", **who)


def answer(value: object, **who: Unpack[Who]) -> ScriptedIntervention:
    """Answers the open question, by default as the task's submitter."""
    return ScriptedIntervention(do="answer", result=value, **who)


def modify(
    params: Mapping[str, object],
    *,
    step: str | None = None,
    approve: bool = False,
    **when: Unpack[When],
) -> ScriptedIntervention:
    return ScriptedIntervention(
        do="modify", params=dict(params), step=step, approve=approve, **when
    )


def override(
    result: object = None,
    *,
    step: str | None = None,
    next_step: str | None = None,
    **when: Unpack[When],
) -> ScriptedIntervention:
    return ScriptedIntervention(
        do="override", result=result, step=step, next_step=next_step, **when
    )


def abort(*, undo: bool = True, **when: Unpack[When]) -> ScriptedIntervention:
    return ScriptedIntervention(do="abort", undo=undo, **when)


def wait(duration: Duration) -> ScriptedIntervention:
    """Leaves the open request unanswered for `duration`."""
    return ScriptedIntervention(do="wait", duration=duration)


def silence() -> ScriptedIntervention:
    """Leaves the open request unanswered until it expires."""
    return ScriptedIntervention(do="silence")
