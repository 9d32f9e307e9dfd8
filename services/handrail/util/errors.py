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
            f"Install the version of {library} that Handrail's constraints.txt names."
        )


def misspelt(words: Iterable[str], known: Collection[str]) -> str | None:
    """For names that may rightly be unknown: a complaint about one that is nearly a known one."""
    for word in words:
        if word not in known and (near := get_close_matches(word, known, n=1, cutoff=0.75)):
            return f"{word!r} is unknown; did you mean {near[0]!r}?"
    return None


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of an error message about an unknown name."""
    known = sorted(choices)
    if near := get_close_matches(word[:200], known, n=1):
        return f"did you mean {near[0]!r}?"
    return shorten("the choices are " + ", ".join(known)) if known else "there are none"


def describe_errors(error: ValidationError) -> list[str]:
    """One line per fault, naming its field and never its value, which may be a secret."""
    lines = []
    for fault in error.errors(include_url=False, include_input=False):
        message = fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "sequence_str":
            message = "must be a list, such as [one, two]"
        path = ".".join(shorten(str(part), 80) for part in fault["loc"])
        lines.append(f"{path}: {message}" if path else message)
    return lines
