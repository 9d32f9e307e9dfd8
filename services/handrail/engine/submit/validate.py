"""Checks a task message against the configuration, and builds the first event of its journal."""

import secrets

from handrail.api.messages import Refusal, TaskMessage
from handrail.channels.signed import allows
from handrail.config import Project
from handrail.config.program import Program
from handrail.core.model import events as ev
from handrail.util.errors import suggest
from handrail.util.time import Instant, Millis, to_instant

MAX_START_DELAY: Millis = 3650 * 86_400_000


def validate_task(
    project: Project,
    tenant: str,
    task_id: str,
    msg: TaskMessage,
    now: Instant,
    *,
    role: str | None = None,
    submitted_by: str | None = None,
    submitted_with: str | None = None,
    reply_to: ev.ReplyAddress | None = None,
    traceparent: str | None = None,
) -> tuple[Program, ev.TaskAccepted]:
    """Returns the program that a task will run, and its first event. Raises Refusal."""
    program = program_for(project, tenant, role, msg.agent)
    webhooks = project.tenants[tenant].webhooks
    if msg.webhook and not (webhooks and allows(webhooks, msg.webhook)):
        raise Refusal("forbidden", "webhook: this URL is not in the tenant's webhooks.allow")
    start_at = to_instant(msg.start_at) if msg.start_at else None
    if start_at and start_at > now + MAX_START_DELAY:
        raise Refusal("invalid", "start_at: must be within ten years")
    return program, ev.TaskAccepted(
        tenant=tenant,
        task_id=task_id,
        agent=msg.agent,
        run_id=secrets.token_hex(16),
        flow=program.flow_hash,
        step=program.flow.start,
        state=program.first_state(msg.input, msg.dry_run),
        inputs=program.inputs,
        context=tuple(ev.Fact(fact.source, fact.data) for fact in msg.context),
        requester=msg.requester,
        dry_run=msg.dry_run,
        reply_to=reply_to,
        conversation=msg.conversation_id,
        role=role,
        start_at=start_at,
        sensitive=program.sensitive,
        webhook=msg.webhook,
        labels=msg.labels,
        traceparent=msg.traceparent or traceparent,
        submitted_by=submitted_by,
        submitted_with=submitted_with,
        metadata=msg.metadata,
        at=now,
    )


def program_for(
    project: Project, tenant: str, role: str | None, name: str, version: int | None = None
) -> Program:
    """Returns an agent or a workflow, without the tools that the role may not use.

    If `version` is None, the highest version is returned. Raises Refusal.
    """
    if (settings := project.tenants.get(tenant)) is None:
        raise Refusal("wrong_tenant", f"there is no tenant {tenant!r}")
    require_agent(project, tenant, role, name)
    project = project.of(tenant)
    program = project.programs[name] if version is None else project.versions.get((name, version))
    if program is None:
        raise Refusal("unknown_agent", f"version {version} of {name} is no longer configured")
    return program.without(
        frozenset(t for t in program.own_tools if not settings.allows(role, "tools", t))
    )


def require_agent(project: Project, tenant: str, role: str | None, name: str) -> None:
    """Raises Refusal unless the agent or workflow exists, and the role may use it."""
    settings = project.tenants[tenant]
    if name not in project.programs or not settings.allows(role, "agents", name):
        known = (other for other in project.programs if settings.allows(role, "agents", other))
        detail = f"there is no agent or workflow {name!r}; {suggest(name, known)}"
        raise Refusal("unknown_agent", detail)
