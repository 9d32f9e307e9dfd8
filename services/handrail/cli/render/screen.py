"""Draws rows, tables and prompts on the terminal. Strings are never read as markup."""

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
    """Holds one line of output: a label in the margin, and text beside it."""

    label: str
    text: str
    colour: str = ""  # The label's colour.
    style: str = ""  # The text's style.


class Screen:
    """Prints a command's output. Long lines are wrapped on a terminal, but not in a pipe."""

    def __init__(self, *, stderr: bool = False) -> None:
        self._console = Console(stderr=stderr, soft_wrap=True)

    def say(self, text: str = "", style: str = "") -> None:
        self._print_indented(Text(), text, style)

    def heading(self, title: str) -> None:
        self.say()
        self._console.rule(Text(printable(title), "bold"), align="left", style=QUIET)

    def rows(self, rows: Iterable[Row], at: datetime | None = None) -> None:
        """Prints rows. If `at` is given, the first row begins with that time of day."""
        clock = f"{at.astimezone():%T}".ljust(_CLOCK_WIDTH) if at else ""
        for row in rows:
            label = printable(row.label).ljust(_LABEL_WIDTH) + " "
            margin = Text.assemble((clock, QUIET), (label, f"bold {row.colour}"))
            self._print_indented(margin, row.text, row.style)
            clock = " " * len(clock)

    def table(self, header: Sequence[str], rows: Iterable[tuple[Sequence[str], str]]) -> None:
        """Prints a table of `(cells, style)` rows. No cell is cut, because people copy ids."""
        styled = [(header, "bold"), *rows]
        lines = [[printable(cell).replace("\n", " ") for cell in cells] for cells, _ in styled]
        widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
        for cells, (_, style) in zip(lines, styled, strict=True):
            self._console.print(Text("  ".join(map(set_cell_size, cells, widths)).rstrip(), style))

    def busy(self, activity: str) -> AbstractContextManager[object]:
        """Returns a context manager that shows a spinner."""
        return self._console.status(Text(activity, QUIET), spinner_style=QUIET)

    def confirm(self, question: str, default: bool) -> bool:
        prompt = Text(printable(question), f"bold {PERSON}")
        return Confirm.ask(prompt, console=self._console, default=default, case_sensitive=False)

    def pick(self, question: str, choices: list[str]) -> str:
        """Asks the user to pick a choice. The first choice is the default."""
        prompt = Text(question, "bold")
        return Prompt.ask(prompt, console=self._console, choices=choices, default=choices[0])

    def _print_indented(self, margin: Text, text: str, style: str) -> None:
        """Prints text after a margin. Further lines are indented, so none can pass for a row."""
        console = self._console
        body = Text(printable(text), style)
        width = max(console.width - len(margin), 20)
        lines = body.wrap(console, width) if console.is_terminal else body.split(allow_blank=True)
        for line in lines:
            line.rstrip()
            console.print(margin + line)
            margin = Text(" " * len(margin))
