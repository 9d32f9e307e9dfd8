"""Counts what a replica does: for Prometheus at once, and for the console's charts in batches."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from handrail.core.model import events as ev
from handrail.core.model.state import TaskState
from handrail.store import Store, StoreUnavailable
from handrail.store.fleet_stats import HEALTH, SPEND
from handrail.telemetry import metrics
from handrail.util.time import Millis

SAVE_INTERVAL_SECONDS = 1.0


class UsageStats:
    def __init__(self, store: Store) -> None:
        self._store = store
        # These hold the counts that are not saved yet, by tenant and field.
        self._health: Counter[tuple[str, str]] = Counter()
        self._spend: Counter[tuple[str, str]] = Counter()

    def count_task(self, tenant: str) -> None:
        self._health[tenant, "tasks"] += 1

    def count_decision(self, tenant: str, *, was_stale: bool) -> None:
        """Counts a worker's commit. It was stale if another came first or the lease was lost."""
        metrics.DECISIONS.inc()
        self._health[tenant, "decisions"] += 1
        if was_stale:
            metrics.CONFLICTS.inc()
            self._health[tenant, "conflicts"] += 1

    def count_events(self, task: TaskState, events: Sequence[ev.AnyEvent]) -> None:
        """Counts the steps and interventions among committed events. `task` predates them.

        In these figures a step is one attempt at a model request or a tool call. Rules and built-in
        tools are not counted, and neither are attempts that failed through overload or the loss of
        a worker.
        """
        tenant = task.accepted.tenant
        for event in events:
            match event:
                case ev.ModelReplied():
                    usable = not (event.problem or any(call.problem for call in event.calls))
                    self._count_step(tenant, "model", usable, event.took)
                    metrics.tokens(event.model, "input").inc(event.prompt_tokens)
                    metrics.tokens(event.model, "output").inc(event.completion_tokens)
                case (
                    ev.CallSucceeded() | ev.CallFailed(charged=True) | ev.CallUnknown(charged=True)
                ):
                    call = task.calls.get(event.call)
                    if call and call.started and call.role != "rule":
                        succeeded = isinstance(event, ev.CallSucceeded)
                        self._count_step(tenant, "tool", succeeded, event.at - call.started.at)
                case ev.ModelFailed(charged=True):
                    self._count_step(tenant, "model", False, None)
                case ev.Intervened(applied=True):
                    self._health[tenant, "interventions"] += 1

    def count_spend(self, tenant: str, kind: str, name: str, tokens: int, millionths: int) -> None:
        """Counts a call that was sent to a model or a tool, with its tokens and its cost."""
        self._spend[tenant, f"calls:{kind}:{name}"] += 1
        if tokens:
            self._spend[tenant, f"tokens:{kind}:{name}"] += tokens
        if millionths:
            self._spend[tenant, f"cost:{kind}:{name}"] += millionths
            metrics.COST.labels(kind, name).inc(millionths / 1e6)

    async def save_forever(self) -> NoReturn:
        while True:
            await asyncio.sleep(SAVE_INTERVAL_SECONDS)
            await self.save()

    async def save(self) -> None:
        """Adds the counts to Redis. They are dropped on a failure, as a retry could count twice."""
        health, spend, self._health, self._spend = self._health, self._spend, Counter(), Counter()
        with suppress(StoreUnavailable):
            await self._store.fleet.add_counts(HEALTH, self._store.now(), health)
            await self._store.fleet.add_counts(SPEND, self._store.now(), spend)

    def _count_step(self, tenant: str, kind: str, succeeded: bool, took: Millis | None) -> None:
        result = "succeeded" if succeeded else "failed"
        self._health[tenant, result] += 1
        metrics.STEPS[kind, result].inc()
        if took is not None:
            metrics.STEP_SECONDS[kind].observe(took / 1000)
