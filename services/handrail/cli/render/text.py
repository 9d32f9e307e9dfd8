"""Escapes text so that it cannot control a terminal, and parses JSON in arguments."""

import json
import unicodedata

import click

# These Unicode categories are control characters, invisible formatting such as a change of
# direction, line and paragraph separators, and surrogates.
_UNSAFE_CATEGORIES = ("Cc", "Cf", "Zl", "Zp", "Cs")
_ALLOWED_CHARACTERS = "\n\u200c\u200d"  # Some scripts and emoji need the joiners.


def printable(text: str) -> str:
    """Replaces unsafe characters with JSON escapes, so JSON text keeps its meaning."""
    return "".join(
        json.dumps(char)[1:-1]
        if unicodedata.category(char) in _UNSAFE_CATEGORIES and char not in _ALLOWED_CHARACTERS
        else char
        for char in text
    )


def spelled(value: object) -> str:
    """Returns the value as printable JSON on one line, so that `"123"` and `123` look different."""
    return printable(json.dumps(value, ensure_ascii=False))


def plain(value: object) -> str:
    """Returns a string unchanged, and any other value as JSON."""
    return value if isinstance(value, str) else spelled(value)


def echo_json(value: object) -> None:
    click.echo(spelled(value))


def json_or_text(argument: str) -> object:
    """Parses an argument as JSON, or returns it unchanged if it is not JSON."""
    from handrail.util.json import parse

    try:
        return parse(argument)
    except ValueError:
        return argument


def json_object(argument: str, name: str, hint: str = "") -> dict[str, object]:
    """Parses the argument `name` as a JSON object. Raises click.BadParameter."""
    from handrail.util.json import parse_unambiguous

    try:
        value = parse_unambiguous(argument)
    except ValueError as error:
        raise click.BadParameter(f"it is not JSON ({error}){hint}", param_hint=name) from None
    if not isinstance(value, dict):
        raise click.BadParameter("it must be a JSON object", param_hint=name)
    return value


class CommandError(click.ClickException):
    """Ends a command with a message and exit code 1."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))
