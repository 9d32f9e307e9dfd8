"""Everything that the commands draw. Strings are never read as markup."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.prompt import Confirm, Prompt
from rich.text import Text

from handrail.cli.render.text import printable

GOOD, BAD, PERSON, MODEL, WORK, QUIET = "green", "red", "yellow", "magenta", "cyan", "dim"

_LABEL_WIDTH = 9
_CLOCK_WIDTH = len("00:00:00  ")


class Row(NamedTuple):
    label: str
    text: str
    colour: str = ""
    style: str = ""  # Of the text.


class Screen:
    """Wraps lines on a terminal only, so that a pipe gets them whole."""

    def __init__(self, *, stderr: bool = False) -> None:
        self._console = Console(stderr=stderr, soft_wrap=True)

    def say(self, text: str = "", style: str = "") -> None:
        self._hang(Text(), text, style)

    def heading(self, title: str) -> None:
        self.say()
        self._console.rule(Text(printable(title), "bold"), align="left", style=QUIET)

    def rows(self, rows: Iterable[Row], at: datetime | None = None) -> None:
        """With `at`, as entries of a timeline."""
        clock = f"{at.astimezone():%T}".ljust(_CLOCK_WIDTH) if at else ""
        for row in rows:
            label = printable(row.label).ljust(_LABEL_WIDTH) + " "
            margin = Text.assemble((clock, QUIET), (label, f"bold {row.colour}"))
            self._hang(margin, row.text, row.style)
            clock = " " * len(clock)

    def table(self, header: Sequence[str], rows: Iterable[tuple[Sequence[str], str]]) -> None:
        """Each row comes with its style. No cell is cut, because ids get copied."""
        styled = [(header, "bold"), *rows]
        lines = [[printable(cell).replace("\n", " ") for cell in cells] for cells, _ in styled]
        widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
        for cells, (_, style) in zip(lines, styled, strict=True):
            self._console.print(Text("  ".join(map(set_cell_size, cells, widths)).rstrip(), style))

    def busy(self, doing: str) -> AbstractContextManager[object]:
        return self._console.status(Text(doing, QUIET), spinner_style=QUIET)

    def confirm(self, question: str, default: bool) -> bool:
        prompt = Text(printable(question), f"bold {PERSON}")
        return Confirm.ask(prompt, console=self._console, default=default, case_sensitive=False)

    def pick(self, question: str, choices: list[str]) -> str:
        """The first choice is the default."""
        prompt = Text(question, "bold")
        return Prompt.ask(prompt, console=self._console, choices=choices, default=choices[0])

    def _hang(self, margin: Text, text: str, style: str) -> None:
        """Further lines are indented, so that no text can pass for a row of its own."""
        console, body = self._console, Text(printable(text), style)
        room = max(console.width - len(margin), 20)
        for line in (
            body.wrap(console, room) if console.is_terminal else body.split(allow_blank=True)
        ):
            line.rstrip()
            console.print(margin + line)
            margin = Text(" " * len(margin))
