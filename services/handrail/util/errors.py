"""Builds the parts of error messages that tell a user what to correct."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches

from pydantic import ValidationError

from handrail.util.text import shorten


class IncompatibleLibrary(RuntimeError):
    """The installed version of a library lacks an internal that Handrail relies on."""

    def __init__(self, library: str, version: str, problem: str) -> None:
        super().__init__(
            f"Handrail cannot run with {library} {version}: {problem}. "
            f"Install the version of {library} that constraints.txt in Handrail's repository names."
        )


def misspelt(words: Iterable[str], known: Collection[str]) -> str | None:
    """Returns an error message for the first word that looks like a typo of a known name.

    Use it where unknown names are allowed: a word that resembles no known name gives no error.
    """
    for word in words:
        if word not in known and (matches := get_close_matches(word, known, n=1, cutoff=0.75)):
            return f"{word!r} is unknown; did you mean {matches[0]!r}?"
    return None


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns a hint for an error about an unknown name: the closest choice, or all the choices."""
    known = sorted(choices)
    if matches := get_close_matches(word[:200], known, n=1):
        return f"did you mean {matches[0]!r}?"
    return shorten("the choices are " + ", ".join(known)) if known else "there are none"


def describe_errors(error: ValidationError) -> list[str]:
    """Returns one line per problem. A line names the field but not its possibly secret value."""
    lines = []
    for problem in error.errors(include_url=False, include_input=False):
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "sequence_str":
            message = "must be a list, such as [one, two]"
        path = ".".join(shorten(str(part), 80) for part in problem["loc"])
        lines.append(f"{path}: {message}" if path else message)
    return lines
