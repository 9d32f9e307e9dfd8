"""Holds the taint of each state field, and which fields were computed from which."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

TaintKind = Literal[
    "requester_answer",  # An answer from the requester, or from a sender that is not an operator.
    "operator_answer",  # An answer from any other operator.
    "intervention",  # A `modify`, a skip, or a person's result that is not a "typed_result".
    "typed_result",  # A result that a person supplied for a field that is not `modifiable`.
    "stale",  # The field rests on a value that someone, even an approver, has since replaced.
]
INTERVENTION_KINDS: tuple[TaintKind, ...] = ("intervention", "typed_result")


@dataclass(frozen=True)
class Taint:
    """Gives one reason why a field may hold a value that the approvers did not agree to."""

    kind: TaintKind
    origin: str | None  # The field that the person set or made stale, if there is one.
    is_shown_in_full: bool = False  # An approval request's text would show the whole change.
    reached_approved_field: bool = False  # The taint has passed through an approved field.


class DataFlow(NamedTuple):
    """Records the fields that one visit read, and the fields that it set."""

    read: frozenset[str]
    written: frozenset[str]


@dataclass
class TaintMap:
    """Maps state fields to their taints, for one approval step.

    No method changes a container in place, so a shallow copy is independent of its original.
    """

    approved_fields: frozenset[str]
    by_field: dict[str, frozenset[Taint]]
    data_flows: frozenset[DataFlow] = frozenset()

    def of(self, fields: Iterable[str]) -> set[Taint]:
        """Returns all the taints of these fields."""
        return {taint for name in fields for taint in self.by_field.get(name, ())}

    def put(self, name: str, taints: Iterable[Taint]) -> None:
        """Replaces the taints of a field."""
        if name in self.approved_fields:
            taints = (replace(taint, reached_approved_field=True) for taint in taints)
        self.by_field = self.by_field | {name: frozenset(taints)}

    def add(self, name: str, taints: set[Taint]) -> None:
        """Adds to the taints that a field already has."""
        self.put(name, self.of([name]) | taints)

    def mark_stale(self, fields: Iterable[str]) -> None:
        for name in fields:
            self.add(name, {Taint("stale", name)})

    def clear_requester_answers(self, fields: Iterable[str]) -> None:
        """Finds the `requester_answer` taints on these fields, and clears them from every field."""
        answers = {taint for taint in self.of(fields) if taint.kind == "requester_answer"}
        self.by_field = {name: taints - answers for name, taints in self.by_field.items()}

    def clear_shown(self, shown_fields: set[str]) -> None:
        """Clears the taints that the approvers saw in a request that showed these fields.

        They saw the fields themselves, and each change that the request's text gave in full.
        """
        # If a requester's answer was too long to show in full, its taint is kept, but with `origin`
        # and `reached_approved_field` reset. So `answer_replaced_covered_field` in `bypass_rules`
        # no longer matches it, while `answer_became_new_amount` still can.
        long_answer = Taint("requester_answer", None)
        self.by_field = {
            name: frozenset(
                long_answer if taint.kind == "requester_answer" else taint
                for taint in taints
                if not (taint.is_shown_in_full or taint.origin in shown_fields)
            )
            for name, taints in self.by_field.items()
            if name not in shown_fields
        }

    def add_data_flow(self, read: Iterable[str], written: Iterable[str]) -> None:
        self.data_flows |= {DataFlow(frozenset(read), frozenset(written))}

    def computed_from(self, sources: set[str]) -> set[str]:
        """Returns the other fields that were computed from these, directly or indirectly."""
        if not sources:
            return set()
        found = set(sources)
        for _ in self.data_flows:  # No chain is longer than the number of data flows.
            found.update(*(written for read, written in self.data_flows if read & found))
        return found - sources

    def related_to(self, fields: Iterable[str]) -> set[str]:
        """Returns the fields, those they were computed from, and all that derive from either."""
        found = set(fields)
        for _ in self.data_flows:
            found.update(*(read | written for read, written in self.data_flows if written & found))
        return found | self.computed_from(found)
