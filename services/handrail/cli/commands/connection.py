"""How the task and intervention commands reach a fleet."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from handrail.cli.commands.options import json_option, together
from handrail.cli.render.text import CommandError

if TYPE_CHECKING:
    from handrail.client import Client

# Gives `as_json` and the keyword arguments of `connect`. The client reads the environment itself.
client_options = together(
    json_option,
    click.option("--url", metavar="URL", help="Intake. [default: $HANDRAIL_URL, or `dev`'s]"),
    click.option("--key", metavar="KEY", help="[default: $HANDRAIL_API_KEY, or `dev`'s]"),
    click.option(
        "--intervention-url",
        metavar="URL",
        help="[default: $HANDRAIL_INTERVENTION_URL, or `dev`'s, or --url]",
    ),
)


def _not_empty(_: click.Context, __: click.Parameter, task_id: str) -> str:
    if not task_id.strip("."):
        raise click.BadParameter(f"{task_id!r} is not a task's id")
    return task_id


task_argument = click.argument("task_id", metavar="ID", callback=_not_empty)


@contextmanager
def connect(url: str | None, key: str | None, intervention_url: str | None) -> Iterator["Client"]:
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
