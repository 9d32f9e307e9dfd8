"""The commands that test a project's agents."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from handrail.cli.commands.connection import client_options, connect, task_argument
from handrail.cli.commands.options import json_option
from handrail.cli.render.text import CommandError, echo_json, printable

_file = click.Path(dir_okay=False, path_type=Path)


@click.command(
    short_help="Run the project's tests with pytest.",
    context_settings={"ignore_unknown_options": True},
)
@click.argument("pytest_arguments", metavar="[PYTEST ARGUMENTS]", nargs=-1, type=click.UNPROCESSED)
def test(pytest_arguments: tuple[str, ...]) -> None:
    """Run pytest in Handrail's own environment, where your tools run too."""
    if find_spec("pytest") is None:
        from handrail.dev.programs import missing_package

        advice = "`handrail eval` runs a file of cases without pytest."
        raise CommandError(str(missing_package("pytest", "run tests", advice)))
    os.execv(sys.executable, [sys.executable, "-m", "pytest", *pytest_arguments])


@click.command("eval", short_help="Run a file of cases against a real model.")
@click.argument("file", type=_file)
@click.option("--repeats", default=1, type=click.IntRange(1), help="How often to run each case.")
@click.option(
    "--min-pass",
    default=1.0,
    type=click.FloatRange(0, 1),
    help="The share of runs that each prompt must pass.",
)
@click.option("--case", "names", metavar="NAME", multiple=True, help="Only these cases.")
@click.option("--prompt", "prompts", metavar="NAME", multiple=True, help="Only these prompts.")
@click.option("--replay", is_flag=True, help="Use each case's `model` replies, not a real model.")
@click.option(
    "--model",
    metavar="URL|local|scripted",
    help="The model to use, as in `handrail dev`. By default the configuration's.",
)
@click.option("--model-name", metavar="NAME", help="The model's name on your server.")
@click.option(
    "--concurrency", default=1, type=click.IntRange(1), help="How many runs to make at once."
)
@click.option("--config", type=_file, help="[default: the handrail.yaml nearest to FILE]")
@json_option
def evaluate(**options: Any) -> None:
    """Run the cases in FILE, and report pass rate, steps and tokens for each prompt.

    No tool runs unless the file lists it under `real`. The exit code is 0 if every prompt reaches
    --min-pass, 1 if not, and 2 if the cases could not be run.
    """
    from handrail.cli.evaluation import run

    try:
        passed = run(**options)
    except CommandError as error:
        error.show()
        sys.exit(2)
    sys.exit(0 if passed else 1)


@click.command(short_help="Turn a task into a regression case.")
@task_argument
@click.argument("file", type=_file, required=False)
@click.option("--name", help="The case's name. By default the task's id.")
@client_options
def record(
    task_id: str, file: Path | None, name: str | None, as_json: bool, **connection: Any
) -> None:
    """Add a task to FILE as a case, or print it: its input, replies, results and decisions.

    Sensitive values stay masked.
    """
    from handrail.config import ConfigError
    from handrail.testing import recording, writing

    with connect(**connection) as client:
        events = client.events(task_id)
    try:
        case = recording.case_of(events, name)
        if file:
            writing.add(case, file)
    except ValueError as error:
        raise CommandError(f"task {task_id} cannot be recorded: {error}") from None
    except ConfigError as error:
        raise CommandError(str(error)) from None
    text = writing.as_yaml(case)
    if as_json:
        echo_json(case)
    elif file:
        click.echo(printable(f"Added {case['name']} to {file}."))
    else:
        click.echo(text, nl=False)
    if "****" in text:
        advice = "Some values are masked as ****. Replace any that a schema or a rule reads."
        click.echo(advice, err=True)


COMMANDS = (test, evaluate, record)
