"""Prints a task's journal, for `show`, `watch` and `demo`."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import msgspec

from handrail.api.describe import Description, describe
from handrail.cli.render.screen import BAD, GOOD, MODEL, PERSON, QUIET, WORK, Row, Screen
from handrail.cli.render.text import spelled
from handrail.core.fold import apply, replay
from handrail.core.model import events as ev
from handrail.core.model.state import TaskState
from handrail.util.json import JsonObject
from handrail.util.text import shorten
from handrail.util.time import to_datetime

_COLOURS = {"model": MODEL, "tool": WORK, "undo": WORK, "person": PERSON, "good": GOOD, "bad": BAD}
_TEXT_STYLES = {"answer": "bold", "waiting": "bold", "result": QUIET, "success": GOOD}


def parse_event(entry: JsonObject) -> ev.AnyEvent:
    """Parses an event from the API, dropping its `seq` number.

    Raises msgspec.ValidationError if the event is in the format of a newer release.
    """
    stored = {name: value for name, value in entry.items() if name != "seq"}
    event: ev.AnyEvent = msgspec.convert(stored, ev.AnyEvent)
    return event


class Narrator:
    """Prints one task's events, which it must be given in order from the first.

    It leaves out the events whose `Description.kind` is in `omit`, and the line that announces the
    first attempt at each read.
    """

    def __init__(self, screen: Screen, omit: Collection[str] = ()) -> None:
        self._screen = screen
        self._hidden_kinds = {"read", *omit}
        self._task: TaskState | None = None
        self.told = 0  # How many events it has been given.

    def tell(self, entry: JsonObject) -> None:
        """Prints the next event. An event from a newer release is printed as JSON."""
        self.told += 1
        try:
            event = parse_event(entry)
        except msgspec.ValidationError:
            self._screen.rows([Row("event", spelled(entry))], to_datetime(entry.get("at", 0)))
            return
        self._task = apply(self._task, event) if self._task else replay([event])
        description = describe(event, self._task)
        if description and description.kind not in self._hidden_kinds:
            self._screen.rows(_rows(description), to_datetime(event.at))


def _rows(description: Description) -> Iterator[Row]:
    kind, fields = description.kind, description.result
    if description.sources:
        description = replace(description, result=None)  # Each field gets its own row instead.
    line = description.as_line(spelled)
    yield Row(kind, line, _COLOURS.get(description.tone, ""), _TEXT_STYLES.get(kind, ""))
    for name, source in description.sources.items():
        yield Row("", f"{name} = {shorten(spelled(fields[name]))}  ({source})", style=QUIET)
    for detail in description.details:
        yield from _rows(detail)
