"""Starts a service, runs it, decides whether it is ready, and drains it on SIGTERM."""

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
_MAX_THREADS = 10_000

BackgroundTask: TypeAlias = Coroutine[Any, Any, NoReturn]


class CannotListen(Exception):
    """The service's HTTP port could not be opened."""


class Service(ABC):
    """Defines what intake, the worker and the intervention service each add to a replica."""

    app: AppContext

    def routes(self) -> list[web.RouteDef]:
        return []

    @abstractmethod
    def background_tasks(self) -> list[BackgroundTask]:
        """Returns the loops that run for as long as the service does."""

    @abstractmethod
    def is_consuming(self) -> bool:
        """Returns whether the service is connected to its AMQP queue."""

    @abstractmethod
    async def drain(self) -> None:
        """Stops taking new work, and finishes or hands over the work that it has."""

    async def close(self) -> None:
        await self.app.store.close()


async def serve_until_signalled(service: Service, host: str, port: int | None) -> None:
    """Runs a service. The first SIGTERM or SIGINT drains it, and a second ends it at once."""
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()

    def restore_signals() -> None:
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)

    def on_signal(*_: object) -> None:
        restore_signals()
        loop.call_soon_threadsafe(stopping.set)

    # `loop.add_signal_handler` is not used. Its handlers would not run while a tool blocks the
    # loop, and they would also run for a signal that was sent to a process which a tool has forked.
    for number in _SIGNALS:
        signal.signal(number, on_signal)
    os.register_at_fork(after_in_child=restore_signals)
    # `asyncio.to_thread` uses this pool, both in async tools and in Handrail itself. The pool is
    # large, so that a few stuck tools cannot hold up other work.
    loop.set_default_executor(ThreadPoolExecutor(_MAX_THREADS))
    # The objects that exist by now are never freed, so the garbage collector can skip them.
    gc.freeze()
    gc.set_threshold(20_000)
    await serve(service, host, port, stopping)


async def serve(service: Service, host: str, port: int | None, stopping: asyncio.Event) -> None:
    """Runs a service until `stopping` is set, and then drains it. Raises CannotListen."""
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
    running, stopped = (
        asyncio.create_task(_run_background_tasks(service)),
        asyncio.create_task(stopping.wait()),
    )
    try:
        await asyncio.wait([running, stopped], return_when=asyncio.FIRST_COMPLETED)
        if running.done():
            # A background task has failed. Its error ends the process, so that it is restarted.
            running.result()
        log.info("draining", extra={"event": "draining"})
        await service.drain()
    finally:
        await runner.cleanup()
        await asyncio.gather(
            app.outbox.drain(), app.publisher.flush_wakeups(), app.usage_stats.save()
        )
        for task in (running, stopped):
            task.cancel()
        await asyncio.wait([running], timeout=3)
        await service.close()


async def _run_background_tasks(service: Service) -> None:
    await service.app.open()
    log.info("%s started", type(service).__name__, extra={"event": "started"})
    async with asyncio.TaskGroup() as group:
        for coroutine in (*service.app.background_tasks(), *service.background_tasks()):
            group.create_task(coroutine)
