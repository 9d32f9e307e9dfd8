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

SAVE_EVERY = 1.0


class UsageStats:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._health: Counter[tuple[str, str]] = Counter()
        self._spend: Counter[tuple[str, str]] = Counter()

    def accepted(self, tenant: str) -> None:
        self._health[tenant, "tasks"] += 1

    def decided(self, tenant: str, *, drifted: bool) -> None:
        metrics.DECISIONS.inc()
        self._health[tenant, "decisions"] += 1
        if drifted:
            metrics.CONFLICTS.inc()
            self._health[tenant, "conflicts"] += 1

    def committed(self, task: TaskState, events: Sequence[ev.AnyEvent]) -> None:
        """Count the steps among some events. `task` is the state before them.

        A step is an attempt at a model or tool call. Rules and built-in tools are not steps,
        and overload and lost workers fail none.
        """
        tenant = task.accepted.tenant
        for event in events:
            match event:
                case ev.ModelReplied():
                    usable = not (event.problem or any(call.problem for call in event.calls))
                    self._step(tenant, "model", usable, event.took)
                    metrics.tokens(event.model, "input").inc(event.prompt_tokens)
                    metrics.tokens(event.model, "output").inc(event.completion_tokens)
                case (
                    ev.CallSucceeded() | ev.CallFailed(charged=True) | ev.CallUnknown(charged=True)
                ):
                    call = task.calls.get(event.call)
                    if call and call.started and call.role != "rule":
                        succeeded = isinstance(event, ev.CallSucceeded)
                        self._step(tenant, "tool", succeeded, event.at - call.started.at)
                case ev.ModelFailed(charged=True):
                    self._step(tenant, "model", False, None)
                case ev.Intervened(applied=True):
                    self._health[tenant, "interventions"] += 1

    def spent(self, tenant: str, kind: str, name: str, tokens: int, millionths: int) -> None:
        """One call that was really made."""
        self._spend[tenant, f"calls:{kind}:{name}"] += 1
        if tokens:
            self._spend[tenant, f"tokens:{kind}:{name}"] += tokens
        if millionths:
            self._spend[tenant, f"cost:{kind}:{name}"] += millionths
            metrics.COST.labels(kind, name).inc(millionths / 1e6)

    async def save_regularly(self) -> NoReturn:
        while True:
            await asyncio.sleep(SAVE_EVERY)
            await self.save()

    async def save(self) -> None:
        """What may not have reached Redis is dropped, rather than counted twice."""
        health, spend, self._health, self._spend = self._health, self._spend, Counter(), Counter()
        with suppress(StoreUnavailable):
            await self._store.fleet.add(HEALTH, self._store.now(), health)
            await self._store.fleet.add(SPEND, self._store.now(), spend)

    def _step(self, tenant: str, kind: str, succeeded: bool, took: Millis | None) -> None:
        result = "succeeded" if succeeded else "failed"
        self._health[tenant, result] += 1
        metrics.STEPS[kind, result].inc()
        if took is not None:
            metrics.STEP_SECONDS[kind].observe(took / 1000)
