"""Formats a journal as a few plain lines, which show why a test failed."""

from collections.abc import Sequence
from datetime import timedelta

from handrail.api.describe import Description, describe_journal
from handrail.core.model import events as ev
from handrail.util.json import encode
from handrail.util.text import shorten


def tell(journal: Sequence[ev.AnyEvent]) -> str:
    """Returns the journal as text: what each event means, and each jump of the clock."""
    lines: list[tuple[str, str]] = []
    previous_at = journal[0].at
    for event, description in zip(journal, describe_journal(journal), strict=True):
        if seconds := round((event.at - previous_at) / 1000):
            lines.append(("clock", f"{timedelta(seconds=seconds)} later"))
        previous_at = event.at
        # A planned call is left out, because each attempt is shown with its arguments.
        if description and description.kind != "next":
            lines += ((part.kind, _line(part)) for part in (description, *description.details))
    return "\n".join(f"{label:8} {text}" for label, text in lines)


def _line(description: Description) -> str:
    """Returns the description as one line, with unprintable characters escaped."""
    line = description.as_line(lambda data: shorten(encode(data).decode()))
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
