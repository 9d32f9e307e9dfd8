"""Implements `handrail dev`: starts the servers and services, and supervises them."""

import os
import shlex
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NoReturn

import click
from click.core import ParameterSource

from handrail.cli import local_model
from handrail.cli.commands.options import load_project
from handrail.cli.render.screen import BAD, GOOD, PERSON, QUIET, WORK, Row, Screen
from handrail.config import Project
from handrail.dev.fleet import Fleet, Replica, console_link
from handrail.dev.processes import LOOPBACK, free_port
from handrail.dev.project import DevDirectory
from handrail.dev.servers import Servers, local_servers
from handrail.util.errors import suggest
from handrail.util.json import parse
from handrail_examples.printer import TICKET

_POLL_SECONDS = 0.2
# The colour of each log level that is shown. Lower levels only go to the log files.
_LEVEL_COLOURS = {"warning": PERSON, "error": BAD, "critical": BAD}


def run(
    config: Path,
    model: str | None,
    model_name: str | None,
    port: int,
    intervention_port: int,
    tenant: str | None,
    namespace: str,
    lease: str,
) -> NoReturn:
    screen = Screen()
    choice = _model_choice(config, model)
    directory = DevDirectory(Path.cwd())
    with ExitStack() as stack:
        model_env = {}
        if choice:
            serving = local_model.serving(choice, model_name, directory.logs, screen)
            model_env = stack.enter_context(serving)
        os.environ.update(model_env)
        project = load_project(config)
        tenant = _tenant(project, tenant)

        screen.rows([Row("servers", "starting Redis and RabbitMQ, with data in .handrail/", WORK)])
        servers = stack.enter_context(local_servers(directory.path))
        settings = {"namespace": namespace, "lease": lease, "dev_key": directory.dev_key()}
        env = {f"HANDRAIL_{name.upper()}": value for name, value in settings.items()}
        env["PYTHONUNBUFFERED"] = "1"  # This makes a tool's print() appear at once.
        fleet = Fleet(config, directory.logs, servers.amqp_url, servers.redis_url, env)
        stack.enter_context(fleet)
        intervention_port = free_port(intervention_port)
        public_url = os.environ.get("HANDRAIL_PUBLIC_URL", f"http://{LOOPBACK}:{intervention_port}")
        intake, intervention, _ = replicas = [
            fleet.launch("intake", port=port),
            fleet.launch("intervention", "--public-url", public_url, port=intervention_port),
            fleet.launch("worker", "--grace", "2"),
        ]
        for replica in replicas:
            replica.wait_until_ready()

        access = {
            "url": intake.url,
            "intervention_url": intervention.url,
            "api_key": fleet.key(tenant),
            "amqp_url": servers.amqp_url,
            "redis_url": servers.redis_url,
            "env": model_env,
        }
        stack.enter_context(directory.announced(access | settings))
        _welcome(screen, project, tenant, intake, intervention, fleet.key(tenant))
        try:
            _supervise(screen, servers, replicas)
        except KeyboardInterrupt:
            screen.say("\nStopping ...", QUIET)
            raise


def _model_choice(config: Path, model: str | None) -> str | None:
    """Returns the model to serve, or None if the configuration names its own models."""
    try:
        is_selectable = local_model.is_selectable(config)
    except OSError:
        load_project(config)  # This raises a clearer error.
        raise
    if is_selectable:
        return local_model.choose(model)
    if click.get_current_context().get_parameter_source("model") is ParameterSource.COMMANDLINE:
        raise local_model.not_selectable(config)
    return None


def _tenant(project: Project, name: str | None) -> str:
    if name and name not in project.tenants:
        detail = f"there is no tenant {name!r}; {suggest(name, project.tenants)}"
        raise click.BadParameter(detail, param_hint="--tenant")
    return name or next(iter(project.tenants))


def _welcome(
    screen: Screen, project: Project, tenant: str, intake: Replica, intervention: Replica, key: str
) -> None:
    screen.rows(
        [
            Row("services", f"tasks at {intake.url}, interventions at {intervention.url}", WORK),
            Row("key", f"in .handrail/dev.json, for tenant {tenant}", WORK),
            Row("agents", ", ".join(project.programs) or "none yet", WORK),
        ]
    )
    agent = next(iter(project.programs), "AGENT")
    example = shlex.quote(TICKET) if agent == "printer" else "INPUT"
    screen.say("\nThe console, signed in (`handrail console` prints another link):\n", "bold")
    # `Screen` is not used here, because it would break the link across lines.
    click.echo(f"  {console_link(intervention.url, key)}")
    screen.say("\nReady. In another terminal, in this directory:\n", f"bold {GOOD}")
    screen.say(f"  handrail submit {agent} {example} --wait")
    screen.say("  handrail approve ID\n  handrail watch ID")
    screen.say("\nWarnings and errors appear here. Ctrl-C stops everything.", QUIET)


def _supervise(screen: Screen, servers: Servers, replicas: list[Replica]) -> NoReturn:
    """Shows the services' warnings and errors. Raises StackError when a process dies."""
    processes = [replica.process for replica in replicas]
    while True:
        for process in processes:
            for line in process.new_lines():
                screen.rows(_log_rows(process.name, line))
            process.require_alive()
        servers.redis.require_alive()
        servers.rabbit.require_alive()
        time.sleep(_POLL_SECONDS)


def _log_rows(service: str, line: str) -> Iterator[Row]:
    with suppress(ValueError):
        match record := parse(line):
            case {"level": str(level), "logger": _, "message": str(message)}:
                if level in _LEVEL_COLOURS:
                    text = "\n".join(filter(None, [message, record.get("exception")]))
                    yield Row(level, f"{service}: {text}", _LEVEL_COLOURS[level])
                return
    yield Row(service, line, QUIET)  # A line that is not a log record was printed by a tool.
