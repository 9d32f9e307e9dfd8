"""Finds approvals that nobody could give, and questions that nobody could answer."""

import math
from collections.abc import Collection, Iterator

from handrail.cli.check.finding import Finding
from handrail.config import Project, Tenant
from handrail.config.checks import approvals, unknown
from handrail.core.model.flow import REQUESTER, AskStep
from handrail.core.requests import DEFAULT_ANSWERERS
from handrail.util.errors import suggest


def examine(project: Project) -> list[Finding]:
    findings = (
        Finding(False, f"approvers of {program.flow.name}", problem)
        for program in project.versions.values()
        for approval in approvals(program.flow)
        for tier in approval.tiers
        for problem in _problems(tier, approval.required, project.tenants.values())
    )
    return list(dict.fromkeys([*findings, *_unknown_answerers(project)]))


def _unknown_answerers(project: Project) -> Iterator[Finding]:
    people = (name for t in project.tenants.values() for name in (*t.operators, *t.groups))
    known = {*people, *DEFAULT_ANSWERERS}
    for flow in (program.flow for program in project.versions.values()):
        asks = (step for step in flow.steps.values() if isinstance(step, AskStep))
        names = (name for step in asks for name in step.answerers)
        for problem in unknown("no tenant has an operator or group", names, known):
            yield Finding(False, f"answerers of {flow.name}", problem)


def _problems(tier: tuple[str, ...], required: int, tenants: Collection[Tenant]) -> Iterator[str]:
    """Yields the reasons why one tier of approvers could never give `required` approvals."""
    known = {name for tenant in tenants for name in (*tenant.operators, *tenant.groups)}
    unknown_names = [name for name in tier if name not in (*known, REQUESTER)]
    for name in unknown_names:
        yield f"no tenant has an operator or group {name!r}; {suggest(name, known)}"
    most = max(_count_approvers(tier, tenant) for tenant in tenants)
    if most < required and not unknown_names:
        who = ", ".join(tier) or "any operator"
        yield f"{required} must approve, and no tenant has more than {most} who can ({who})"


def _count_approvers(tier: tuple[str, ...], tenant: Tenant) -> float:
    """Returns how many different people of one tenant can approve in a tier."""
    if not tier:
        # If a tenant lists no operators, anyone whom the broker admits may approve.
        return len(tenant.operators) or math.inf
    people = {person for name in tier for person in tenant.groups.get(name, [name])}
    return len(people & {*tenant.operators, REQUESTER})
