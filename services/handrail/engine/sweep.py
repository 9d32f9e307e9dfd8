"""Runs the sweep, which makes tasks runnable when their timers or leases run out.

Every replica of every service sweeps, so the sweep needs no leader. `store/lua/sweep.lua` does the
work. Each sweep also keeps the replica's clock in step with Redis.
"""

import asyncio
from typing import NoReturn

from handrail.bus import Publisher
from handrail.store import Store, StoreUnavailable, retry_while_unavailable
from handrail.util.time import Millis

BATCH_SIZE = 500
# A replica sweeps when the next timer is due, but always sleeps for a time between these bounds.
MIN_SLEEP_SECONDS = 0.005
MAX_SLEEP_SECONDS = 0.25


async def sync_clock(store: Store) -> None:
    """Waits until Redis answers, and sets the store's clock with a sweep that wakes no task."""
    await retry_while_unavailable(lambda: store.schedule.sweep(0))


async def sweep_forever(store: Store, publisher: Publisher, lease_duration: Millis) -> NoReturn:
    while True:
        try:
            runnable, until_next_due = await store.schedule.sweep(BATCH_SIZE)
        except StoreUnavailable:
            await sync_clock(store)
            # No lease could be renewed during the outage. Workers get time to renew theirs, or
            # this sweep would take every running task away from a healthy worker.
            await asyncio.sleep(lease_duration / 1000 / 2)
            continue
        publisher.announce_runnable(runnable)
        await asyncio.sleep(min(max(until_next_due / 1000, MIN_SLEEP_SECONDS), MAX_SLEEP_SECONDS))
