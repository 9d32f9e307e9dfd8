"""Tells a resent message from a new one: by its id, or by its content if it has no id."""

from typing import NamedTuple

from handrail.core.model import events as ev
from handrail.core.model.state import TaskState
from handrail.judge.context import InterventionContext
from handrail.util.hashing import digest
from handrail.util.json import JsonObject
from handrail.util.time import Millis

_ENVELOPE_FIELDS = {"task_id", "tenant", "approver_id", "intervention_id"}
# A message that got one of these refusals may succeed later, or when sent with another API key.
_TEMPORARY_REFUSALS = {
    *("no_open_request", "ambiguous_request", "wrong_decision"),
    *("write_unsettled", "undoing", "not_entitled"),
}


class MessageIdentity(NamedTuple):
    """Says what a message is journalled as, and how it relates to the sender's earlier messages."""

    intervention_id: str  # The sender's id for the message, or one that is made from its content.
    fingerprint: str  # A digest of the fields that must be equal in a resend.
    body: JsonObject  # The message as it is journalled.
    original: ev.Intervened | None  # The record of the earlier message that this one repeats.
    conflict: str | None  # Why the message must be refused as `id_reused`, if it must.


def identify(context: InterventionContext) -> MessageIdentity:
    """Computes a message's id and fingerprint, and looks for an earlier message that matches."""
    task, sender = context.task, context.sender
    body = context.msg.model_dump(mode="json", exclude=_ENVELOPE_FIELDS, exclude_defaults=True)
    # The fingerprint leaves out `metadata` and `expires_at`, because a sender that retries may give
    # them new values.
    content = {key: value for key, value in body.items() if key != "metadata"}
    fingerprint = digest({key: value for key, value in content.items() if key != "expires_at"})

    if given_id := context.given_id:
        intervention_id = given_id
        earlier = task.verdicts.get((sender.name, given_id))
    else:
        intervention_id, earlier = _id_from_content(task, sender.name, digest(content))

    conflict = None
    if earlier and not given_id and _is_superseded_modify(task, earlier):
        conflict = "this may be a resend or a change back; give it an intervention_id"
    elif earlier and earlier.fingerprint != fingerprint:
        conflict = f"{intervention_id} was the id of a different intervention"
    original = None if conflict else earlier
    return MessageIdentity(intervention_id, fingerprint, body, original, conflict)


def needs_new_verdict(context: InterventionContext, original: ev.Intervened) -> bool:
    """Returns True if a message that equals an earlier one may still be meant as a new message.

    That can be so only if the message has no id. For example, a second "approve" may be meant for
    the task's next request.
    """
    task, msg = context.task, context.msg
    if context.given_id:
        return False
    if not original.applied:
        return original.reason in _TEMPORARY_REFUSALS
    if msg.intervention_type == "override":
        # An applied override has a detail only if it was a vote for a skip. A repeated vote is
        # judged again, because the first may have expired.
        return bool(original.detail)
    if msg.intervention_type != "confirm" or msg.request_id:
        return False
    newer_request = task.request if task.request_closed_at >= original.at else None
    return newer_request is not None and msg.decision in newer_request.decisions


def was_applied_before(context: InterventionContext, fingerprint: str, lifetime: Millis) -> bool:
    """Returns True if an equal message from this sender was applied before the last request closed.

    Clients make up an id for each HTTP call or AMQP publish, so a new id does not prove that a
    message is new. If the message has an id, the search covers only the last `lifetime`
    milliseconds. The exception is an `intervention_id` over AMQP: the sender chose it on purpose,
    so the message counts as new.
    """
    task, sender = context.task, context.sender
    if context.msg.intervention_id and sender.channel == "amqp":
        return False
    since = context.now - lifetime if context.given_id else 0
    return any(
        (record.by, record.fingerprint, record.applied) == (sender.name, fingerprint, True)
        and since < record.at <= task.request_closed_at
        for record in task.verdicts.values()
    )


def _id_from_content(
    task: TaskState, sender_name: str, content_digest: str
) -> tuple[str, ev.Intervened | None]:
    """Returns an unused id for a message that has none, and the last record of the same content.

    The ids are the digest, and then the digest followed by `.2`, `.3` and so on.
    """
    candidate = content_digest
    last_record = None
    number = 1
    while record := task.verdicts.get((sender_name, candidate)):
        last_record = record
        number += 1
        candidate = f"{content_digest}.{number}"
    return candidate, last_record


def _is_superseded_modify(task: TaskState, record: ev.Intervened) -> bool:
    """Returns True if the record is of an applied `modify` that a later `modify` has followed.

    Repeating the earlier verdict would tell the sender that those values are in effect, which may
    be false.
    """
    modifies = [r for r in task.verdicts.values() if r.applied and "new_params" in r.message]
    return record in modifies[:-1]
