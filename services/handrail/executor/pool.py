"""Owns the connections and child processes that outlive a call, and a configuration too."""

import asyncio
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from contextvars import Context
from typing import Any, Generic, TypeVar

from handrail.http_client import NotSent

T = TypeVar("T")

OPEN_WITHIN = 30.0
CLOSE_WHEN_IDLE_FOR = 600.0


class Pooled(Generic[T]):
    """One task opens and closes it, as the MCP SDK requires."""

    def __init__(self, opener: AbstractAsyncContextManager[T]) -> None:
        self.resource: T
        self.users, self.retired = 0, False
        self.failure: Exception | None = None
        self.settled, self.released = asyncio.Event(), asyncio.Event()
        # It outlives the task that needs it first, and must not log under that one's ids.
        self.task = asyncio.create_task(self._hold(opener), context=Context())

    def retire(self) -> None:
        """Later calls get a new one. This one is closed when its present calls end."""
        self.retired = True
        self.released.set()

    async def _hold(self, opener: AbstractAsyncContextManager[T]) -> None:
        try:
            async with asyncio.timeout(OPEN_WITHIN) as opening, opener as self.resource:
                opening.reschedule(None)
                self.settled.set()
                await self._until_unwanted()
        except Exception as error:
            self.failure = error
        finally:
            self.retired = True
            self.settled.set()

    async def _until_unwanted(self) -> None:
        while self.users or not self.retired:
            self.released.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(CLOSE_WHEN_IDLE_FOR):
                    await self.released.wait()
            self.retired |= not (self.users or self.released.is_set())


class ResourcePool:
    def __init__(self) -> None:
        self._current: dict[Hashable, Pooled[Any]] = {}
        self._open: set[Pooled[Any]] = set()

    @asynccontextmanager
    async def use(
        self, key: Hashable, opener: Callable[[], AbstractAsyncContextManager[T]], what: str
    ) -> AsyncIterator[Pooled[T]]:
        """What is kept under `key`, opened if need be. Raises NotSent if that fails."""
        kept = self._current.get(key)
        if kept is None or kept.retired:
            kept = self._current[key] = new = Pooled(opener())
            self._open.add(new)
            new.task.add_done_callback(lambda _: self._forget(key, new))
        kept.users += 1
        try:
            await kept.settled.wait()
            if kept.task.done():
                raise NotSent(f"{what} is unavailable: {cause_of(kept.failure)}")
            yield kept
        finally:
            kept.users -= 1
            kept.released.set()

    async def close(self) -> None:
        for kept in self._open:
            kept.retire()
            if kept.users or not kept.settled.is_set():
                kept.task.cancel()
        await asyncio.gather(*(kept.task for kept in self._open), return_exceptions=True)

    def _forget(self, key: Hashable, kept: Pooled[Any]) -> None:
        self._open.discard(kept)
        if self._current.get(key) is kept:
            del self._current[key]


def cause_of(error: BaseException | None) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    return (str(error) or type(error).__name__) if error else "it was closed"
