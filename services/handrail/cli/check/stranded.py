"""Finds stranded tasks: unfinished tasks that no worker with this configuration could finish."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterator

from handrail.api.filters import TaskFilter
from handrail.api.responses import FINAL_STATUSES, STATUSES
from handrail.cli.check.finding import Finding
from handrail.config import Project
from handrail.core.calls import undo
from handrail.core.fold import replay
from handrail.core.model import graph
from handrail.core.model.flow import AgentStep, Flow, RuleStep
from handrail.core.model.state import TaskState
from handrail.store import NewerFormat, Store, ref_of

_LIVE = [status for status in STATUSES if status not in FINAL_STATUSES]
_PAGE_SIZE = 500


async def examine(project: Project, store: Store) -> list[Finding]:
    flows: dict[str, Flow] = {}
    stranded: dict[str, list[str]] = defaultdict(list)
    live = {(tenant, ref) async for tenant, ref in _live_tasks(store)}
    for tenant, ref in sorted(live):
        lacks: set[str | None] = set() if tenant in project.tenants else {f"tenant {tenant}"}
        try:
            task = replay((await store.journal.read(ref)).events)
            if (flow_hash := task.accepted.flow) not in flows:
                flows[flow_hash] = await store.journal.flow(flow_hash)
            flow, tenant_project = flows[flow_hash], project.of(tenant)
            lacks |= {tenant_project.lacks(flow, role, name) for role, name in _needs(flow, task)}
        except NewerFormat:
            lacks.add("a newer release of Handrail")
        for lack in filter(None, lacks):
            stranded[lack].append(ref)
    return [
        Finding(
            False, "live tasks", f"{len(refs)} would be stranded without {lack}: {', '.join(refs)}"
        )
        for lack, refs in sorted(stranded.items())
    ] or [Finding(True, "live tasks", f"{len(live)} found, and none would be stranded")]


def _needs(flow: Flow, task: TaskState) -> Iterator[tuple[str, str]]:
    """Yields the role and name of every tool, companion, rule and model that a task may need."""
    tools = {task.unsettled_write.tool} if task.unsettled_write else set()
    start = task.rewind.step if task.rewind else task.visit.step
    for name in () if task.stop else graph.reachable(flow, start):
        step = flow.steps[name]
        tools.update(use.tool for use in graph.uses(step))
        if isinstance(step, RuleStep):
            yield "rule", name
        if isinstance(step, AgentStep):
            yield "model", step.agent.model
            tools.update(step.agent.tools)
    for tool in (flow.tools[name] for name in tools):
        has = {"undo": tool.has_undo, "guard": tool.has_guard, "reconcile": tool.has_reconcile}
        yield from ((role, tool.name) for role in ("tool", *has) if has.get(role, True))
    yield from (("undo", done.tool) for done in task.writes_in_effect if undo.can_undo(flow, done))


async def _live_tasks(store: Store) -> AsyncIterator[tuple[str, str]]:
    for tenant in await store.schedule.tenants():
        for status in _LIVE:
            cursor = None
            while True:
                page = await store.views.page(tenant, TaskFilter(status=status), cursor, _PAGE_SIZE)
                for view in page.tasks:
                    yield tenant, ref_of(tenant, view.task_id)
                if page.next is None:
                    break
                cursor = int(page.next)
