"""Decides, from the age of a read's cached result, whether to serve it or to call the tool."""

import asyncio
import dataclasses
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from handrail.config import Tenant
from handrail.core.model import events as ev
from handrail.core.model.commands import Wait
from handrail.core.model.state import Call, cache_key
from handrail.engine.task_handle import TaskHandle
from handrail.sdk import Cache, Tool
from handrail.sdk.fields import millis
from handrail.store import Store, StoreUnavailable, retry_while_unavailable
from handrail.util.time import Millis
from handrail.worker.interfaces import Admission, Denied, Job, LimitRequest, job_returning

# Keeps each background refresh alive until it ends. A refresh can outlive the task that started it,
# and asyncio holds only a weak reference to it.
_refreshes: set[asyncio.Future[ev.AnyEvent]] = set()


class RedisReadCache:
    """Implements `ReadCache` with results that the whole fleet shares."""

    def __init__(self, store: Store) -> None:
        self._store = store

    async def prepare(
        self,
        handle: TaskHandle,
        tenant: Tenant,
        tool: Tool,
        call: Call,
        request: LimitRequest,
        admit: Callable[[LimitRequest], Admission],
    ) -> Admission:
        assert tool.cache
        read = _CachedRead(self._store, cache_key(handle.state.accepted, call), call, tool.cache)
        if fresh := await read.load():
            return job_returning(fresh)
        stale, last_resort = read.if_within(read.stale_age), read.if_within(read.if_error_age)
        if stale and not await read.claim_refresh(handle.flow.tools[call.tool].timeout):
            return job_returning(stale)
        if last_resort:
            request = dataclasses.replace(request, has_fallback=True)
        admission = admit(request)
        if isinstance(admission, Denied):
            cached = stale or last_resort
            return job_returning(cached) if cached else admission
        if isinstance(admission, Wait):
            return job_returning(stale) if stale else admission
        # A call that must hold a reservation while it runs is not refreshed in the background,
        # because the reservation would be released as soon as the task parks or ends.
        quota = tenant.quotas.get(call.tool)
        holds_reservation = (quota and quota.concurrency) or (tool.cost and tenant.budgets)
        if stale and not holds_reservation:
            return partial(read.refresh_in_background, admission, stale)
        return partial(read.fetch, admission, stale)


class _CachedRead:
    """Reads and updates the cache entry of one call."""

    def __init__(self, store: Store, key: str, call: Call, settings: Cache) -> None:
        self._store = store
        self._key = key
        self._call = call
        self._cached: ev.CallSucceeded | None = None
        self.fresh_age = millis(settings.fresh)
        self.stale_age = millis(settings.stale) if settings.stale else 0
        self.if_error_age = millis(settings.if_error) if settings.if_error else 0

    async def load(self) -> ev.CallSucceeded | None:
        """Loads the entry from Redis, and returns it if it is fresh."""
        result_cache = self._store.result_cache
        self._cached = await retry_while_unavailable(lambda: result_cache.get(self._key))
        return self.if_within(self.fresh_age)

    def if_within(self, max_age: Millis) -> ev.CallSucceeded | None:
        """Returns the cached result as this call's outcome, unless it is older than `max_age`."""
        if self._cached is None or (age := self._store.now() - self._cached.at) > max_age:
            return None
        stale_for = age if age > self.fresh_age else None
        return replace(
            self._cached, call=self._call.id, attempt=self._call.attempt, stale_for=stale_for
        )

    async def claim_refresh(self, duration: Millis) -> bool:
        """Claims the entry's refresh for `duration`. Returns False if another call has done so."""
        result_cache = self._store.result_cache
        return await retry_while_unavailable(lambda: result_cache.may_refresh(self._key, duration))

    async def refresh_in_background(self, job: Job, stale: ev.CallSucceeded) -> ev.AnyEvent:
        """Starts the job, and returns the stale result at once."""
        refresh = asyncio.ensure_future(self.fetch(job, stale))
        _refreshes.add(refresh)
        refresh.add_done_callback(_refreshes.discard)
        return stale

    async def fetch(self, job: Job, stale: ev.CallSucceeded | None) -> ev.AnyEvent:
        """Runs the job and caches its result. If it fails, returns any usable cached result."""
        outcome = await job()
        if not isinstance(outcome, ev.CallSucceeded):
            is_outage = isinstance(outcome, ev.CallFailed) and outcome.retryable
            last_resort = self.if_within(self.if_error_age) if is_outage else None
            return last_resort or stale or outcome
        with suppress(StoreUnavailable):
            lifetime = max(self.fresh_age, self.stale_age, self.if_error_age)
            await self._store.result_cache.put(
                self._key, ev.stamp(outcome, self._store.now()), lifetime
            )
        return outcome
