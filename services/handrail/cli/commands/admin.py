"""The commands with which operators look after a tenant's tasks."""

from functools import partial
from typing import TYPE_CHECKING, Any

import click

from handrail.cli.commands.connection import client_options, connect, task_argument
from handrail.cli.commands.filters import filter_options
from handrail.cli.commands.options import combine
from handrail.cli.render.text import echo_json, plain, printable

if TYPE_CHECKING:
    from handrail.api.admin import Pauses
    from handrail.api.filters import TaskFilter

# Gives a command the arguments `comment` and `person`, and those of `client_options`.
author_options = combine(
    click.option("--comment", help="Your reason. It is kept in the audit trail."),
    click.option(
        "--as", "person", metavar="NAME", help="The person for whom a system's or `dev`'s key acts."
    ),
    client_options,
)
yes_option = click.option("--yes", "-y", is_flag=True, help="Go ahead without asking.")
_pause_options = combine(
    click.argument("agent", required=False),
    click.option("--all", "everything", is_flag=True, help="Apply to the whole tenant."),
    author_options,
)


@click.command()
@task_argument
@client_options
def explain(task_id: str, as_json: bool, **connection: Any) -> None:
    """Say why a task is not moving, and what would move it."""
    from handrail.cli.render.screen import Screen
    from handrail.cli.render.views import explanation_rows

    with connect(**connection) as client:
        explanation = client.explain(task_id)
    if as_json:
        echo_json(explanation.model_dump(mode="json"))
    else:
        Screen().rows(explanation_rows(explanation))


@click.command(short_help="Try failed or aborted tasks again.")
@click.argument("ids", nargs=-1, metavar="[ID]...")
@filter_options
@yes_option
@author_options
def retry(
    ids: tuple[str, ...],
    task_filter: "TaskFilter",
    yes: bool,
    comment: str | None,
    person: str | None,
    as_json: bool,
    **connection: Any,
) -> None:
    """Try failed or aborted tasks again, each as a fork. No write repeats without approval."""
    from handrail.cli import bulk

    with connect(**connection) as client:
        send = partial(client.retry, comment=comment, approver_id=person)
        bulk.run("retry", send, ids, task_filter, yes, as_json)


@click.command(short_help="Run a task again from a step, as a new task.")
@task_argument
@click.option("--step", help="The workflow step to start from. By default the first.")
@click.option("--turn", type=click.IntRange(1), help="The agent's turn to start from.")
@click.option("--dry-run", is_flag=True, help="Record writes and do not perform them.")
@author_options
def fork(
    task_id: str,
    step: str | None,
    turn: int | None,
    dry_run: bool,
    comment: str | None,
    person: str | None,
    as_json: bool,
    **connection: Any,
) -> None:
    """Run a task again from a step, as a new task. A person is asked before a write repeats."""
    from handrail.cli.render.views import print_view

    with connect(**connection) as client:
        view = client.fork(
            task_id, step=step, turn=turn, dry_run=dry_run, comment=comment, approver_id=person
        )
    print_view(view, as_json)


@click.command(short_help="Hold back the model calls and writes of an agent or the tenant.")
@_pause_options
def pause(**options: Any) -> None:
    """Hold back the model calls and writes of an agent or workflow, or with --all of the tenant."""
    _pause_or_resume("pause", **options)


@click.command()
@_pause_options
def resume(**options: Any) -> None:
    """Lift a pause."""
    _pause_or_resume("resume", **options)


@click.command()
@client_options
def pauses(as_json: bool, **connection: Any) -> None:
    """List what is paused."""
    with connect(**connection) as client:
        _print_pauses(client.pauses(), as_json)


