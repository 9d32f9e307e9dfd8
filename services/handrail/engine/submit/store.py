"""Validates, deduplicates and stores a task, whether it came over HTTP or AMQP or is a fork."""

import logging
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from handrail.api.messages import Refusal, TaskMessage, valid_traceparent
from handrail.api.responses import TaskView
from handrail.api.views import view
from handrail.config.program import Program
from handrail.core.fold import replay
from handrail.core.model import events as ev
from handrail.engine.context import AppContext
from handrail.engine.submit.validate import validate_task
from handrail.store import StoreFull, Watch, ref_of
from handrail.store.submissions import AcceptResult, DedupWindow, SubmissionTerms
from handrail.telemetry import metrics, milestones
from handrail.telemetry.rate_limited_log import log_once_a_minute
from handrail.util.hashing import digest
from handrail.util.time import Millis, to_datetime

log = logging.getLogger(__name__)

_SHORT_OF_MEMORY = "Redis is short of memory, and takes no new task for now"

# Two submissions are merged only if they have the same content digest, and their TaskAccepted
# events agree in every field outside these two sets. So a field that is added to the event must
# agree too, unless it is listed here.
_FIELDS_IN_CONTENT_DIGEST = {"agent", "state", "context", "requester", "dry_run", "conversation"}
_FIELDS_THAT_MAY_DIFFER = {
    *("type", "at", "tenant", "task_id", "run_id", "reply_to", "traceparent"),
    *("flow", "step", "inputs", "sensitive", "submitted_with"),
}


@dataclass(frozen=True, slots=True)
class Submitted:
    """Says what became of a submission that was not refused."""

    result: AcceptResult
    ref: str  # This names an earlier task if the submission was repeated or merged.
    view: TaskView | None  # This is set only if the task is new and runnable.


def content_digest(msg: TaskMessage) -> str:
    """Returns a hash of what a task is asked to do.

    The hash is stored with tasks, and task ids are derived from it, so the way it is computed must
    never change. It leaves out `start_at`, so that a retry with a newly computed start cannot make
    a second task.
    """
    facts = [(fact.source, fact.data) for fact in msg.context]
    return digest(msg.agent, msg.input, facts, msg.requester, msg.dry_run, msg.conversation_id)


def task_id_for(msg: TaskMessage, message_id: str | None) -> str:
    """Returns the id that the sender gave the task, or else makes one.

    With a `message_id`, a message that is sent again gets the same id. Otherwise the id is random.
    """
    if msg.task_id:
        return msg.task_id
    return digest(message_id, content_digest(msg)) if message_id else secrets.token_hex(16)


async def submit_task(
    app: AppContext,
    tenant: str,
    task_id: str,
    msg: TaskMessage,
    *,
    role: str | None = None,
    submitted_by: str | None = None,
    submitted_with: str | None = None,
    reply_to: ev.ReplyAddress | None = None,
    watch: Watch = Watch.NONE,
    dedup_window: DedupWindow | None = None,
    traceparent: object = None,
    exchange: str | None = None,
    idempotency_key: str | None = None,
) -> Submitted:
    """Validates a task message, and stores the task. Raises Refusal or StoreFull.

    `traceparent` is the unchecked value of that header. `exchange` names the AMQP exchange that the
    message came through, for tracing.
    """
    program, accepted = validate_task(
        app.project,
        tenant,
        task_id,
        msg,
        app.now(),
        role=role,
        submitted_by=submitted_by,
        submitted_with=submitted_with,
        reply_to=reply_to,
        traceparent=valid_traceparent(traceparent),
    )
    content, serial_key = content_digest(msg), program.serial_key(accepted.state)
    if msg.conversation_id:
        serial_key = _conversation_key(msg, role)
    windows = [dedup_window] if dedup_window else []
    if program.merge_within:
        windows.append(DedupWindow(content, program.merge_within, merge=True))
    return await store_task(
        app,
        program,
        [accepted],
        content,
        serial_key,
        watch=watch,
        dedup_windows=[_with_all_terms(window, accepted, msg.priority) for window in windows],
        conversation_idle=program.conversation_idle() if msg.conversation_id else 0,
        priority=msg.priority,
        exchange=exchange,
        idempotency_key=digest(idempotency_key) if idempotency_key and not msg.task_id else None,
    )


