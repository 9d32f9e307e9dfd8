"""What people do to a task under test, and when."""

from collections.abc import Mapping
from dataclasses import field
from typing import Literal, TypedDict, Unpack

from handrail.api.messages import Intervention
from handrail.core.model.state import TaskState
from handrail.sdk.fields import Duration, definition
from handrail.sdk.routing import as_json
from handrail.testing.result import name_of
from handrail.util.json import Json, JsonObject

_STEERING = ("modify", "override", "abort")


@definition
class ScriptedIntervention:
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
            raise ValueError("duration goes with wait, which needs one")
        if self.during and self.do not in _STEERING:
            raise ValueError("during is for modify, override and abort")
        if self.do not in ("wait", "silence"):
            self.message("check", None)

    def message(self, intervention_id: str, request_id: str | None) -> Intervention:
        steers = self.do in _STEERING
        return Intervention.model_validate(
            {
                "intervention_type": self.do if steers else "confirm",
                "decision": ("approve" if self.approve else None) if steers else self.do,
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


def moment(task: TaskState) -> str:
    """Names exactly how far a task has got, for the `during` of a recorded intervention."""
    # Not reads in flight, which end in any order on a fleet.
    pending = (
        c for c in task.calls.values() if not c.settled and (c.wrote or c.phase != "running")
    )
    calls = (f"{call.id} {call.phase} {call.attempt}" for call in pending)
    return ", ".join([f"{task.next_turn} {len(task.loop.failures)}", *calls])


def under_way(task: TaskState) -> set[str]:
    busy = (call for call in task.calls.values() if call.attempt and not call.settled)
    return {moment(task), task.visit.step, *(name_of(call.tool, call.role) for call in busy)}


class Who(TypedDict, total=False):
    by: str
    """An operator or the requester. By default someone who may decide anything."""
    comment: str
    refused: str
    """The reason for which this must be refused, such as `not_entitled`."""


class When(Who, total=False):
    during: str
    """A tool or step that is under way. By default, when the task next needs a person."""


def approve(**who: Unpack[Who]) -> ScriptedIntervention:
    return ScriptedIntervention(do="approve", **who)


def reject(**who: Unpack[Who]) -> ScriptedIntervention:
    return ScriptedIntervention(do="reject", **who)


def escalate(**who: Unpack[Who]) -> ScriptedIntervention:
    return ScriptedIntervention(do="escalate", **who)


def happened(result: object = None, **who: Unpack[Who]) -> ScriptedIntervention:
    """Say that a write of unknown outcome, or an undo that failed, took effect."""
    return ScriptedIntervention(do="happened", result=result, **who)


def retry(**who: Unpack[Who]) -> ScriptedIntervention:
    return ScriptedIntervention(do="retry", **who)


def answer(value: object, **who: Unpack[Who]) -> ScriptedIntervention:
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
    """Nobody acts on the open request for so long."""
    return ScriptedIntervention(do="wait", duration=duration)


def silence() -> ScriptedIntervention:
    """Nobody acts on the open request until it expires."""
    return ScriptedIntervention(do="silence")
