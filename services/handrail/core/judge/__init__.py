"""Rules on interventions. Every message gets one verdict, and the same one when it comes again."""

from msgspec import Struct

from handrail.core import events as ev
from handrail.core import limits
from handrail.core.flow import Flow
from handrail.core.judge.case import Case, Sender
from handrail.core.judge.confirm import abort, confirm
from handrail.core.judge.steer import modify, override
from handrail.core.masking import Mask
from handrail.core.messages import Intervention, Refusal, Verdict
from handrail.core.state import TaskState
from handrail.core.values import Instant, Millis, digest, to_datetime, to_instant

__all__ = ["Ruling", "Sender", "judge"]

DEFAULT_LIFETIME: Millis = 300_000

_RULES = {"confirm": confirm, "modify": modify, "override": override, "abort": abort}
_ENVELOPE = {"task_id", "tenant", "approver_id", "intervention_id"}


class Ruling(Struct, frozen=True):
    verdict: Verdict
    events: list[ev.AnyEvent]


def judge(flow: Flow, task: TaskState, msg: Intervention, sender: Sender, now: Instant) -> Ruling:
    asked = msg.model_dump(mode="json", exclude=_ENVELOPE, exclude_defaults=True)
    intervention_id = msg.intervention_id or sender.message_id or digest(asked)
    # A sender that retries may well compute a new deadline.
    fingerprint = digest({key: value for key, value in asked.items() if key != "expires_at"})
    earlier = task.verdicts.get((sender.name, intervention_id))
    unclear = (
        earlier and not (msg.intervention_id or sender.message_id) and _overtaken(task, earlier)
    )
    if earlier and earlier.fingerprint == fingerprint and not unclear:
        return Ruling(_verdict(earlier), [])
    changes: list[ev.AnyEvent] = []
    reason = detail = None
    try:
        if unclear:
            detail = "this may be a resend or a change back; give it an intervention_id"
            raise Refusal("id_reused", detail)
        if earlier:
            raise Refusal("id_reused", f"{intervention_id} was the id of a different intervention")
        # AMQP clients make up a message id for each publish, so another one proves nothing.
        is_unmarked = sender.channel == "amqp" and not msg.intervention_id
        may_be_a_copy = is_unmarked and _said_lately(task, sender, fingerprint, now)
        changes = _rule(Case(flow, task, msg, sender, now, may_be_a_copy))
    except Refusal as refusal:
        reason, detail = refusal.reason, Mask.of(task).hide(refusal.detail)
    record = ev.Intervened(
        intervention_id, fingerprint, sender.name, sender.channel, asked, not reason, reason, detail
    )
    if reason and not limits.has_room_for_refusals(task):
        return Ruling(_verdict(record), [])
    return Ruling(_verdict(record), [ev.stamp(event, now) for event in (record, *changes)])


def _rule(case: Case) -> list[ev.AnyEvent]:
    msg, sender = case.msg, case.sender
    deadline = to_instant(msg.expires_at) if msg.expires_at else sender.sent_by + DEFAULT_LIFETIME
    if case.now >= deadline:
        raise Refusal("expired", f"the message expired at {to_datetime(deadline):%FT%TZ}")
    if sender.standing == "submitter" and msg.decision != "answer":
        raise Refusal("not_entitled", "only an operator may intervene, and this key is not one's")
    if sender.standing == "outsider" and msg.intervention_type != "confirm":
        raise Refusal("not_entitled", f"{sender.name} is not an operator of this tenant")
    if finished := case.task.finished:
        error = finished.ending.error
        if error and error.reason == "approval_expired" and msg.intervention_type == "confirm":
            raise Refusal("expired", error.detail)
        raise Refusal("finished", f"the task has already ended as {finished.ending.status}")
    return _RULES[msg.intervention_type](case)


def _said_lately(task: TaskState, sender: Sender, fingerprint: str, now: Instant) -> bool:
    return any(
        (said.by, said.fingerprint, said.applied) == (sender.name, fingerprint, True)
        and now - DEFAULT_LIFETIME < said.at <= task.request_closed_at
        for said in task.verdicts.values()
    )


def _overtaken(task: TaskState, earlier: ev.Intervened) -> bool:
    """To answer "applied" would be false of a modify that another has since replaced."""
    edits = [v for v in task.verdicts.values() if v.applied and "new_params" in v.message]
    return earlier in edits[:-1]


def _verdict(record: ev.Intervened) -> Verdict:
    return Verdict(applied=record.applied, reason=record.reason, detail=record.detail)