async def store_task(
    app: AppContext,
    program: Program,
    first_events: Sequence[ev.AnyEvent],
    content: str,
    serial_key: str | None,
    *,
    watch: Watch = Watch.NONE,
    dedup_windows: Sequence[DedupWindow] = (),
    conversation_idle: Millis = 0,
    priority: int = 0,
    exchange: str | None = None,
    idempotency_key: str | None = None,
) -> Submitted:
    """Stores a valid task, and wakes a worker for it. Raises Refusal or StoreFull.

    `content` is the hash that tells a repeat of this task from another task with the same id.
    """
    task = replay(first_events)
    tenant, task_id = task.accepted.tenant, task.accepted.task_id
    queued_view, max_queued = view(task, "queued"), app.project.tenants[tenant].max_queued
    ref = ref_of(tenant, task_id)
    result, earlier = await app.store.submissions.accept(
        ref,
        task.accepted,
        later_events=first_events[1:],
        digest=content,
        flow=program.flow,
        view=queued_view,
        watch=watch,
        priority=priority,
        max_queued=max_queued,
        dedup_windows=dedup_windows,
        idempotency_key=idempotency_key,
        serial_key=serial_key,
        conversation_idle=conversation_idle,
    )
    difference = _difference(earlier.terms, task.accepted) if earlier else None
    conflict = _describe_conflict(result, task_id, difference)
    metrics.SUBMISSIONS.labels("conflict" if conflict else result).inc()
    if conflict:
        raise Refusal("conflict", conflict)
    if result == "no_memory":
        log_once_a_minute(log, logging.WARNING, "store_full", _SHORT_OF_MEMORY)
        raise StoreFull(_SHORT_OF_MEMORY)
    if result == "full":
        raise Refusal("queue_full", f"{tenant} has {max_queued} tasks queued; send it again later")
    if result in ("accepted", "blocked"):
        app.usage_stats.count_task(tenant)
        milestones.accepted(task.accepted, exchange)
    if result != "accepted":
        return Submitted(result, earlier.ref if earlier else ref, None)
    app.publisher.announce_runnable(1)
    return Submitted(result, ref, queued_view)


def _conversation_key(msg: TaskMessage, role: str | None) -> str:
    """Returns the key of a conversation's serial queue."""
    # The requester and the role are included, so that nobody can read another person's conversation
    # by guessing its id.
    key = digest(msg.agent, msg.conversation_id, msg.requester, role)
    # A dry run's answer describes writes that never happened, so real tasks must not see it.
    return digest(key, "dry_run") if msg.dry_run else key


def _with_all_terms(window: DedupWindow, accepted: ev.TaskAccepted, priority: int) -> DedupWindow:
    """Returns the window with the task's options, such as its priority, hashed into its name.

    Two submissions then merge only if those options agree.
    """
    fields = msgspec.to_builtins(accepted)  # This leaves out the fields that are at their default.
    names = fields.keys() - _FIELDS_IN_CONTENT_DIGEST - _FIELDS_THAT_MAY_DIFFER
    terms = {name: fields[name] for name in names}
    if not (terms or priority):
        return window
    return replace(window, name=digest(window.name, terms, priority))


def _difference(first: SubmissionTerms, repeat: ev.TaskAccepted) -> str | None:
    """Returns how a submission differs from an earlier task of the same content, if it does."""
    if first.role != repeat.role:
        return "another role"
    if first.webhook != repeat.webhook:
        return "another webhook"
    # A sender may set `start_at` to the present time whenever it sends the task. That means the
    # same as no `start_at`, so it is not a difference.
    both_immediate = (first.start_at or 0) <= first.at and (repeat.start_at or 0) <= repeat.at
    if first.start_at != repeat.start_at and not both_immediate:
        start = to_datetime(first.start_at).isoformat() if first.start_at else "none"
        return f"another start_at ({start})"
    return None


def _describe_conflict(result: AcceptResult, task_id: str, difference: str | None) -> str | None:
    """Returns the text for the sender if the submission conflicts with an earlier one."""
    if result == "key_taken":
        return (
            "this Idempotency-Key was used with other content; "
            "that task stands, and no other is made"
        )
    if difference:
        return f"task {task_id!r} exists with {difference}; it stands, and no other is made"
    if result == "erased":
        return f"task {task_id!r} has ended and was erased; its id stays taken"
    if result == "conflict":
        return f"task {task_id!r} exists with other content, or was erased"
    return None
