"""Records which state fields depend on which of people's changes."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

Kind = Literal[
    "input",  # An answer from the person that the task is for.
    "answer",  # An answer from anyone else.
    "intervention",
    "made_up",  # A person's stand-in for a result, in a field that nobody may modify.
    "stale",  # The field was computed from a value that anyone, even an approver, has replaced.
]


@dataclass(frozen=True)
class Cause:
    """A reason why a field may hold something that the approvers did not agree to."""

    kind: Kind
    field: str | None  # The field that the person set or left stale, if there is one.
    is_legible: bool = False  # An approval's text shows all of it.
    was_approved_value: bool = False  # It has reached a field that the approvers are shown.


@dataclass
class Causes:
    """A shallow copy is independent, because no method changes a container in place."""

    approved: frozenset[str]
    by_field: dict[str, frozenset[Cause]]
    # The fields that a visit read, and those that it set.
    links: frozenset[tuple[frozenset[str], frozenset[str]]] = frozenset()

    def of(self, fields: Iterable[str]) -> set[Cause]:
        return {cause for name in fields for cause in self.by_field.get(name, ())}

    def put(self, name: str, causes: Iterable[Cause]) -> None:
        if name in self.approved:
            causes = (replace(cause, was_approved_value=True) for cause in causes)
        self.by_field = self.by_field | {name: frozenset(causes)}

    def add(self, name: str, causes: set[Cause]) -> None:
        self.put(name, self.of([name]) | causes)

    def link(self, read: Iterable[str], written: Iterable[str]) -> None:
        self.links |= {(frozenset(read), frozenset(written))}

    def outdate(self, fields: Iterable[str]) -> None:
        for name in fields:
            self.add(name, {Cause("stale", name)})

    def forget_input(self, fields: Iterable[str]) -> None:
        """Treat the answers behind these fields like the task's own input from now on."""
        answers = {cause for cause in self.of(fields) if cause.kind == "input"}
        self.by_field = {name: found - answers for name, found in self.by_field.items()}

    def forget_seen(self, shown: set[str]) -> None:
        """Keep only what an approval that showed these fields did not put before its approvers."""
        self.by_field = {
            name: frozenset(
                # An answer that was too long to show now counts only where it became an amount.
                Cause("input", None) if cause.kind == "input" else cause
                for cause in causes
                if not (cause.is_legible or cause.field in shown)
            )
            for name, causes in self.by_field.items()
            if name not in shown
        }

    def computed_from(self, sources: set[str]) -> set[str]:
        found = set(sources)
        for _ in self.links if sources else ():
            found.update(*(written for read, written in self.links if read & found))
        return found - sources

    def related(self, fields: Iterable[str]) -> set[str]:
        """Return the fields, their sources, and whatever is computed from either."""
        found = set(fields)
        for _ in self.links:
            found.update(*(read | written for read, written in self.links if written & found))
        return found | self.computed_from(found)
