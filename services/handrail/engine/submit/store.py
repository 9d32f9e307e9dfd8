"""Validates, deduplicates and stores a task, whichever way it came."""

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
from handrail.engine.submit.validate import accept
from handrail.store import StoreFull, Watch, ref_of
from handrail.store.journal import Admission, DedupWindow, SubmissionTerms
from handrail.telemetry import metrics, milestones
from handrail.telemetry.rate_limited_log import log_once_a_minute
from handrail.util.hashing import digest
from handrail.util.time import Millis, to_datetime

log = logging.getLogger(__name__)

_SHORT_OF_MEMORY = "Redis is short of memory, and takes no new task for now"

# Submissions that differ in any other field of TaskAccepted are never merged.
_IN_CONTENT = {"agent", "state", "context", "requester", "dry_run", "conversation"}
_INCIDENTAL = {
    *("type", "at", "tenant", "task_id", "run_id", "reply_to", "traceparent"),
    *("flow", "step", "inputs", "sensitive", "submitted_with"),
}


@dataclass(frozen=True, slots=True)
class Admitted:
    result: Admission
    ref: str  # Of the task that stands for the submission, which may be an earlier one.
    view: TaskView | None  # If the task is new and queued.


def content(msg: TaskMessage) -> str:
    """Name what a task is asked to do. Stored tasks and made ids hold this, so it must not change.

    It leaves out `start_at`, so a retry that computes that again cannot make a second task.
    """
    facts = [(fact.source, fact.data) for fact in msg.context]
    return digest(msg.agent, msg.input, facts, msg.requester, msg.dry_run, msg.conversation_id)


def task_id_for(msg: TaskMessage, message_id: str | None) -> str:
    """A made id is the same when the same message comes again, if anything identifies that."""
    return msg.task_id or (
        digest(message_id, content(msg)) if message_id else secrets.token_hex(16)
    )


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
    twins: DedupWindow | None = None,
    traceparent: object = None,
    exchange: str | None = None,
    idempotency_key: str | None = None,
) -> Admitted:
    """`traceparent` is the header, if any. Raises Refusal, or StoreFull."""
    program, event = accept(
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
    fingerprint, lane, idle = content(msg), program.lane(event.state), 0
    if msg.conversation_id:
        # Requester and role are part of it, so a guessed id shows nobody another's turns.
        lane = digest(msg.agent, msg.conversation_id, msg.requester, role)
        if msg.dry_run:  # What a dry run says it did never happened, so real turns must not see it.
            lane = digest(lane, "dry_run")
        idle = program.conversation_idle()
    windows = [twins] if twins else []
    if program.merge_within:
        windows.append(DedupWindow(fingerprint, program.merge_within, True))
    return await store_task(
        app,
        program,
        [event],
        fingerprint,
        lane,
        watch=watch,
        twins=[_narrowed(window, event, msg.priority) for window in windows],
        idle=idle,
        priority=msg.priority,
        exchange=exchange,
        claim=digest(idempotency_key) if idempotency_key and not msg.task_id else None,
    )


async def store_task(
    app: AppContext,
    program: Program,
    journal: Sequence[ev.AnyEvent],
    fingerprint: str,
    lane: str | None,
    *,
    watch: Watch = Watch.NONE,
    twins: Sequence[DedupWindow] = (),
    idle: Millis = 0,
    priority: int = 0,
    exchange: str | None = None,
    claim: str | None = None,
) -> Admitted:
    """Store a task under the first events of its journal. Raises Refusal, or StoreFull."""
    task = replay(journal)
    tenant, task_id = task.accepted.tenant, task.accepted.task_id
    queued, max_queued = view(task, "queued"), app.project.tenants[tenant].max_queued
    ref = ref_of(tenant, task_id)
    result, earlier = await app.store.journal.accept(
        ref,
        task.accepted,
        following=journal[1:],
        digest=fingerprint,
        flow=program.flow,
        view=queued,
        watch=watch,
        lane=lane,
        idle=idle,
        priority=priority,
        max_queued=max_queued,
        twins=twins,
        claim=claim,
    )
    difference = _difference(earlier.terms, task.accepted) if earlier else None
    is_conflict = difference or result in ("erased", "key_taken")
    metrics.SUBMISSIONS.labels("conflict" if is_conflict else result).inc()
    if result == "key_taken":
        detail = "this Idempotency-Key was used with other content; that task stands"
        raise Refusal("conflict", f"{detail}, and no other is made")
    if difference:
        detail = f"task {task_id!r} exists with {difference}; it stands, and no other is made"
        raise Refusal("conflict", detail)
    if result == "erased":
        raise Refusal("conflict", f"task {task_id!r} has ended and was erased; its id stays taken")
    if result == "no_memory":
        log_once_a_minute(log, logging.WARNING, "store_full", _SHORT_OF_MEMORY)
        raise StoreFull(_SHORT_OF_MEMORY)
    if result == "conflict":
        raise Refusal("conflict", f"task {task_id!r} exists with other content, or was erased")
    if result == "full":
        raise Refusal("queue_full", f"{tenant} has {max_queued} tasks queued; send it again later")
    if result in ("accepted", "blocked"):
        app.usage_stats.accepted(tenant)
        milestones.accepted(task.accepted, exchange)
    if result != "accepted":
        return Admitted(result, earlier.ref if earlier else ref, None)
    app.publisher.announce_runnable(1)
    return Admitted(result, ref, queued)


def _narrowed(twins: DedupWindow, event: ev.TaskAccepted, priority: int) -> DedupWindow:
    """Limit a merge to submissions that agree in everything, and not only in their content."""
    stored = msgspec.to_builtins(event)  # It leaves out the fields that are at their default.
    terms = {name: stored[name] for name in stored.keys() - _IN_CONTENT - _INCIDENTAL}
    return replace(twins, name=digest(twins.name, terms, priority)) if terms or priority else twins


def _difference(first: SubmissionTerms, again: ev.TaskAccepted) -> str | None:
    """Say why a task of the same content cannot stand for a submission, if it cannot."""
    if first.role != again.role:
        return "another role"
    if first.webhook != again.webhook:
        return "another webhook"
    # A sender may give the present time on each attempt, which means the same as giving none.
    both_at_once = (first.start_at or 0) <= first.at and (again.start_at or 0) <= again.at
    if first.start_at != again.start_at and not both_at_once:
        start = to_datetime(first.start_at).isoformat() if first.start_at else "none"
        return f"another start_at ({start})"
    return None
