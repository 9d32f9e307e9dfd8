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
    read_settings,
    setting,
    with_dev_defaults,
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


def _service_options(port: int | None, port_help: str) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        command = config_option(fleet_options(command))
        host_help = "The address to listen on."
        command = click.option("--host", default="127.0.0.1", help=host_help)(command)
        ports = click.IntRange(0, 65535)
        return click.option("--port", default=port, type=ports, help=port_help)(command)

    return decorate


@click.command()
@_service_options(7400, "The port of the task API.")
def intake(**options: Any) -> None:
    """Run the service that accepts tasks."""
    from handrail.intake import Intake

    _serve(Intake, **options)


@click.command()
@click.option(
    "--concurrency", default=100, type=click.IntRange(1), help="How many tasks to run at once."
)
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
    """Run the service for interventions, cards and the console."""
    from handrail.intervention import InterventionService

    _serve(lambda app: InterventionService(app, public_url), **options)


def _serve(
    build: Callable[["AppContext"], "Service"],
    config: Path,
    host: str,
    port: int | None,
    **settings: Any,
) -> None:
    """Runs the service that `build` returns, until a signal stops it."""
    import asyncio

    import uvloop

    from handrail.engine.context import AppContext
    from handrail.service.lifecycle import CannotListen, serve_until_signalled
    from handrail.store import UnsafeStore
    from handrail.telemetry import logs
    from handrail.telemetry.export import traces_exported
    from handrail.util.errors import IncompatibleLibrary

    fleet, project = read_settings(**with_dev_defaults(settings)), load_project(config)

    async def run() -> None:
        try:
            await serve_until_signalled(build(AppContext(project, fleet)), host, port)
        except (UnsafeStore, CannotListen, IncompatibleLibrary):
            raise  # The service did not start, so no tool can have left anything running.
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
                # If a tool starts an asyncio task that raises SystemExit or KeyboardInterrupt,
                # asyncio stops the loop. The service must survive that, so the loop is restarted.
                with suppress(SystemExit, KeyboardInterrupt):
                    loop.run_until_complete(main)
            main.result()
    except (UnsafeStore, CannotListen) as error:
        raise click.ClickException(str(error)) from None


def _exit_soon(status: int) -> None:
    """Ends the process shortly, even if a tool has left a thread or a task that blocks the exit."""

    def force_exit() -> None:
        threads = ", ".join(t.name for t in threading.enumerate() if not t.daemon)
        text = "exiting without waiting for what tools have left running (threads: %s)"
        logging.getLogger(__name__).warning(text, threads, extra={"event": "forced_exit"})
        os._exit(status)

    timer = threading.Timer(_SECONDS_TO_EXIT, force_exit)
    timer.daemon = True
    timer.start()


def _allow_many_sockets() -> None:
    """Increases the limit on open files, which is usually 1,024.

    Each call in flight needs a socket, and so does each client that waits for a task.
    """
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS reports the hard limit as unlimited, but refuses that value.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


COMMANDS = (intake, worker, intervention)
