"""Reloads `handrail.yaml` when it changes. If the new file is invalid, the old one stays in use."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NoReturn, TypeAlias

from handrail.config import Project, load
from handrail.telemetry import metrics

log = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 1.0

# A file's inode, modification time and size, or None if the file cannot be found.
FileVersion: TypeAlias = tuple[int, int, int] | None


async def reload_on_change(
    path: Path, loaded_version: FileVersion, on_reload: Callable[[Project], Awaitable[None]]
) -> NoReturn:
    """Calls `on_reload` for each valid version of the file that follows `loaded_version`."""
    last_tried = current = loaded_version
    while True:
        await asyncio.sleep(POLL_INTERVAL_SECONDS)
        previous, current = current, file_version(path)
        # A half-written file can be valid and yet lack a tool's `approval`. So a version is loaded
        # only when two polls in a row have seen it.
        if current == last_tried or current != previous:
            continue
        last_tried = current
        try:
            project = await asyncio.to_thread(load, path)
        except Exception as error:  # No mistake in the project may stop the service.
            metrics.RELOADS.labels("refused").inc()
            log.error("the old configuration stays:\n%s", error, extra={"event": "config_refused"})
        else:
            await on_reload(project)
            metrics.RELOADS.labels("applied").inc()
            log.info("the configuration has changed", extra={"event": "config_reloaded"})


def file_version(path: Path) -> FileVersion:
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_ino, stat.st_mtime_ns, stat.st_size
