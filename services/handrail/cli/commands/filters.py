"""The flags that choose tasks."""

import functools
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

import click

from handrail.cli.commands.options import together

if TYPE_CHECKING:
    from handrail.api.filters import TaskFilter

_STATUSES = ("queued", "running", "waiting", "undoing", "succeeded", "failed", "aborted")
_FLAGS = ("status", "agent", "labels", "since", "until", "needs_person")


def _labels(_: click.Context, __: click.Parameter, given: Sequence[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for label in given:
        key, equals, value = label.partition("=")
        if not (key and equals) or labels.setdefault(key, value) != value:
            raise click.BadParameter(f"{label!r}: write KEY=VALUE, once for each key")
    return labels


def _moment(_: click.Context, __: click.Parameter, given: str | None) -> datetime | None:
    if given is None:
        return None
    from handrail.sdk.fields import millis

    try:
        if given[-1:].islower() and not given.endswith("z"):
            return datetime.now(UTC) - timedelta(milliseconds=millis(given))
        return datetime.fromisoformat(given.upper()).astimezone()  # Local, as times are shown.
    except (ValueError, OverflowError):
        hint = "is neither an age such as 2h nor a time such as 2027-01-02T10:00"
        raise click.BadParameter(f"{given!r} {hint}") from None


def not_empty(_: click.Context, __: click.Parameter, given: str | None) -> str | None:
    if given == "":  # As from a shell variable that is not set.
        raise click.BadParameter("must not be empty")
    return given


def label_option(about: str) -> Callable[[Any], Any]:
    return click.option(
        "--label", "labels", multiple=True, metavar="KEY=VALUE", callback=_labels, help=about
    )


def search_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives `wanted`, a TaskFilter."""

    @together(
        click.option("--status", type=click.Choice(_STATUSES), metavar="S", help="Such as failed."),
        click.option("--agent", callback=not_empty, help="An agent's or a workflow's name."),
        label_option("Only tasks with this label. May be repeated."),
        click.option("--since", metavar="WHEN", callback=_moment, help="A time, or an age: 2h."),
        click.option("--until", metavar="WHEN", callback=_moment, help="Accepted before this."),
        click.option("--needs-person", is_flag=True, help="Only tasks with an open request."),
    )
    @functools.wraps(command)
    def searching(**given: Any) -> None:
        from handrail.api.filters import TaskFilter

        command(wanted=TaskFilter(**{name: given.pop(name) for name in _FLAGS}), **given)

    return searching


def is_given(wanted: "TaskFilter") -> bool:
    return bool(wanted.model_dump(exclude_defaults=True))
