"""Previews a command on many tasks, asks for consent, and applies it to the previewed tasks."""

import sys
from collections.abc import Callable, Sequence

import click

from handrail.api.admin import BATCH, Outcome, Outcomes
from handrail.api.filters import TaskFilter
from handrail.cli.commands.filters import is_given
from handrail.cli.render.screen import BAD, GOOD, QUIET, Screen
from handrail.cli.render.text import CommandError, echo_json

# These refusals mean that the task is already as the command would leave it. They do not count as
# failures, so that a command can be repeated.
_ALREADY_DONE = ("forked", "finished", "stopping")


def run(
    verb: str,
    send: Callable[..., Outcomes],
    ids: Sequence[str],
    task_filter: TaskFilter,
    yes: bool,
    as_json: bool,
) -> None:
    """Runs a bulk command on the tasks in `ids`, or on those that match `task_filter`.

    `send` is the client's method for the command. It is called once for each batch of tasks.
    """
    if bool(ids) == is_given(task_filter):
        raise click.UsageError("name tasks either by their ids or by a filter such as --status")
    ids = list(dict.fromkeys(ids))
    outcomes = _by_ids(send, ids, confirm=False) if ids else _by_filter(send, task_filter)
    if chosen := [outcome.id for outcome in outcomes if outcome.applied]:
        if not yes:
            _table(Screen(stderr=True), outcomes, f"would {verb}")
            question = f"{verb.capitalize()} {len(chosen)} of {len(outcomes)}?"
            require_consent(question, as_json and Outcomes(confirmed=False, outcomes=outcomes))
        done = {outcome.id: outcome for outcome in _by_ids(send, chosen, confirm=True)}
        outcomes = [done.get(outcome.id, outcome) for outcome in outcomes]
    report(Outcomes(confirmed=True, outcomes=outcomes), as_json)


def require_consent(question: str, preview: Outcomes | bool = False) -> None:
    """Raises CommandError unless the user agrees at a terminal. Piped input is never consent.

    Without consent, `preview` is first printed as JSON, if there is one.
    """
    if sys.stdin.isatty() and click.confirm(question, err=True):
        return
    if isinstance(preview, Outcomes):
        echo_json(preview.model_dump(mode="json"))
    raise CommandError("nothing was changed; --yes goes ahead without asking")


def report(result: Outcomes, as_json: bool) -> None:
    """Prints the verdicts. Raises CommandError for any refusal that is not in `_ALREADY_DONE`."""
    if as_json:
        echo_json(result.model_dump(mode="json"))
    elif result.outcomes:
        _table(Screen(), result.outcomes, "done")
    else:
        click.echo("There are no such tasks.", err=True)
    if refused := sum(map(_is_refused, result.outcomes)):
        raise CommandError(f"{refused} of {len(result.outcomes)} refused")


def _by_ids(send: Callable[..., Outcomes], ids: Sequence[str], confirm: bool) -> list[Outcome]:
    batches = (ids[start : start + BATCH] for start in range(0, len(ids), BATCH))
    return [outcome for batch in batches for outcome in send(batch, confirm=confirm).outcomes]


def _by_filter(send: Callable[..., Outcomes], task_filter: TaskFilter) -> list[Outcome]:
    pages = [send(task_filter)]
    while pages[-1].next:
        pages.append(send(task_filter, cursor=pages[-1].next))
    return [outcome for page in pages for outcome in page.outcomes]


def _is_refused(outcome: Outcome) -> bool:
    return not outcome.applied and outcome.reason not in _ALREADY_DONE


def _table(screen: Screen, outcomes: Sequence[Outcome], applied: str) -> None:
    def row(outcome: Outcome) -> tuple[list[str], str]:
        detail = f"{outcome.fork} {outcome.detail}" if outcome.fork else outcome.detail or ""
        colour = GOOD if outcome.applied else BAD if _is_refused(outcome) else QUIET
        return [outcome.id, outcome.reason or applied, detail], colour

    screen.table(["ID", "VERDICT", ""], map(row, outcomes))
