"""Decides, by the age of a read's kept result, whether to serve it, refresh it or call the tool."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace as replace_field
from functools import partial

from msgspec.structs import replace

from handrail.core.model import events as ev
from handrail.core.model.commands import Wait
from handrail.core.model.state import Call, cache_key
from handrail.sdk import Cache
from handrail.sdk.fields import millis
from handrail.store import Store, StoreUnavailable, retry_while_unavailable
from handrail.util.time import Millis
from handrail.worker.limiter import Denied, Job, LimitRequest

# A refresh outlives the task that started it.
_refreshes: set[asyncio.Future[ev.AnyEvent]] = set()


class CachedRead:
    def __init__(self, store: Store, accepted: ev.TaskAccepted, call: Call, cache: Cache) -> None:
        self._store, self._call, self._name = store, call, cache_key(accepted, call)
        self._fresh, self._stale, self._if_error = (
            millis(age) if age else 0 for age in (cache.fresh, cache.stale, cache.if_error)
        )
        self._kept: ev.CallSucceeded | None = None

    async def prepare(
        self,
        demand: LimitRequest,
        admit: Callable[[LimitRequest], Job | Wait | Denied],
        timeout: Millis,
        reserves: bool,
    ) -> ev.CallSucceeded | Job | Wait | Denied:
        """The kept result if that will do, or else what `admit` says."""
        result_cache = self._store.result_cache
        self._kept = await retry_while_unavailable(lambda: result_cache.get(self._name))
        if fresh := self._within(self._fresh):
            return fresh
        stale, last_resort = self._within(self._stale), self._within(self._if_error)
        if stale and not await retry_while_unavailable(
            lambda: result_cache.may_refresh(self._name, timeout)
        ):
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
            await self._store.result_cache.put(
                self._name, ev.stamp(outcome, self._store.now()), lifetime
            )
        return outcome

    def _within(self, limit: Millis) -> ev.CallSucceeded | None:
        """The kept result as this call's own, if it is no older than that."""
        if self._kept is None or (age := self._store.now() - self._kept.at) > limit:
            return None
        stale_for = age if age > self._fresh else None
        return replace(
            self._kept, call=self._call.id, attempt=self._call.attempt, stale_for=stale_for
        )
