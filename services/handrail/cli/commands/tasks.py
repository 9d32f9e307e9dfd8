"""The commands that submit and read tasks."""

import json
import sys
from typing import TYPE_CHECKING, Any

import click

from handrail.cli.commands.connection import client_options, connect, task_argument
from handrail.cli.commands.filters import filter_options, is_given, label_option, not_empty
from handrail.cli.render.text import echo_json, json_object, plain, printable

if TYPE_CHECKING:
    from handrail.api.filters import TaskFilter
    from handrail.api.responses import TaskView

EXIT_CODES = {"succeeded": 0, "failed": 1, "aborted": 1}
NEEDS_A_PERSON = 3  # Click uses 2 for a bad command line.

_LONG_POLL_SECONDS = 30
_PAGE_SIZE = 500


@click.command(short_help="Give a task to an agent or workflow.")
@click.argument("agent")
@click.argument("given", metavar="INPUT")
@click.option("--wait", is_flag=True, help="Wait until the task ends or needs a person.")
@click.option(
    "--id",
    "task_id",
    callback=not_empty,
    help="Your own id for the task. Repeating the same submission returns the first task.",
)
@click.option("--dry-run", is_flag=True, help="Record writes and do not perform them.")
@click.option("--text", is_flag=True, help="INPUT is text even if it starts with a brace.")
@click.option("--requester", help="The person that the task is for.")
@click.option("--conversation", help="The id of a conversation to continue.")
@click.option("--context", default="{}", help="Business data, as a JSON object keyed by source.")
@click.option("--metadata", default="{}", help="A JSON object of your own, returned with the task.")
@label_option("Something to find the task by. May be repeated.")
@client_options
def submit(
    agent: str,
    given: str,
    wait: bool,
    task_id: str | None,
    dry_run: bool,
    text: bool,
    requester: str | None,
    conversation: str | None,
    context: str,
    metadata: str,
    labels: dict[str, str],
    as_json: bool,
    **connection: Any,
) -> None:
    """Give a task to an agent or workflow. INPUT is text, a JSON object, or - for stdin.

    With --wait the exit code is 0 if the task succeeded, 1 if not, and 3 if it needs a person.
    """
    from handrail.cli.render.views import print_view

    with connect(**connection) as client:
        if given == "-":
            given = _read_stdin()
        is_object = given.lstrip().startswith("{") and not text
        task = json_object(given, "INPUT", "; for text, add --text") if is_object else given
        view = client.submit(
            agent,
            task,
            task_id=task_id,
            context=json_object(context, "--context"),
            requester=requester,
            conversation_id=conversation,
            dry_run=dry_run,
            labels=labels,
            metadata=json_object(metadata, "--metadata"),
        )
        if wait and not view.at_rest:
            # The id is printed first, so that it is not lost if the wait is interrupted.
            click.echo(printable(f"Waiting for task {view.task_id} ..."), err=True)
        while wait and not view.at_rest:
            view = client.get(view.task_id, wait=_LONG_POLL_SECONDS)
    print_view(view, as_json)
    if wait:
        sys.exit(EXIT_CODES.get(view.status, NEEDS_A_PERSON))


@click.command("list")
@filter_options
@click.option("--limit", default=50, type=click.IntRange(1), help="How many tasks to list at most.")
@client_options
def list_tasks(task_filter: "TaskFilter", limit: int, as_json: bool, **connection: Any) -> None:
    """List tasks, newest first."""
    from handrail.cli.render.screen import Screen
    from handrail.cli.render.views import STATUS_COLOURS, gist, moment
    from handrail.util.text import shorten

    views: list[TaskView] = []
    cursor = None
    with connect(**connection) as client:
        while len(views) < limit:
            page_size = min(limit - len(views), _PAGE_SIZE)
            page = client.tasks(**dict(task_filter), limit=page_size, cursor=cursor)
            views += page.tasks
            if not (cursor := page.next):
                break
    if as_json:
        echo_json({"tasks": [view.model_dump(mode="json") for view in views], "next": cursor})
    elif views:
        cells = (
            [v.task_id, v.agent, v.status, moment(v.created_at), shorten(gist(v), 50)]
            for v in views
        )
        colours = (STATUS_COLOURS.get(view.status, "") for view in views)
        Screen().table(["ID", "AGENT", "STATUS", "CREATED", ""], zip(cells, colours, strict=True))
    else:
        click.echo(
            f"There are no {'such tasks' if is_given(task_filter) else 'tasks yet'}.", err=True
        )
    if cursor:
        click.echo("There are more; raise --limit to see them.", err=True)


@click.command()
@task_argument
@click.option("--prompt", is_flag=True, help="Print exactly what the model saw at each turn.")
@client_options
def show(task_id: str, prompt: bool, as_json: bool, **connection: Any) -> None:
    """Show a task and its journal."""
    from handrail.cli.render.journal import Narrator
    from handrail.cli.render.screen import QUIET, Row, Screen
    from handrail.cli.render.views import print_view

    with connect(**connection) as client:
        if prompt:
            _print_prompts(client.prompts(task_id), as_json)
            return
        view, events = client.get(task_id), client.events(task_id)
    if as_json:
        echo_json(view.model_dump(mode="json") | {"events": events})
        return
    print_view(view, as_json)
    screen = Screen()
    screen.rows([Row("trace", view.trace_id, style=QUIET)] if view.trace_id else [])
    screen.heading("Journal")
    narrator = Narrator(screen)
    for event in events:
        narrator.tell(event)


@click.command(short_help="Follow a task until it ends.")
@task_argument
@client_options
def watch(task_id: str, as_json: bool, **connection: Any) -> None:
    """Follow a task until it ends. The exit code is 0 if it succeeded."""
    from handrail.cli.render.journal import Narrator
    from handrail.cli.render.screen import Screen

    tell = echo_json if as_json else Narrator(Screen()).tell
    with connect(**connection) as client:
        for event in client.watch(task_id):
            tell(event)
    sys.exit(EXIT_CODES[event["ending"]["status"]])


def _read_stdin() -> str:
    """Reads stdin as UTF-8 or UTF-16, with any byte order mark or line ends that Windows adds."""
    data = sys.stdin.buffer.read()
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").rstrip("\n")
    except UnicodeDecodeError:
        problem = "it is not UTF-8 or UTF-16; save it as UTF-8"
        raise click.BadParameter(problem, param_hint="INPUT") from None


def _print_prompts(turns: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        echo_json(turns)
        return
    for turn in turns:
        caveat = "" if turn["exact"] else " (rebuilt by another release, so it may differ)"
        click.echo(f"=== turn {turn['turn']}, model {turn['model']}{caveat}")
        for message in turn["messages"]:
            click.echo(f"--- {message['role']}")
            for part in filter(None, (message["content"], message.get("tool_calls"))):
                click.echo(printable(plain(part)))
        for name in filter(turn.get, ("tools", "schema")):
            click.echo(f"--- {name}\n{plain(turn[name])}")


COMMANDS = (submit, list_tasks, show, watch)
