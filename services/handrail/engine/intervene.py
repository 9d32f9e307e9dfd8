"""Judges an intervention and commits its events, whether it came over HTTP, AMQP or a channel."""

import asyncio
from weakref import WeakValueDictionary

from msgspec.structs import replace

from handrail.api.messages import Intervention, Refusal
from handrail.api.responses import Verdict
from handrail.config.environment import ProjectEnvironment
from handrail.core.decide import advance
from handrail.core.fold import apply_all
from handrail.engine.context import AppContext
from handrail.engine.task_handle import TaskHandle
from handrail.judge import Sender, judge
from handrail.store import ref_of
from handrail.telemetry import metrics

# One lock for each ref makes a replica judge a task's interventions in their order of arrival.
_task_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()


async def intervene(app: AppContext, tenant: str, msg: Intervention, sender: Sender) -> Verdict:
    """Returns an intervention's verdict. Raises Refusal if it names no task of this tenant."""
    if msg.task_id is None:
        raise Refusal("invalid", "task_id: Field required")
    ref = ref_of(tenant, msg.task_id)
    async with _task_locks.setdefault(ref, asyncio.Lock()):
        # If the intervention was sent before, the journal already holds its verdict. That verdict
        # must not be returned until the Redis replicas have it, or a failover could lose a
        # confirmed decision.
        task = await TaskHandle.of(app, await app.store.journal.read(ref, replicated=True))
        if (request := task.state.request) and sender.key and not msg.request_id:
            is_shown = await app.store.shown_requests.has(tenant, sender.key, request.id)
            sender = replace(sender, shown_request_id=request.id if is_shown else None)
        while True:
            now = app.now()
            environment = ProjectEnvironment(app.project.of(tenant))
            ruling = judge(task.flow, task.state, msg, sender, now, environment)
            events, verdict = ruling.events, ruling.verdict
            if not events:
                return verdict
            if msg.intervention_type == "abort" and verdict.applied:
                # If there is nothing to undo or wait for, the task ends without a worker.
                plan = advance(task.flow, apply_all(task.state, events), now)
                events = events + plan.events if plan.task.finished else events
            if await task.commit(events, "wake" if verdict.applied else "stay"):
                metrics.VERDICTS.labels(msg.intervention_type, verdict.reason or "applied").inc()
                return verdict
