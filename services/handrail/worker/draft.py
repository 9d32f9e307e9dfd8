"""Shows a model's answer to watchers while it is being written."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Self

from handrail.store import StoreUnavailable

SHOW_EVERY = 0.05


class Draft:
    def __init__(self, store: Callable[[str], Awaitable[None]]) -> None:
        self._store = store
        self._text = self._stored = ""
        self._storing: asyncio.Task[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._storing:
            self._storing.cancel()

    def show(self, text: str) -> None:
        self._text = text
        if text != self._stored and (self._storing is None or self._storing.done()):
            self._storing = asyncio.create_task(self._keep_up())

    async def _keep_up(self) -> None:
        while self._stored != self._text:
            self._stored = self._text
            with suppress(StoreUnavailable):
                await self._store(self._stored)
            await asyncio.sleep(SHOW_EVERY)
