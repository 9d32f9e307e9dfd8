"""Takes up changes of `handrail.yaml` without a restart. A bad one leaves the old in force."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NoReturn

from handrail.config import Project, load
from handrail.telemetry import metrics

log = logging.getLogger(__name__)

LOOK_EVERY = 1.0


async def follow(
    path: Path, loaded: object, adopt: Callable[[Project], Awaitable[None]]
) -> NoReturn:
    """`loaded` is the version in force, from before a start that may have waited long for Redis."""
    tried = seen = loaded
    while True:
        await asyncio.sleep(LOOK_EVERY)
        before, seen = seen, version_of(path)
        # Half of a file may be valid, and lack an approval. So it must first have come to rest.
        if seen == tried or seen != before:
            continue
        tried = seen
        try:
            project = await asyncio.to_thread(load, path)
        except Exception as error:  # Whatever is wrong with it, it must not stop the service.
            metrics.RELOADS.labels("refused").inc()
            log.error("the old configuration stays:\n%s", error, extra={"event": "config_refused"})
        else:
            await adopt(project)
            metrics.RELOADS.labels("applied").inc()
            log.info("the configuration has changed", extra={"event": "config_reloaded"})


def version_of(path: Path) -> object:
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_ino, stat.st_mtime_ns, stat.st_size
