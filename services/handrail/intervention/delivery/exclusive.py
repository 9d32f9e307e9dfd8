"""Work that only one replica may do at a time."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from handrail.store import StoreUnavailable
from handrail.util.time import Millis

T = TypeVar("T")


class HoldLost(Exception):
    pass


async def while_held(work: Awaitable[T], renew: Callable[[], Awaitable[bool]], hold: Millis) -> T:
    """Cancels `work` and raises HoldLost once a renewal is refused, or none came in time."""
    clock, seconds = asyncio.get_running_loop().time, hold / 1000
    working = asyncio.ensure_future(work)
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds) as lapse:
                while not (await asyncio.wait([working], timeout=seconds / 4))[0]:
                    asked = clock()
                    with suppress(StoreUnavailable):
                        if not await renew():
                            break
                        lapse.reschedule(asked + seconds)
        if not working.done():
            raise HoldLost
        return working.result()
    finally:
        working.cancel()
        await asyncio.wait([working])
