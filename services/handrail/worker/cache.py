"""One read's entry in the cache, and which of its three ages it is in."""

from contextlib import suppress

from msgspec.structs import replace

from handrail.core import events as ev
from handrail.core.state import Call
from handrail.core.values import Millis, digest
from handrail.sdk import Cache
from handrail.sdk.fields import millis
from handrail.store import Store, StoreUnavailable, patiently


class Entry:
    def __init__(self, store: Store, accepted: ev.TaskAccepted, call: Call, cache: Cache) -> None:
        self._store, self._call = store, call
        # A tool can answer by requester and context, so those are part of what was asked.
        asked = digest(call.tool, call.arguments, accepted.requester, accepted.context)
        self._name = f"{accepted.tenant}:{asked}"
        self.fresh, self.stale, self.if_error = (
            millis(age) if age else 0 for age in (cache.fresh, cache.stale, cache.if_error)
        )
        self._kept: ev.CallSucceeded | None = None

    async def load(self) -> None:
        self._kept = await patiently(lambda: self._store.shelf.get(self._name))

    def within(self, limit: Millis) -> ev.CallSucceeded | None:
        """The kept result as this call's own, if it is no older than that."""
        if self._kept is None or (age := self._store.now() - self._kept.at) > limit:
            return None
        stale_for = age if age > self.fresh else None
        return replace(
            self._kept, call=self._call.id, attempt=self._call.attempt, stale_for=stale_for
        )

    async def may_refresh(self, hold: Millis) -> bool:
        return await patiently(lambda: self._store.shelf.may_refresh(self._name, hold))

    async def keep(self, outcome: ev.AnyEvent) -> ev.AnyEvent:
        """Store a success, and answer an outage from the cache if that is allowed."""
        if isinstance(outcome, ev.CallSucceeded):
            with suppress(StoreUnavailable):
                lifetime = max(self.fresh, self.stale, self.if_error)
                await self._store.shelf.put(
                    self._name, ev.stamp(outcome, self._store.now()), lifetime
                )
        outage = isinstance(outcome, ev.CallFailed) and outcome.retryable
        return (outage and self.within(self.if_error)) or outcome
