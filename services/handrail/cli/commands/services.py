"""The commands that run one replica of a service."""

import logging
import os
import resource
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from handrail.cli.commands.options import (
    F,
    config_option,
    fleet_options,
    load_project,
    or_dev_stack,
    read_settings,
    setting,
)

if TYPE_CHECKING:
    from handrail.engine.context import AppContext
    from handrail.service.lifecycle import Service

_SECONDS_TO_EXIT = 5


def _public_url(_context: click.Context, _flag: click.Parameter, url: str | None) -> str | None:
    from handrail.sdk.fields import require_http_url

    if url and set(url) & set("?#@"):
        raise click.BadParameter("must have no query, fragment or login")
    try:
        return require_http_url(url) if url else None
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


public_url_option: Callable[[Any], Any] = setting(
    "public-url",
    None,
    "Where approvers reach the intervention service. Without it, cards have no link.",
    callback=_public_url,
)


def _service_options(port: int | None, about: str) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        command = config_option(fleet_options(command))
        command = click.option("--host", default="127.0.0.1", help="Where to listen.")(command)
        ports = click.IntRange(0, 65535)
        return click.option("--port", default=port, type=ports, help=about)(command)

    return decorate


@click.command()
@_service_options(7400, "The port of the task API.")
def intake(**options: Any) -> None:
    """Run the service that takes tasks."""
    from handrail.intake import Intake

    _serve(Intake, **options)


@click.command()
@click.option("--concurrency", default=100, type=click.IntRange(1), help="Tasks at a time.")
@click.option(
    "--grace",
    default=10.0,
    type=click.FloatRange(0),
    help="Seconds that model calls and reads may go on after SIGTERM. Writes always finish.",
)
@_service_options(None, "A port for /healthz, /readyz and /metrics.")
def worker(concurrency: int, grace: float, **options: Any) -> None:
    """Run a worker."""
    from handrail.worker import Worker

    _serve(lambda app: Worker(app, concurrency, grace), **options)


@click.command()
@public_url_option
@_service_options(7401, "The port of the intervention API.")
def intervention(public_url: str | None, **options: Any) -> None:
    """Run the service that takes interventions."""
    from handrail.intervention import InterventionService

    _serve(lambda app: InterventionService(app, public_url), **options)


def _serve(
    build: Callable[["AppContext"], "Service"],
    config: Path,
    host: str,
    port: int | None,
    **settings: Any,
) -> None:
    import asyncio

    import uvloop

    from handrail.engine.context import AppContext
    from handrail.service.lifecycle import CannotListen, serve_until_signalled
    from handrail.store import UnsafeStore
    from handrail.telemetry import logs
    from handrail.telemetry.export import traces_exported

    fleet, project = read_settings(**or_dev_stack(settings)), load_project(config)

    async def run() -> None:
        try:
            await serve_until_signalled(build(AppContext(project, fleet)), host, port)
        except (UnsafeStore, CannotListen):
            raise
        except Exception:
            _exit_soon(1)
            raise
        _exit_soon(0)

    logs.configure()
    _allow_many_sockets()
    try:
        with (
            traces_exported(click.get_current_context().info_name or "service"),
            asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner,
        ):
            main = (loop := runner.get_loop()).create_task(run())
            while not main.done():
                # If a tool's subtask raises one of these, asyncio also stops the loop with it.
                with suppress(SystemExit, KeyboardInterrupt):
                    loop.run_until_complete(main)
            main.result()
    except (UnsafeStore, CannotListen) as error:
        raise click.ClickException(str(error)) from None


def _exit_soon(status: int) -> None:
    """End the process even if a tool has left a thread or a task that Python would wait for."""

    def leave() -> None:
        left = ", ".join(t.name for t in threading.enumerate() if not t.daemon)
        text = "exiting without waiting for what tools have left running (threads: %s)"
        logging.getLogger(__name__).warning(text, left, extra={"event": "forced_exit"})
        os._exit(status)

    timer = threading.Timer(_SECONDS_TO_EXIT, leave)
    timer.daemon = True
    timer.start()


def _allow_many_sockets() -> None:
    """Each call in flight and each watcher has one, and the usual soft limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS refuses what it calls unlimited.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


COMMANDS = (intake, worker, intervention)
