"""Applies the tool changes that admins have stored in Redis on top of the configuration file."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

from handrail.config import Project
from handrail.config.changes import ToolChange
from handrail.config.layers import Layers, apply_changes
from handrail.store import Store, StoreUnavailable
from handrail.telemetry import metrics

log = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 1.0


class ConfigOverlay:
    """Combines the configuration file with the stored tool changes into one project.

    Calls `on_change` with that project after each reload of the file, and each new tool change.
    """

    def __init__(
        self, store: Store, file_project: Project, on_change: Callable[[Project], None]
    ) -> None:
        self.changes = store.tool_changes
        self._on_change = on_change
        self._layers = apply_changes(file_project, [])
        self._rebuilding = asyncio.Lock()

    async def set_file_project(self, file_project: Project) -> None:
        """Applies the known changes to a new version of the configuration file."""
        async with self._rebuilding:
            await self._rebuild(file_project, self._layers.history)

    async def latest(self) -> Layers:
        """Applies any newly stored changes, and returns the result. Raises StoreUnavailable."""
        if await self.changes.count() != len(self._layers.history):
            async with self._rebuilding:
                history = await self.changes.read(self._layers.history)
                if history != self._layers.history:
                    await self._rebuild(self._layers.declared.project, history)
        return self._layers

    async def poll_forever(self) -> NoReturn:
        while True:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
            with suppress(StoreUnavailable):
                await self.latest()

    async def _rebuild(self, file_project: Project, history: Sequence[ToolChange]) -> None:
        old_layers = self._layers
        self._layers = await asyncio.to_thread(apply_changes, file_project, history, old_layers)
        self._on_change(self._layers.project)
        # A `Layer` holds the changes for one tenant, or for all. `apply_changes` reuses those that
        # are unchanged, and they are skipped here because their problems have been logged already.
        reused = set(map(id, old_layers))
        for layer in (layer for layer in self._layers if id(layer) not in reused):
            extra = {"event": "tool_change_set_aside", "tenant": layer.tenant}
            for tool, problem in layer.problems.items():
                metrics.RELOADS.labels("refused").inc()
                log.error("the stored change of %s is not in force: %s", tool, problem, extra=extra)
