"""Shows a model's answer to a task's watchers while the model is writing it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from handrail.engine.task_handle import TaskHandle
from handrail.store import Store, StoreUnavailable, Watch

SAVE_INTERVAL_SECONDS = 0.05


class Draft:
    """Saves the latest text of one answer in the background, at most once in each interval."""

    def __init__(self, save: Callable[[str], Awaitable[None]]) -> None:
        self._save = save
        self._text = ""
        self._saved_text = ""
        self._saving: asyncio.Task[None] | None = None

    def __enter__(self) -> Callable[[str], None]:
        return self._update

    def __exit__(self, *_: object) -> None:
        if self._saving:
            self._saving.cancel()

    def _update(self, text: str) -> None:
        self._text = text
        if text != self._saved_text and (self._saving is None or self._saving.done()):
            self._saving = asyncio.create_task(self._save_until_current())

    async def _save_until_current(self) -> None:
        while self._saved_text != self._text:
            self._saved_text = self._text
            with suppress(StoreUnavailable):
                await self._save(self._saved_text)
            await asyncio.sleep(SAVE_INTERVAL_SECONDS)


class RedisDrafts:
    """Implements `Drafts` by saving the text in Redis, where intake reads it for event streams."""

    def __init__(self, store: Store) -> None:
        self._journal = store.journal

    def is_watched(self, handle: TaskHandle) -> bool:
        return handle.watch == Watch.ALL

    def open(self, handle: TaskHandle) -> Draft:
        return Draft(partial(self._journal.save_draft, handle.ref, handle.lease or ""))
