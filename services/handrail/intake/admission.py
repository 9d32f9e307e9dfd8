"""Validates, deduplicates and stores a task, whichever way it came."""

import secrets
from dataclasses import dataclass

from handrail.core import events as ev
from handrail.core.fold import replay
from handrail.core.messages import Refusal, TaskMessage, TaskView
from handrail.core.values import digest, suggest
from handrail.core.view import view
from handrail.runtime.node import Node
from handrail.store import Watch, ref_of
from handrail.store.journal import Admission, Twins
from handrail.telemetry import metrics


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
    reply_to: ev.ReplyAddress | None = None,
    watch: Watch = Watch.NONE,
    twins: Twins | None = None,
) -> Admitted:
    """Raises Refusal."""
    programs = node.project.programs
    if (program := programs.get(msg.agent)) is None:
        hint = suggest(msg.agent, programs)
        raise Refusal("unknown_agent", f"there is no agent or workflow {msg.agent!r}; {hint}")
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
        at=node.now(),
    )
    lane, idle = program.lane(state), 0
    if msg.conversation_id:
        # The requester is part of it, so that a guessed id shows nobody another person's turns.
        lane, idle = (
            digest(msg.agent, msg.conversation_id, msg.requester),
            program.conversation_idle(),
        )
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
        twins=Twins(fingerprint, program.merge_within, True) if program.merge_within else twins,
    )
    metrics.SUBMISSIONS.labels(result).inc()
    if result == "conflict":
        raise Refusal("conflict", f"task {task_id!r} exists, with other content")
    if result != "accepted":
        return Admitted(result, ref, None)
    node.publisher.offer_turns(1)
    return Admitted(result, ref, queued)