@click.command()
@client_options
def rejected(as_json: bool, **connection: Any) -> None:
    """List the AMQP messages that were not accepted."""
    from handrail.cli.render.screen import BAD, QUIET, Row, Screen
    from handrail.cli.render.views import moment

    with connect(**connection) as client:
        found = client.rejected()
    if as_json:
        echo_json(found.model_dump(mode="json"))
        return
    screen = Screen()
    for message in found.messages:
        origin = f"{message.entrance}, from {message.user or 'no named user'}"
        screen.rows(
            [
                Row("message", f"{message.id}  ({origin}, {moment(message.rejected_at)})"),
                Row("refused", f"{message.reason}: {message.detail}", BAD),
                Row("body", plain(message.body), style=QUIET),
            ]
        )
    if not found.complete:
        click.echo("There may be more; resend or discard these to see them.", err=True)
    elif not found.messages:
        click.echo("There are no rejected messages.", err=True)


@click.command()
@click.argument("ids", nargs=-1, required=True, metavar="ID...")
@author_options
def resend(
    ids: tuple[str, ...], comment: str | None, person: str | None, as_json: bool, **connection: Any
) -> None:
    """Send rejected messages again, on behalf of their original senders."""
    from handrail.cli import bulk

    with connect(**connection) as client:
        bulk.report(client.resend(*ids, comment=comment, approver_id=person), as_json)


@click.command()
@click.argument("ids", nargs=-1, required=True, metavar="ID...")
@author_options
def discard(
    ids: tuple[str, ...], comment: str | None, person: str | None, as_json: bool, **connection: Any
) -> None:
    """Delete rejected messages."""
    from handrail.cli import bulk

    with connect(**connection) as client:
        bulk.report(client.discard(*ids, comment=comment, approver_id=person), as_json)


@click.command()
@filter_options
@client_options
def export(task_filter: "TaskFilter", as_json: bool, **connection: Any) -> None:
    """Print the audit trail as JSON lines."""
    cursor = None
    with connect(**connection) as client:
        while True:
            page = client.audit(**dict(task_filter), cursor=cursor)
            for line in page.lines:
                echo_json(line)
            if not (cursor := page.next):
                return


@click.command()
@task_argument
@click.option("--force", is_flag=True, help="Erase even if a write is unsettled. Needs --comment.")
@yes_option
@author_options
def erase(
    task_id: str,
    force: bool,
    yes: bool,
    comment: str | None,
    person: str | None,
    as_json: bool,
    **connection: Any,
) -> None:
    """Permanently delete a task that has ended."""
    from handrail.cli import bulk
    from handrail.cli.render.screen import Screen
    from handrail.cli.render.views import task_rows

    with connect(**connection) as client:
        if not yes:
            Screen(stderr=True).rows(task_rows(client.get(task_id)))
            bulk.require_consent("Erase it, with no archive?")
        erased = client.erase(task_id, force=force, comment=comment, approver_id=person)
    if as_json:
        echo_json(erased.model_dump(mode="json"))
        return
    click.echo("Erased. Its id stays taken.")
    for relative in erased.relatives:
        click.echo(printable(f"{relative} holds much the same data, and was not erased."))


def _pause_or_resume(
    verb: str,
    agent: str | None,
    everything: bool,
    comment: str | None,
    person: str | None,
    as_json: bool,
    **connection: Any,
) -> None:
    if (agent is None) != everything:
        raise click.UsageError("name either an AGENT or --all")
    with connect(**connection) as client:
        send = client.pause if verb == "pause" else client.resume
        found = send(agent, comment=comment, approver_id=person)
    if verb == "resume" and not found.lifted:
        subject = printable(agent or "the whole tenant")
        click.echo(f"Nothing was resumed: {subject} had no pause of its own.", err=True)
    _print_pauses(found, as_json)


def _print_pauses(found: "Pauses", as_json: bool) -> None:
    from handrail.cli.render.screen import Screen
    from handrail.cli.render.views import moment

    if as_json:
        echo_json(found.model_dump(mode="json"))
    elif found.pauses:
        rows = ([p.agent or "(all)", p.by, moment(p.since), p.comment or ""] for p in found.pauses)
        Screen().table(["PAUSED", "BY", "SINCE", ""], ((cells, "") for cells in rows))
    else:
        click.echo("Nothing is paused.")


COMMANDS = (explain, retry, fork, pause, resume, pauses, rejected, resend, discard, export, erase)
