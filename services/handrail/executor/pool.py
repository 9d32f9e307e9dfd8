"""Keeps MCP connections and fork servers open between calls, and across reloads."""

import asyncio
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from contextvars import Context
from typing import Any, Generic, TypeVar

from handrail.http_client import NotSent

T = TypeVar("T")

OPEN_TIMEOUT_SECONDS = 30.0
IDLE_TIMEOUT_SECONDS = 600.0


class Pooled(Generic[T]):
    """Holds one open resource.

    A single asyncio task both opens and closes the resource, as the MCP SDK requires.
    """

    def __init__(self, opener: AbstractAsyncContextManager[T]) -> None:
        self.resource: T
        self.users = 0
        self.retired = False
        self.failure: Exception | None = None
        self.opened_or_failed = asyncio.Event()
        self.released = asyncio.Event()  # Set when a call ends, or the resource is retired.
        # The context is empty, so that the resource's log lines do not carry the ids of the task
        # that first used it.
        self.task = asyncio.create_task(self._hold(opener), context=Context())

    def retire(self) -> None:
        """Makes later calls open a new resource. This one is closed when its current calls end."""
        self.retired = True
        self.released.set()

    async def _hold(self, opener: AbstractAsyncContextManager[T]) -> None:
        try:
            async with asyncio.timeout(OPEN_TIMEOUT_SECONDS) as opening, opener as self.resource:
                opening.reschedule(None)
                self.opened_or_failed.set()
                await self._wait_until_unused()
        except Exception as error:
            self.failure = error
        finally:
            self.retired = True
            self.opened_or_failed.set()

    async def _wait_until_unused(self) -> None:
        while self.users or not self.retired:
            self.released.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(IDLE_TIMEOUT_SECONDS):
                    await self.released.wait()
            self.retired |= not (self.users or self.released.is_set())


class ResourcePool:
    """Shares one open resource for each key, and closes it when it has been idle for long."""

    def __init__(self) -> None:
        self._current: dict[Hashable, Pooled[Any]] = {}
        self._open: set[Pooled[Any]] = set()

    @asynccontextmanager
    async def use(
        self, key: Hashable, opener: Callable[[], AbstractAsyncContextManager[T]], description: str
    ) -> AsyncIterator[Pooled[T]]:
        """Yields the resource for `key`, opening it if necessary.

        Raises NotSent if it cannot be opened. `description` names the resource in that error.
        """
        pooled = self._current.get(key)
        if pooled is None or pooled.retired:
            pooled = self._current[key] = new = Pooled(opener())
            self._open.add(new)
            new.task.add_done_callback(lambda _: self._forget(key, new))
        pooled.users += 1
        try:
            await pooled.opened_or_failed.wait()
            if pooled.task.done():
                raise NotSent(f"{description} is unavailable: {cause_of(pooled.failure)}")
            yield pooled
        finally:
            pooled.users -= 1
            pooled.released.set()

    async def close(self) -> None:
        for pooled in self._open:
            pooled.retire()
            if pooled.users or not pooled.opened_or_failed.is_set():
                pooled.task.cancel()
        await asyncio.gather(*(pooled.task for pooled in self._open), return_exceptions=True)

    def _forget(self, key: Hashable, pooled: Pooled[Any]) -> None:
        self._open.discard(pooled)
        if self._current.get(key) is pooled:
            del self._current[key]


def cause_of(error: BaseException | None) -> str:
    """Returns a short phrase that says why a resource failed. With no error, it was closed."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    return (str(error) or type(error).__name__) if error else "it was closed"
