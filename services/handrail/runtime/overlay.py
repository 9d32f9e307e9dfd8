"""Keeps a replica's project up to date with the file, and with what admins have changed."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NoReturn

from handrail.config import Project
from handrail.config.changes import Change, lay_over
from handrail.store import Store, StoreUnavailable
from handrail.store.changes import ToolChanges
from handrail.telemetry import metrics

log = logging.getLogger(__name__)

LOOK_EVERY = 1.0


@dataclass(frozen=True)
class Layers:
    declared: Project
    history: list[Change]
    project: Project
    problems: dict[str, str] = field(default_factory=dict)


class Overlay:
    def __init__(self, store: Store, declared: Project, adopt: Callable[[Project], None]) -> None:
        self.changes, self._adopt = ToolChanges(store.redis), adopt
        self._layers = Layers(declared, [], declared)
        self._laying = asyncio.Lock()

    async def declare(self, declared: Project) -> None:
        async with self._laying:
            await self._lay(declared, self._layers.history)

    async def latest(self) -> Layers:
        """Raises StoreUnavailable."""
        if await self.changes.count() != len(self._layers.history):
            async with self._laying:
                await self._lay(self._layers.declared, await self.changes.read())
        return self._layers

    async def follow(self) -> NoReturn:
        while True:
            await asyncio.sleep(LOOK_EVERY)
            with suppress(StoreUnavailable):
                await self.latest()

    async def _lay(self, declared: Project, history: list[Change]) -> None:
        self._layers = Layers(
            declared, history, *await asyncio.to_thread(lay_over, declared, history)
        )
        self._adopt(self._layers.project)
        for tool, problem in self._layers.problems.items():
            metrics.RELOADS.labels("refused").inc()
            extra = {"event": "tool_change_set_aside"}
            log.error("the stored change of %s is not in force: %s", tool, problem, extra=extra)
