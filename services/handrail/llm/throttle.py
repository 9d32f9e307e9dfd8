"""Limits how many requests one worker sends to one endpoint at a time."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from handrail.llm.errors import ModelError


class Throttle:
    """Adapts a concurrency limit: lowers it on overload, and raises it slowly on success.

    Workers thus share a server without coordinating, as TCP connections share a link.
    """

    def __init__(self, ceiling: int | None, pause_seconds: float = 0) -> None:
        self._pause_seconds = pause_seconds
        self._configured_limit = float(ceiling or math.inf)
        self.ceiling = self._configured_limit
        self.limit = self._configured_limit
        self.in_flight = 0
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._generation = 0  # How many times the limit has been cut by a fifth.
        self._clean_rounds = 0.0  # Successes since an overload, in multiples of the limit.

    def set_server_limit(self, ceiling: int) -> None:
        """Keeps the limit at or below the concurrency that the server says it accepts."""
        self.ceiling = min(self._configured_limit, ceiling)
        self.limit = min(self.limit, self.ceiling)

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        """Waits for a free slot, holds it during one request, and adapts the limit afterwards."""
        await self._acquire()
        generation = self._generation
        try:
            yield
        except ModelError as error:
            if error.busy:
                # Requests that were in flight together cut the limit by a fifth only once.
                if generation == self._generation:
                    self.limit *= 0.8
                    self._generation += 1
                self.limit = max(1, min(self.limit, self.in_flight - 1))
                self._clean_rounds = 0
            if error.remedy == "wait" and self.in_flight == 1:
                # The limit is already 1, so slow down by pausing. Otherwise the server would refuse
                # every waiting request in quick succession.
                await asyncio.sleep(self._pause_seconds)
            raise
        else:
            if self._waiting:
                # The limit grows slowly after an overload and then ever faster, so that it also
                # recovers soon from an outage.
                self._clean_rounds += 1 / self.limit
                growth = 0.25 + (self._clean_rounds / 10) ** 4
                self.limit = min(self.ceiling, self.limit + min(growth / self.limit, 1))
        finally:
            self._release()

    async def _acquire(self) -> None:
        if not self._waiting and self.in_flight + 1 <= self.limit:
            self.in_flight += 1
            return
        self._waiting.append(waiter := asyncio.get_running_loop().create_future())
        try:
            await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled():
                self._release()
            raise

    def _release(self) -> None:
        self.in_flight -= 1
        while self._waiting and self.in_flight + 1 <= self.limit:
            if not (waiter := self._waiting.popleft()).cancelled():
                self.in_flight += 1
                waiter.set_result(None)
