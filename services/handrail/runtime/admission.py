"""Validates, deduplicates and stores a task, whichever way it came."""

import secrets
from dataclasses import dataclass

from handrail.channels.signed import allows
from handrail.config import Project
from handrail.config.program import Program
from handrail.core import events as ev
from handrail.core.fold import replay
from handrail.core.messages import Refusal, TaskMessage, TaskView, valid_traceparent
from handrail.core.values import digest, suggest, to_instant
from handrail.core.view import view
from handrail.runtime.node import Node
from handrail.store import Watch, ref_of
from handrail.store.journal import Admission, Twins
from handrail.telemetry import metrics

LONGEST_DELAY = 3650 * 86_400_000


@dataclass(frozen=True, slots=True)
class Admitted:
    result: Admission
    ref: str  # Of the task that stands for the submission, which may be an earlier one.
    view: TaskView | None  # If the task is new and queued.


def content(msg: TaskMessage) -> str:
    facts = [(fact.source, fact.data) for fact in msg.context]
    return digest(msg.agent, msg.input, facts, msg.requester, msg.dry_run, msg.conversation_id)


def task_id_for(msg: TaskMessage, message_id: str | None) -> str:
    """A made id is the same when the same message comes again, if anything identifies that."""
    return msg.task_id or (
        digest(message_id, content(msg)) if message_id else secrets.token_hex(16)
    )


async def admit(
    node: Node,
    tenant: str,
    task_id: str,
    msg: TaskMessage,
    *,
    role: str | None = None,
    reply_to: ev.ReplyAddress | None = None,
    watch: Watch = Watch.NONE,
    twins: Twins | None = None,
    traceparent: object = None,
) -> Admitted:
    """`traceparent` is the header, if any. Raises Refusal, or StoreFull."""
    program, rules = (
        program_for(node.project, tenant, role, msg.agent),
        node.project.tenants[tenant],
    )
    if msg.webhook and not (rules.webhooks and allows(rules.webhooks, msg.webhook)):
        raise Refusal("forbidden", "webhook: this URL is not in the tenant's webhooks.allow")
    start_at = to_instant(msg.start_at) if msg.start_at else None
    if start_at and start_at > node.now() + LONGEST_DELAY:
        raise Refusal("invalid", "start_at: must be within ten years")
    state, fingerprint = program.first_state(msg.input), content(msg)
    event = ev.TaskAccepted(
        tenant,
        task_id,
        msg.agent,
        secrets.token_hex(16),
        program.flow_hash,
        program.flow.start,
        state,
        program.inputs,
        tuple(ev.Fact(fact.source, fact.data) for fact in msg.context),
        msg.requester,
        msg.dry_run,
        reply_to,
        msg.conversation_id,
        role,
        start_at,
        program.sensitive,
        msg.webhook,
        msg.labels,
        msg.traceparent or valid_traceparent(traceparent),
        at=node.now(),
    )
    lane, idle = program.lane(state), 0
    if msg.conversation_id:
        # Requester and role are part of it, so a guessed id shows nobody another's turns.
        lane = digest(msg.agent, msg.conversation_id, msg.requester, role)
        idle = program.conversation_idle()
    queued = view(replay([event]), "queued")
    result, ref = await node.store.journal.accept(
        ref_of(tenant, task_id),
        event,
        digest=fingerprint,
        flow=program.flow,
        view=queued,
        watch=watch,
        lane=lane,
        idle=idle,
        priority=msg.priority,
        max_queued=rules.max_queued,
        twins=Twins(fingerprint, program.merge_within, True) if program.merge_within else twins,
    )
    metrics.SUBMISSIONS.labels(result).inc()
    if result == "conflict":
        raise Refusal("conflict", f"task {task_id!r} exists, with other content")
    if result == "full":
        raise Refusal(
            "queue_full", f"{tenant} has {rules.max_queued} tasks queued; send it again later"
        )
    if result in ("accepted", "blocked"):
        node.tally.accepted(tenant)
    if result != "accepted":
        return Admitted(result, ref, None)
    node.publisher.offer_turns(1)
    return Admitted(result, ref, queued)


def program_for(project: Project, tenant: str, role: str | None, name: str) -> Program:
    if (rules := project.tenants.get(tenant)) is None:
        raise Refusal("wrong_tenant", f"there is no tenant {tenant!r}")
    if name not in project.programs or not rules.allows(role, "agents", name):
        hint = suggest(
            name, (known for known in project.programs if rules.allows(role, "agents", known))
        )
        raise Refusal("unknown_agent", f"there is no agent or workflow {name!r}; {hint}")
    program = project.programs[name]
    return program.without(
        frozenset(t for t in program.own_tools if not rules.allows(role, "tools", t))
    )
