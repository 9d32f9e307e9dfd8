"""Chooses and serves the model for `demo`, `dev` and `eval`.

The choice reaches a configuration through environment variables, such as HANDRAIL_MODEL_URL.
"""

import asyncio
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click
from pydantic import ValidationError

from handrail.cli.check.servers import reach_model
from handrail.cli.render.screen import MODEL, Row, Screen
from handrail.cli.render.text import CommandError
from handrail.config import Model
from handrail.dev.model import is_fetched, local_model
from handrail.dev.python_server import python_server

URL_VARIABLE = "HANDRAIL_MODEL_URL"


def has_terminal() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


def is_selectable(config: Path) -> bool:
    """Says whether a configuration takes its model's URL from the environment."""
    return "${" + URL_VARIABLE in config.read_text(errors="replace")


def not_selectable(config: Path) -> click.BadParameter:
    """Returns the error for a --model that the configuration would ignore."""
    detail = f"{config} does not use ${{{URL_VARIABLE}}}, so this would have no effect"
    return click.BadParameter(detail, param_hint="--model")


def choose(given: str | None) -> str:
    """Returns `local`, `scripted` or a URL.

    If no model was given and the local one is not downloaded yet, a user at a terminal is asked.
    """
    if given:
        return given
    if is_fetched():
        return "local"
    if not has_terminal():
        return "scripted"
    screen = Screen()
    screen.say(
        "Which model? For your own server, run this again with --model URL.\n"
        "  scripted  fixed rules in place of a model; starts at once\n"
        "  local     a small real model; downloads 3.4 GB and takes some minutes, once"
    )
    return screen.pick("Model", ["scripted", "local"])


@contextmanager
def serving(choice: str, name: str | None, logs: Path, screen: Screen) -> Iterator[dict[str, str]]:
    """Starts or checks the chosen model, and yields the environment variables that name it."""
    if choice == "scripted":
        description = (
            "scripted: fixed rules stand in for a model. For a real one, use --model local."
        )
        screen.rows([Row("model", description, MODEL)])
        with python_server("handrail_examples.printer.scripted_model", logs=logs) as url:
            yield _variables_for(f"{url}/v1", "scripted")
    elif choice == "local":
        screen.rows([Row("model", "local: a small real model on this machine's CPU", MODEL)])
        with local_model(logs) as model:
            yield _variables_for(model.url, model.name)
    else:
        screen.rows([Row("model", f"{name or 'your server'}: {_check_server(choice)}", MODEL)])
        yield {URL_VARIABLE: choice, "HANDRAIL_MODEL_NAME": name or ""}


def _variables_for(url: str, name: str) -> dict[str, str]:
    """Returns the environment variables that point to a model that Handrail itself serves.

    All of them are set, so that none keeps a value that the user set for another server.
    """
    return {
        URL_VARIABLE: url,
        "HANDRAIL_MODEL_NAME": name,
        "HANDRAIL_MODEL_KIND": "openai",
        "HANDRAIL_MODEL_PROTOCOL": "json",
        "HANDRAIL_MODEL_KEY": "",
    }


def _check_server(url: str) -> str:
    """Checks the user's server, so that a mistake shows now and not after minutes of retries."""
    try:
        model = Model("openai", url, api_key=os.environ.get("HANDRAIL_MODEL_KEY"))
    except ValidationError:
        problem = "it must be local, scripted, or a URL that starts with http:// or https://"
        raise click.BadParameter(problem, param_hint="--model") from None
    finding = asyncio.run(reach_model("default", model))
    if not finding.ok:
        raise CommandError(f"the model server cannot be used: {finding.detail}")
    return finding.detail
