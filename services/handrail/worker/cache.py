"""Decides, by the age of a read's kept result, whether to serve it, refresh it or call the tool."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace as replace_field
from functools import partial

from msgspec.structs import replace

from handrail.core import events as ev
from handrail.core.commands import Wait
from handrail.core.state import Call, read_name
from handrail.core.values import Millis
from handrail.sdk import Cache
from handrail.sdk.fields import millis
from handrail.store import Store, StoreUnavailable, patiently
from handrail.worker.gatekeeper import Demand, Denied, Job

# A refresh outlives the task that started it.
_refreshes: set[asyncio.Future[ev.AnyEvent]] = set()


class CachedRead:
    def __init__(self, store: Store, accepted: ev.TaskAccepted, call: Call, cache: Cache) -> None:
        self._store, self._call, self._name = store, call, read_name(accepted, call)
        self._fresh, self._stale, self._if_error = (
            millis(age) if age else 0 for age in (cache.fresh, cache.stale, cache.if_error)
        )
        self._kept: ev.CallSucceeded | None = None

    async def prepare(
        self,
        demand: Demand,
        admit: Callable[[Demand], Job | Wait | Denied],
        timeout: Millis,
        reserves: bool,
    ) -> ev.CallSucceeded | Job | Wait | Denied:
        """The kept result if that will do, or else what `admit` says."""
        shelf = self._store.shelf
        self._kept = await patiently(lambda: shelf.get(self._name))
        if fresh := self._within(self._fresh):
            return fresh
        stale, last_resort = self._within(self._stale), self._within(self._if_error)
        if stale and not await patiently(lambda: shelf.may_refresh(self._name, timeout)):
            return stale
        admitted = admit(replace_field(demand, has_fallback=True) if last_resort else demand)
        if isinstance(admitted, Denied):
            return stale or last_resort or admitted
        if isinstance(admitted, Wait):
            return stale or admitted
        if not stale or reserves:  # What is reserved is a task's, and would end with it.
            return partial(self._fetch, admitted, stale)
        return partial(self._refresh_behind, admitted, stale)

    async def _refresh_behind(self, job: Job, stale: ev.CallSucceeded) -> ev.AnyEvent:
        _refreshes.add(refresh := asyncio.ensure_future(self._fetch(job, stale)))
        refresh.add_done_callback(_refreshes.discard)
        return stale

    async def _fetch(self, job: Job, stale: ev.CallSucceeded | None) -> ev.AnyEvent:
        outcome = await job()
        if not isinstance(outcome, ev.CallSucceeded):
            outage = isinstance(outcome, ev.CallFailed) and outcome.retryable
            return (outage and self._within(self._if_error)) or stale or outcome
        with suppress(StoreUnavailable):
            lifetime = max(self._fresh, self._stale, self._if_error)
            await self._store.shelf.put(self._name, ev.stamp(outcome, self._store.now()), lifetime)
        return outcome

    def _within(self, limit: Millis) -> ev.CallSucceeded | None:
        """The kept result as this call's own, if it is no older than that."""
        if self._kept is None or (age := self._store.now() - self._kept.at) > limit:
            return None
        stale_for = age if age > self._fresh else None
        return replace(
            self._kept, call=self._call.id, attempt=self._call.attempt, stale_for=stale_for
        )
