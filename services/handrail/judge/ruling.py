"""Gives a message its verdict, and decides whether the verdict goes into the journal."""

from msgspec import Struct
from msgspec.structs import replace

from handrail.api.messages import Intervention, Refusal
from handrail.api.responses import Verdict
from handrail.core.calls.environment import NO_CODE, Environment
from handrail.core.drivers import limits
from handrail.core.masking import Mask
from handrail.core.model import events as ev
from handrail.core.model.flow import Flow
from handrail.core.model.state import TaskState
from handrail.judge import resends
from handrail.judge.abort import abort
from handrail.judge.confirm import confirm
from handrail.judge.context import InterventionContext, Sender
from handrail.judge.modify import modify
from handrail.judge.override import override
from handrail.util.time import Instant, Millis, to_datetime, to_instant

DEFAULT_LIFETIME: Millis = 300_000  # How long a message without `expires_at` stays valid.

# Each handler returns the events that apply the message, or raises Refusal.
_HANDLERS = {"confirm": confirm, "modify": modify, "override": override, "abort": abort}


class Ruling(Struct, frozen=True):
    """Holds the verdict for the sender, and the events to commit before it is sent."""

    verdict: Verdict
    events: list[ev.AnyEvent]  # Empty for a resend, and for a refusal that is not journalled.


def judge(
    flow: Flow,
    task: TaskState,
    msg: Intervention,
    sender: Sender,
    now: Instant,
    environment: Environment = NO_CODE,
) -> Ruling:
    """Returns the verdict on a message, and the events to commit.

    A resend gets the verdict that is stored for the original message, and changes nothing.
    """
    context = InterventionContext(
        flow=flow, task=task, msg=msg, sender=sender, now=now, environment=environment
    )
    identity = resends.identify(context)
    original = identity.original
    if original and not resends.needs_new_verdict(context, original):
        return Ruling(_verdict(original), [])

    events: list[ev.AnyEvent] = []
    reason = detail = None
    try:
        if identity.conflict:
            raise Refusal("id_reused", identity.conflict)
        _require_admissible(context)
        applied_before = resends.was_applied_before(context, identity.fingerprint, DEFAULT_LIFETIME)
        handler = _HANDLERS[msg.intervention_type]
        events = handler(replace(context, applied_before=applied_before))
        if isinstance(events[0], ev.SkipProposed):
            detail = "Your vote is counted. More approvers must ask for the same skip."
    except Refusal as refusal:
        reason = refusal.reason
        detail = Mask.of(task).hide(refusal.detail)

    record = ev.Intervened(
        intervention_id=identity.intervention_id,
        fingerprint=identity.fingerprint,
        by=sender.name,
        channel=sender.channel,
        message=identity.body,
        applied=not reason,
        reason=reason,
        detail=detail,
    )
    verdict = _verdict(record)
    is_journalled_already = original is not None and _verdict(original) == verdict
    if reason and (is_journalled_already or not limits.has_room_for_refusals(task)):
        return Ruling(verdict, [])
    return Ruling(verdict, [ev.stamp(event, now) for event in (record, *events)])


def _require_admissible(context: InterventionContext) -> None:
    """Refuses a message that has expired, that its sender may not send, or whose task has ended."""
    msg, sender = context.msg, context.sender
    default_deadline = sender.sent_before + DEFAULT_LIFETIME
    deadline = to_instant(msg.expires_at) if msg.expires_at else default_deadline
    if context.now >= deadline:
        raise Refusal("expired", f"the message expired at {to_datetime(deadline):%FT%TZ}")
    if sender.standing == "submitter" and msg.decision != "answer":
        raise Refusal("not_entitled", "only an operator may intervene, not the holder of this key")
    if sender.standing == "outsider" and msg.intervention_type != "confirm":
        raise Refusal("not_entitled", f"{sender.name} is not an operator of this tenant")
    if finished := context.task.finished:
        error = finished.ending.error
        if error and error.reason == "approval_expired" and msg.intervention_type == "confirm":
            raise Refusal("expired", error.detail)
        raise Refusal("finished", f"the task has already ended as {finished.ending.status}")


def _verdict(record: ev.Intervened) -> Verdict:
    return Verdict(applied=record.applied, reason=record.reason, detail=record.detail)
