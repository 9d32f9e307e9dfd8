"""The life of a service's process: start, run, and drain on SIGTERM."""

import asyncio
import gc
import logging
import os
import signal
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn, TypeAlias

from aiohttp import web

from handrail.engine.context import AppContext
from handrail.service import health
from handrail.service.web import application

log = logging.getLogger(__name__)

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_MOST_THREADS = 10_000

BackgroundTask: TypeAlias = Coroutine[Any, Any, NoReturn]


class CannotListen(Exception):
    pass


class Service(ABC):
    app: AppContext

    def routes(self) -> list[web.RouteDef]:
        return []

    @abstractmethod
    def background_tasks(self) -> list[BackgroundTask]:
        """Loops that run for as long as the service does."""

    @abstractmethod
    def is_consuming(self) -> bool: ...

    @abstractmethod
    async def drain(self) -> None:
        """Take nothing new, and finish or hand over the rest."""

    async def close(self) -> None:
        await self.app.store.close()


async def serve_until_signalled(service: Service, host: str, port: int | None) -> None:
    """The first SIGTERM or SIGINT drains the service, and a second ends it at once."""
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()

    def restore_signals() -> None:
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)

    def on_signal(*_: object) -> None:
        restore_signals()
        loop.call_soon_threadsafe(stopping.set)

    # The loop's own handlers would not run while a tool blocks it, and would also take a signal
    # that was sent to a process which a tool has forked.
    for number in _SIGNALS:
        signal.signal(number, on_signal)
    os.register_at_fork(after_in_child=restore_signals)
    # Tools share this pool, and a few that are stuck in it must not hold up the others.
    loop.set_default_executor(ThreadPoolExecutor(_MOST_THREADS))
    # What was loaded at the start lives for good, so the collector need not walk it.
    gc.freeze()
    gc.set_threshold(20_000)
    await serve(service, host, port, stopping)


async def serve(service: Service, host: str, port: int | None, stopping: asyncio.Event) -> None:
    app = service.app

    def readiness() -> dict[str, bool]:
        return {
            "redis": app.store.healthy,
            "publisher": app.publisher.up.is_set(),
            "consumer": service.is_consuming() and not stopping.is_set(),
        }

    runner = web.AppRunner(
        application([*service.routes(), *health.routes(app.store, readiness)]),
        access_log=None,
        shutdown_timeout=2,
    )
    await runner.setup()
    if port is not None:
        try:
            await web.TCPSite(runner, host, port, backlog=2048).start()
        except OSError as error:
            raise CannotListen(f"cannot listen on {host}:{port}: {error.strerror}") from None
    working, stopped = asyncio.create_task(_work(service)), asyncio.create_task(stopping.wait())
    try:
        await asyncio.wait([working, stopped], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()  # A chore has failed, and a fresh process is the best repair.
        log.info("draining", extra={"event": "draining"})
        await service.drain()
    finally:
        await runner.cleanup()
        await asyncio.gather(
            app.outbox.drain(), app.publisher.flush_turns(), app.usage_stats.save()
        )
        for task in (working, stopped):
            task.cancel()
        await asyncio.wait([working], timeout=3)
        await service.close()


async def _work(service: Service) -> None:
    await service.app.open()
    log.info("%s started", type(service).__name__, extra={"event": "started"})
    async with asyncio.TaskGroup() as background_tasks:
        for chore in (*service.app.background_tasks(), *service.background_tasks()):
            background_tasks.create_task(chore)
