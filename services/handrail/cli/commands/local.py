"""The commands that run Handrail on this machine, without any server of your own."""

import shlex
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from handrail.cli.commands.options import combine, config_option, lease_option, namespace_option
from handrail.cli.render.text import CommandError, printable

INTERRUPTED = 130

_model_options = combine(
    click.option(
        "--model",
        metavar="URL|local|scripted",
        envvar="HANDRAIL_MODEL_URL",
        show_envvar=True,
        help="The URL of your own server (its key is read from HANDRAIL_MODEL_KEY), `local` for a "
        "small real model on this machine, or `scripted` for fixed rules. The default is `local` "
        "if that has been downloaded. Otherwise you are asked, or get `scripted` with no terminal.",
    ),
    click.option(
        "--model-name",
        metavar="NAME",
        envvar="HANDRAIL_MODEL_NAME",
        show_envvar=True,
        help="The model's name on your server.",
    ),
)


@click.command(short_help="Watch the reference agents work, on a private local stack.")
@click.argument("ticket", required=False)
@click.option("--only", type=click.Choice(["printer", "refund"]), help="Run one example.")
@_model_options
def demo(ticket: str | None, only: str | None, model: str | None, model_name: str | None) -> None:
    """Run a printer helpdesk and three refunds on a private local stack.

    With a TICKET of your own, only the helpdesk runs. PRN-001 and PRN-003 are offline, and
    PRN-002 is online. The exit code is 0 only if every outcome is right.
    """
    if ticket is not None and only == "refund":
        raise click.UsageError("a TICKET is for the printer, and cannot be used with --only refund")
    if ticket is not None and not ticket.strip():
        raise click.BadParameter("it is empty", param_hint="TICKET")
    with local_stack(exit_code_when_stopped=INTERRUPTED):
        from handrail.cli.demo.runner import run

        run(ticket, "printer" if ticket else only, model, model_name)


@click.command()
@click.argument("directory", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def init(directory: Path) -> None:
    """Create a working project to edit."""
    from handrail_examples.printer import STARTER

    files = {directory / file.name: file for file in sorted(STARTER.iterdir()) if file.is_file()}
    try:
        if taken := [str(target) for target in files if target.exists() or target.is_symlink()]:
            raise CommandError(
                f"nothing was written, because that would overwrite {', '.join(taken)}"
            )
        directory.mkdir(parents=True, exist_ok=True)
        for target, source in files.items():
            target.write_bytes(source.read_bytes())
    except OSError as error:
        raise CommandError(f"cannot write {error.filename}: {error.strerror}") from None
    names = ", ".join(target.name for target in files)
    steps = f"  cd {shlex.quote(str(directory))}\n  handrail test\n  handrail dev"
    click.echo(printable(f"Made {names} in {directory}. To test it and run it:\n\n{steps}"))


@click.command(short_help="Run the project here, with its own Redis and RabbitMQ.")
@_model_options
@click.option(
    "--port", default=7400, type=click.IntRange(1, 65535), help="Intake's port, if it is free."
)
@click.option(
    "--intervention-port",
    default=7401,
    type=click.IntRange(1, 65535),
    help="The intervention service's port, if it is free.",
)
@click.option("--tenant", help="The tenant whose key the CLI uses. By default the first.")
@config_option
@namespace_option
@lease_option
def dev(**options: Any) -> None:
    """Run Redis, RabbitMQ and all three services on this project, until Ctrl-C.

    Data is kept in .handrail/. Commands run in this directory find the stack by themselves.
    """
    with local_stack(exit_code_when_stopped=0):
        from handrail.cli.dev_stack import run

        run(**options)


@click.command(short_help="Print a link that signs in to the console of `handrail dev`.")
def console() -> None:
    """Print a single-use link that signs in to the console of the `handrail dev` running here."""
    from handrail.client.clients import find_dev_stack
    from handrail.dev.fleet import console_link
    from handrail.dev.processes import StackError

    if not (stack := find_dev_stack()):
        raise CommandError(
            "no `handrail dev` runs here; elsewhere, open / on the intervention service "
            "and sign in with an operator's key"
        )
    try:
        click.echo(console_link(stack["intervention_url"], stack["api_key"]))
    except StackError as error:
        raise CommandError(str(error)) from None


@contextmanager
def local_stack(exit_code_when_stopped: int) -> Iterator[None]:
    """Wraps a command that starts local processes, and reports their failures as command errors.

    SIGTERM and SIGHUP act like Ctrl-C, so that the processes and their files are cleaned up.
    """
    from handrail.dev.processes import StackError

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup ignores it on purpose.
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        yield
    except StackError as error:
        raise CommandError(str(error)) from None
    except (KeyboardInterrupt, EOFError):  # Ctrl-D at a prompt raises EOFError.
        click.echo("\nStopped.", err=True)
        raise click.exceptions.Exit(exit_code_when_stopped) from None


COMMANDS = (demo, init, dev, console)
