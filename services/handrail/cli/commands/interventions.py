"""The commands with which a person intervenes in a task."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from handrail.cli.commands.admin import author_options, yes_option
from handrail.cli.commands.connection import connect, require_task_id, task_argument
from handrail.cli.commands.filters import filter_options, is_given
from handrail.cli.commands.options import combine
from handrail.cli.render.text import json_object

if TYPE_CHECKING:
    from handrail.api.filters import TaskFilter
    from handrail.api.responses import Verdict
    from handrail.cli.target import Target
    from handrail.core.model.events import Decision

_request_option = click.option(
    "--request", metavar="ID", help="Apply only if this request is the open one."
)
_options = combine(_request_option, author_options)
_step_option = click.option(
    "--step", help="A workflow's step or an agent's tool. Needed when no request is open."
)
_Done = str | Callable[["Target"], str]  # What to print once the intervention is applied.


@click.command()
@task_argument
@_options
def approve(**options: Any) -> None:
    """Approve the call that a task waits on."""

    def done(target: "Target") -> str:
        missing = target.other_approvals_needed
        return f"Approved. Approvals still needed: {missing}." if missing > 0 else "Approved."

    _confirm("approve", done, **options)


@click.command()
@task_argument
@_options
def reject(**options: Any) -> None:
    """Reject the call that a task waits on."""
    _confirm("reject", "Rejected.", **options)


@click.command()
@task_argument
@_options
def escalate(**options: Any) -> None:
    """Pass an approval to the next tier of approvers."""
    _confirm("escalate", "Escalated.", **options)


@click.command()
@task_argument
@click.argument("decision", type=click.Choice(["happened", "retry"]))
@click.option("--result", help="What the write returned. Its undo receives this too.")
@_options
def settle(decision: "Decision", result: str | None, **options: Any) -> None:
    """Settle an unknown outcome or a failure.

    For an unknown outcome, `retry` says that the write did not happen. The write is then sent
    again, unless the task is stopping: then it is dropped, and there is nothing to undo.
    """
    _confirm(decision, "Settled.", result, **options)


@click.command(short_help="Answer a task's question.")
@task_argument
@click.argument("value")
@click.option("--text", is_flag=True, help="Send VALUE as text, whatever the type of its field.")
@_options
def answer(value: str, text: bool, **options: Any) -> None:
    """Answer a task's question. VALUE is read as the type of the field that it goes into."""

    def send(target: "Target") -> "Verdict":
        request_id = target.require_request()

        def reply(result: object) -> "Verdict":
            # `client.answer` takes neither a person nor a comment, so these need a `confirm`.
            if options["person"] or options["comment"]:
                return target.client.confirm(
                    target.task_id, "answer", result=result, **target.envelope
                )
            return target.client.answer(target.task_id, result, request_id=request_id)

        return reply(value) if text else _with_result(target, reply, value)

    _intervene(send, "Answered.", **options)


@click.command()
@task_argument
@click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="NAME=VALUE",
    help="A new value, read as the type of the current one. May be repeated.",
)
@click.option(
    "--params", default="{}", show_default=False, metavar="JSON", help="New values, as an object."
)
@click.option("--approve", is_flag=True, help="Also approve the changed call.")
@_step_option
@_options
def modify(
    assignments: tuple[str, ...], params: str, approve: bool, step: str | None, **options: Any
) -> None:
    """Change a step's arguments and run it again."""
    exact = json_object(params, "--params")
    if bare := [assignment for assignment in assignments if "=" not in assignment]:
        raise click.BadParameter(f"{bare[0]!r} is not NAME=VALUE", param_hint="--set")
    texts = dict(assignment.split("=", 1) for assignment in assignments)

    def send(target: "Target") -> "Verdict":
        target.require_request_or(step)
        changes = exact | target.typed(texts, step)
        target.announce("set", changes)
        return target.client.modify(
            target.task_id, changes, target_step=step, approve=approve, **target.envelope
        )

    _intervene(send, "Modified and approved." if approve else "Modified.", **options)


