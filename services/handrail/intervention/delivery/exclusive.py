"""Runs work that only one replica may do at a time, under a lock that expires unless renewed."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from handrail.store import StoreUnavailable
from handrail.util.time import Millis

T = TypeVar("T")


class LockLost(Exception):
    """The lock has expired, or another replica holds it."""


async def while_held(
    work: Awaitable[T], renew: Callable[[], Awaitable[bool]], duration: Millis
) -> T:
    """Awaits `work`, and meanwhile renews a lock that lasts for `duration`.

    Cancels `work` and raises LockLost if a renewal is refused, or if none succeeds in time.
    """
    clock, seconds = asyncio.get_running_loop().time, duration / 1000
    working = asyncio.ensure_future(work)
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds) as expiry:
                while not (await asyncio.wait([working], timeout=seconds / 4))[0]:
                    renewed_at = clock()
                    with suppress(StoreUnavailable):
                        if not await renew():
                            break
                        expiry.reschedule(renewed_at + seconds)
        if not working.done():
            raise LockLost
        return working.result()
    finally:
        working.cancel()
        await asyncio.wait([working])
