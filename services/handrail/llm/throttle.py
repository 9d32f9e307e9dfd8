"""How many requests one worker sends one server at a time."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from handrail.llm.errors import ModelError


class Throttle:
    """Backs off on overload and creeps up on success, so that workers share a server as TCP
    connections share a link."""

    def __init__(self, ceiling: int | None, pause: float = 0) -> None:
        self._pause = pause
        self._allowed = self.ceiling = self.limit = float(ceiling or math.inf)
        self.in_flight = 0
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._round = 0
        self._calm = 0.0  # How often the limit has been filled since the last refusal.

    def cap(self, ceiling: int) -> None:
        """Heed what the server says that it takes."""
        self.ceiling = min(self._allowed, ceiling)
        self.limit = min(self.limit, self.ceiling)

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        await self._enter()
        round_ = self._round
        try:
            yield
        except ModelError as error:
            if error.busy:
                # Refusals of requests that were sent together are one piece of news.
                eased = self.limit * 0.8 if round_ == self._round else self.limit
                self.limit = max(1, min(eased, self.in_flight - 1))
                self._round += round_ == self._round
                self._calm = 0
            if error.remedy == "wait" and self.in_flight == 1:
                # No lower limit is left, and the whole queue would be refused one by one.
                await asyncio.sleep(self._pause)
            raise
        else:
            if self._waiting:
                # Slowly near the last refusal, then faster, so that an outage leaves no scar.
                self._calm += 1 / self.limit
                growth = 0.25 + (self._calm / 10) ** 4
                self.limit = min(self.ceiling, self.limit + min(growth / self.limit, 1))
        finally:
            self._leave()

    async def _enter(self) -> None:
        if not self._waiting and self.in_flight + 1 <= self.limit:
            self.in_flight += 1
            return
        self._waiting.append(turn := asyncio.get_running_loop().create_future())
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self._leave()
            raise

    def _leave(self) -> None:
        self.in_flight -= 1
        while self._waiting and self.in_flight + 1 <= self.limit:
            if not (turn := self._waiting.popleft()).cancelled():
                self.in_flight += 1
                turn.set_result(None)