@click.command()
@task_argument
@click.option("--result", help="The result to use in place of the step's own.")
@click.option("--next", "next_step", metavar="STEP", help="The workflow step to continue with.")
@_step_option
@_options
def override(result: str | None, next_step: str | None, step: str | None, **options: Any) -> None:
    """Skip a step."""

    def send(target: "Target") -> "Verdict":
        target.require_request_or(step)
        skip = partial(
            target.client.override,
            target.task_id,
            target_step=step,
            next_step=next_step,
            **target.envelope,
        )
        return _with_result(target, skip, result, step)

    _intervene(send, "Skipped.", **options)


@click.command(short_help="Stop tasks and undo their effects.")
@click.argument("ids", nargs=-1, metavar="[ID]...")
@click.option("--no-undo", is_flag=True, help="Leave the effects as they are.")
@filter_options
@yes_option
@_options
def abort(
    ids: tuple[str, ...], no_undo: bool, task_filter: "TaskFilter", yes: bool, **options: Any
) -> None:
    """Stop tasks and undo their effects. With several ids or a filter, it asks first."""
    from handrail.cli import bulk

    if len(ids) == 1 and not is_given(task_filter):
        require_task_id(ids[0])
        _intervene(
            lambda target: target.client.abort(target.task_id, undo=not no_undo, **target.envelope),
            "The task is stopping.",
            ids[0],
            **options,
        )
        return
    if options.pop("request"):
        raise click.UsageError("--request is for a single task")
    as_json = options.pop("as_json")
    author = {"comment": options.pop("comment"), "approver_id": options.pop("person")}
    with connect(**options) as client:
        send = partial(client.abort_all, undo=not no_undo, **author)
        bulk.run("abort", send, ids, task_filter, yes, as_json)


def _confirm(decision: "Decision", done: _Done, result: str | None = None, **options: Any) -> None:
    def send(target: "Target") -> "Verdict":
        target.require_request()
        confirm = partial(target.client.confirm, target.task_id, decision, **target.envelope)
        return _with_result(target, lambda value: confirm(result=value), result)

    _intervene(send, done, **options)


def _with_result(
    target: "Target",
    send: Callable[[object], "Verdict"],
    typed: str | None,
    step: str | None = None,
) -> "Verdict":
    """Sends the text that the user typed, converted to its field's type. Raises Refusal."""
    from handrail.api.messages import Refusal
    from handrail.api.typed_input import Expected, readings

    if typed is None:
        return send(None)
    requests = [] if step else target.client.get(target.task_id).requests
    named = (r.result_schema for r in requests if r.request_id == target.envelope["request_id"])
    if (schema := next(named, None)) is not None:
        try:
            value = Expected(schema).read(typed)
        except ValueError as error:
            raise Refusal("invalid", str(error)) from None
        return send(value)
    # No open request gives the field's schema, for example because the task has not reached the
    # step yet. So each value that the text could stand for is sent in turn, until the intervention
    # service does not refuse one as invalid.
    for value in readings(typed):
        # Parsed JSON is tried before the raw text. If an object or a list is refused, stop: the
        # step might accept the raw text as a string, and then ignore that string.
        if (verdict := send(value)).reason != "invalid" or isinstance(value, dict | list):
            break
    return verdict


def _intervene(
    send: Callable[["Target"], "Verdict"],
    done: _Done,
    task_id: str,
    request: str | None,
    as_json: bool,
    comment: str | None = None,
    person: str | None = None,
    **connection: Any,
) -> None:
    """Sends one intervention, and prints the verdict's detail, or `done` if it has none.

    Raises CommandError if the intervention is refused.
    """
    from handrail.api.messages import Refusal
    from handrail.cli.render.screen import GOOD, Screen
    from handrail.cli.render.text import CommandError, echo_json
    from handrail.cli.target import Target

    screen = Screen(stderr=as_json)
    with connect(**connection) as client:
        try:
            target = Target(client, screen, task_id, request, comment, person)
            verdict = send(target)
        except Refusal as refusal:
            verdict = refusal.verdict()
    if as_json:
        echo_json(verdict.model_dump(mode="json"))
    if not verdict:
        raise CommandError(f"refused ({verdict.reason}): {verdict.detail}")
    screen.say(verdict.detail or (done if isinstance(done, str) else done(target)), GOOD)


COMMANDS = (approve, reject, escalate, modify, override, abort, settle, answer)
