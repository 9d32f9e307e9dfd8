"""Implements `handrail demo`: starts private servers, and runs the examples on them."""

import os
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from handrail.cli import local_model
from handrail.cli.demo import printer, refund
from handrail.cli.demo.harness import Demo
from handrail.cli.render.screen import GOOD, WORK, Row, Screen
from handrail.cli.render.text import CommandError
from handrail.dev.servers import local_servers
from handrail_examples.printer import TICKET


def run(ticket: str | None, only: str | None, model: str | None, model_name: str | None) -> None:
    screen, choice = Screen(), local_model.choose(model)
    problems: list[str] = []
    screen.heading("Handrail demo")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory(prefix="handrail-demo-")))
        os.environ.update(
            stack.enter_context(local_model.serving(choice, model_name, directory, screen))
        )
        screen.rows([Row("servers", "starting a private Redis and RabbitMQ ...", WORK)])
        servers = stack.enter_context(local_servers(directory))
        # The broker's data is thrown away, so there is no need to wait for a clean shutdown.
        stack.callback(servers.rabbit.kill)
        demo = Demo(screen, servers, directory)
        if only != "refund":
            problems += printer.run(demo, ticket or TICKET)
        if only != "printer":
            problems += refund.run(demo)
    screen.say()
    if problems:
        raise CommandError(f"the outcome is not right: {'; '.join(problems)}")
    screen.say("Every outcome is right, and everything is stopped again.", f"bold {GOOD}")
    screen.say("For a project of your own: handrail init DIR")
