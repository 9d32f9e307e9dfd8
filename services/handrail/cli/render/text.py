"""Text from users, tools and models stays text: none of it can steer a terminal."""

import json
import unicodedata

import click

# Controls, invisible formatting such as a change of direction, line separators and surrogates.
_UNSAFE = ("Cc", "Cf", "Zl", "Zp", "Cs")
_HARMLESS = "\n\u200c\u200d"  # Some scripts and emoji need the joiners.


def printable(text: str) -> str:
    """Unsafe characters are spelled as JSON spells them, so JSON stays valid and equal."""
    return "".join(
        json.dumps(char)[1:-1]
        if unicodedata.category(char) in _UNSAFE and char not in _HARMLESS
        else char
        for char in text
    )


def spelled(value: object) -> str:
    """JSON on one line, in which `"123"` and `123` look different."""
    return printable(json.dumps(value, ensure_ascii=False))


def plain(value: object) -> str:
    return value if isinstance(value, str) else spelled(value)


def echo_json(value: object) -> None:
    click.echo(spelled(value))


def json_or_text(given: str) -> object:
    from handrail.util.json import parse

    try:
        return parse(given)
    except ValueError:
        return given


def json_object(given: str, name: str, hint: str = "") -> dict[str, object]:
    from handrail.util.json import parse_unambiguous

    try:
        value = parse_unambiguous(given)
    except ValueError as error:
        raise click.BadParameter(f"it is not JSON ({error}){hint}", param_hint=name) from None
    if not isinstance(value, dict):
        raise click.BadParameter("it must be a JSON object", param_hint=name)
    return value


class CommandError(click.ClickException):
    """Ends a command with a message and exit code 1."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))
