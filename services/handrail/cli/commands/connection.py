"""Connects the task, intervention and operator commands to a fleet."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from handrail.cli.commands.options import combine, json_option
from handrail.cli.render.text import CommandError

if TYPE_CHECKING:
    from handrail.client import Client

# Gives a command `as_json` and the keyword arguments of `connect`. These options have no `envvar`,
# because `Client` reads the environment itself.
client_options = combine(
    json_option,
    click.option(
        "--url", metavar="URL", help="Intake's URL. [default: $HANDRAIL_URL, or `handrail dev`'s]"
    ),
    click.option(
        "--key", metavar="KEY", help="Your key. [default: $HANDRAIL_API_KEY, or `handrail dev`'s]"
    ),
    click.option(
        "--intervention-url",
        metavar="URL",
        help="The intervention service's URL. "
        "[default: $HANDRAIL_INTERVENTION_URL, or `handrail dev`'s, or --url]",
    ),
)


def require_task_id(task_id: str) -> str:
    """Refuses an id that is empty or only dots, because a URL's path cannot carry it."""
    if not task_id.strip("."):
        raise click.BadParameter(f"{task_id!r} is not a task's id", param_hint="ID")
    return task_id


task_argument = click.argument(
    "task_id", metavar="ID", callback=lambda _context, _argument, value: require_task_id(value)
)


@contextmanager
def connect(url: str | None, key: str | None, intervention_url: str | None) -> Iterator["Client"]:
    """Yields a client, and turns the errors that it raises into one-line command errors."""
    from httpx import InvalidURL
    from pydantic import ValidationError
    from pydantic_core import PydanticSerializationError

    from handrail.client import Client, HandrailError

    try:
        with Client(url, key, intervention_url=intervention_url) as client:
            yield client
    except HandrailError as error:
        raise CommandError(error.detail) from None
    except InvalidURL as error:
        raise CommandError(f"the URL is not valid: {error}") from None
    except (UnicodeError, PydanticSerializationError):
        raise CommandError("a key must be ASCII, and all other text UTF-8") from None
    except ValidationError:
        raise CommandError("the server's answer is not Handrail's; is the URL right?") from None
