"""The flags that filter tasks."""

import functools
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

import click

from handrail.cli.commands.options import combine

if TYPE_CHECKING:
    from handrail.api.filters import TaskFilter

_STATUSES = ("queued", "running", "waiting", "undoing", "succeeded", "failed", "aborted")
_FLAGS = ("status", "agent", "labels", "since", "until", "needs_person")


def _parse_labels(_: click.Context, __: click.Parameter, given: Sequence[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for label in given:
        key, equals, value = label.partition("=")
        if not (key and equals) or labels.setdefault(key, value) != value:
            raise click.BadParameter(f"{label!r}: write KEY=VALUE, once for each key")
    return labels


def _parse_time(_: click.Context, __: click.Parameter, given: str | None) -> datetime | None:
    """Parses an age such as `2h`, or an ISO time. A time without a zone is in local time."""
    if given is None:
        return None
    from handrail.sdk.fields import millis

    try:
        if given[-1:].islower() and not given.endswith("z"):
            return datetime.now(UTC) - timedelta(milliseconds=millis(given))
        return datetime.fromisoformat(given.upper()).astimezone()
    except (ValueError, OverflowError):
        hint = "is neither an age such as 2h nor a time such as 2027-01-02T10:00"
        raise click.BadParameter(f"{given!r} {hint}") from None


def not_empty(_: click.Context, __: click.Parameter, given: str | None) -> str | None:
    if given == "":  # An unset shell variable would otherwise be taken for an omitted flag.
        raise click.BadParameter("must not be empty")
    return given


def label_option(help_text: str) -> Callable[[Any], Any]:
    return click.option(
        "--label",
        "labels",
        multiple=True,
        metavar="KEY=VALUE",
        callback=_parse_labels,
        help=help_text,
    )


def filter_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the filter flags to a command, and passes them as one argument, `task_filter`."""

    @combine(
        click.option(
            "--status", type=click.Choice(_STATUSES), metavar="S", help="A status, such as failed."
        ),
        click.option("--agent", callback=not_empty, help="An agent's or a workflow's name."),
        label_option("Only tasks with this label. May be repeated."),
        click.option(
            "--since",
            metavar="WHEN",
            callback=_parse_time,
            help="Only tasks accepted since then. WHEN is a time, or an age such as 2h.",
        ),
        click.option(
            "--until", metavar="WHEN", callback=_parse_time, help="Only tasks accepted before then."
        ),
        click.option("--needs-person", is_flag=True, help="Only tasks with an open request."),
    )
    @functools.wraps(command)
    def with_filter(**given: Any) -> None:
        from handrail.api.filters import TaskFilter

        command(task_filter=TaskFilter(**{name: given.pop(name) for name in _FLAGS}), **given)

    return with_filter


def is_given(task_filter: "TaskFilter") -> bool:
    """Says whether any filter flag was given."""
    return bool(task_filter.model_dump(exclude_defaults=True))
