"""Keeps a replica's project up to date with the file, and with what admins have changed."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

from handrail.config import Project
from handrail.config.changes import ToolChange
from handrail.config.layers import Layers, lay_over
from handrail.store import Store, StoreUnavailable
from handrail.telemetry import metrics

log = logging.getLogger(__name__)

LOOK_EVERY = 1.0


class ConfigOverlay:
    def __init__(self, store: Store, declared: Project, adopt: Callable[[Project], None]) -> None:
        self.changes, self._adopt = store.tool_changes, adopt
        self._layers = lay_over(declared, [])
        self._laying = asyncio.Lock()

    async def declare(self, declared: Project) -> None:
        async with self._laying:
            await self._lay(declared, self._layers.history)

    async def latest(self) -> Layers:
        """Raises StoreUnavailable."""
        if await self.changes.count() != len(self._layers.history):
            async with self._laying:
                history = await self.changes.read(self._layers.history)
                if history != self._layers.history:
                    await self._lay(self._layers.declared.project, history)
        return self._layers

    async def follow(self) -> NoReturn:
        while True:
            await asyncio.sleep(LOOK_EVERY)
            with suppress(StoreUnavailable):
                await self.latest()

    async def _lay(self, declared: Project, history: Sequence[ToolChange]) -> None:
        last = self._layers
        self._layers = await asyncio.to_thread(lay_over, declared, history, last)
        self._adopt(self._layers.project)
        reported = set(map(id, last))
        for layer in (layer for layer in self._layers if id(layer) not in reported):
            extra = {"event": "tool_change_set_aside", "tenant": layer.tenant}
            for tool, why in layer.problems.items():
                metrics.RELOADS.labels("refused").inc()
                log.error("the stored change of %s is not in force: %s", tool, why, extra=extra)
