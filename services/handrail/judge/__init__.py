"""Rules on interventions. Every message gets one verdict, and the same one when it comes again."""

from msgspec import Struct

from handrail.api.messages import Intervention, Refusal
from handrail.api.responses import Verdict
from handrail.core.calls.environment import NO_CODE, Environment
from handrail.core.drivers import limits
from handrail.core.masking import Mask
from handrail.core.model import events as ev
from handrail.core.model.flow import Flow
from handrail.core.model.state import TaskState
from handrail.judge.confirm import abort, confirm
from handrail.judge.context import InterventionContext, Sender
from handrail.judge.edits import modify, override
from handrail.util.hashing import digest
from handrail.util.time import Instant, Millis, to_datetime, to_instant

__all__ = ["Ruling", "Sender", "judge"]

DEFAULT_LIFETIME: Millis = 300_000

_RULES = {"confirm": confirm, "modify": modify, "override": override, "abort": abort}
_ENVELOPE = {"task_id", "tenant", "approver_id", "intervention_id"}
# These say that the message came at the wrong moment, or from the wrong one of a tenant's keys.
_PASSING_REFUSALS = {
    *("no_open_request", "ambiguous_request", "wrong_decision"),
    *("write_unsettled", "undoing", "not_entitled"),
}


class Ruling(Struct, frozen=True):
    verdict: Verdict
    events: list[ev.AnyEvent]


def judge(
    flow: Flow,
    task: TaskState,
    msg: Intervention,
    sender: Sender,
    now: Instant,
    environment: Environment = NO_CODE,
) -> Ruling:
    asked = msg.model_dump(mode="json", exclude=_ENVELOPE, exclude_defaults=True)
    # The caller's own data is journalled, but a resend may differ in it.
    meant = {key: value for key, value in asked.items() if key != "metadata"}
    # A sender that retries may well compute a new deadline.
    fingerprint = digest({key: value for key, value in meant.items() if key != "expires_at"})
    if own_id := msg.intervention_id or sender.message_id:
        intervention_id, earlier = own_id, task.verdicts.get((sender.name, own_id))
    else:
        intervention_id, earlier = _made_id(task, sender, digest(meant))
    unclear = earlier and not own_id and _overtaken(task, earlier)
    is_resend = earlier and earlier.fingerprint == fingerprint and not unclear
    if earlier and is_resend and (own_id or not _may_be_new(task, msg, earlier)):
        return Ruling(_verdict(earlier), [])
    changes: list[ev.AnyEvent] = []
    reason = detail = None
    try:
        if unclear:
            detail = "this may be a resend or a change back; give it an intervention_id"
            raise Refusal("id_reused", detail)
        if earlier and not is_resend:
            raise Refusal("id_reused", f"{intervention_id} was the id of a different intervention")
        said_before = _was_said_before(task, msg, sender, fingerprint, now)
        changes = _rule(
            InterventionContext(
                flow=flow,
                task=task,
                msg=msg,
                sender=sender,
                now=now,
                environment=environment,
                said_before=said_before,
            )
        )
        if isinstance(changes[0], ev.SkipProposed):
            detail = "Your vote is counted. More approvers must ask for the same skip."
    except Refusal as refusal:
        reason, detail = refusal.reason, Mask.of(task).hide(refusal.detail)
    record = ev.Intervened(
        intervention_id=intervention_id,
        fingerprint=fingerprint,
        by=sender.name,
        channel=sender.channel,
        message=asked,
        applied=not reason,
        reason=reason,
        detail=detail,
    )
    is_news = not (earlier and is_resend and _verdict(earlier) == _verdict(record))
    if reason and not (is_news and limits.has_room_for_refusals(task)):
        return Ruling(_verdict(record), [])
    return Ruling(_verdict(record), [ev.stamp(event, now) for event in (record, *changes)])


def _made_id(task: TaskState, sender: Sender, words: str) -> tuple[str, ev.Intervened | None]:
    """Return an id for a message that has none, and the last verdict on the same words."""
    made, last, number = words, None, 1
    while verdict := task.verdicts.get((sender.name, made)):
        last, number = verdict, number + 1
        made = f"{words}.{number}"
    return made, last


def _may_be_new(task: TaskState, msg: Intervention, earlier: ev.Intervened) -> bool:
    """Without an id, the same words can be a new message once the task has moved on."""
    if not earlier.applied:
        return earlier.reason in _PASSING_REFUSALS
    if msg.intervention_type == "override":
        return bool(earlier.detail)  # A vote for a skip may have lapsed.
    is_bare_confirm = msg.intervention_type == "confirm" and not msg.request_id
    newer = task.request if task.request_closed_at >= earlier.at else None
    return is_bare_confirm and newer is not None and msg.decision in newer.decisions


def _rule(case: InterventionContext) -> list[ev.AnyEvent]:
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


def _was_said_before(
    task: TaskState, msg: Intervention, sender: Sender, fingerprint: str, now: Instant
) -> bool:
    """Clients make up an id for each call or publish, so another id does not prove it new."""
    if msg.intervention_id and sender.channel == "amqp":
        return False
    since = now - DEFAULT_LIFETIME if msg.intervention_id or sender.message_id else 0
    return any(
        (said.by, said.fingerprint, said.applied) == (sender.name, fingerprint, True)
        and since < said.at <= task.request_closed_at
        for said in task.verdicts.values()
    )


def _overtaken(task: TaskState, earlier: ev.Intervened) -> bool:
    """To answer "applied" would be false of a modify that another has since replaced."""
    edits = [v for v in task.verdicts.values() if v.applied and "new_params" in v.message]
    return earlier in edits[:-1]


def _verdict(record: ev.Intervened) -> Verdict:
    return Verdict(applied=record.applied, reason=record.reason, detail=record.detail)
