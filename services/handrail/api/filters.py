"""Which of a tenant's tasks are meant."""

from collections.abc import Iterable, Mapping
from typing import Self

from pydantic import Field

from handrail.api.lenient_input import Timestamp
from handrail.api.messages import Incoming, Refusal
from handrail.api.responses import Status

FILTER_PARAMETERS = ("status", "agent", "label", "since", "until", "needs_person")


class TaskFilter(Incoming, frozen=True, extra="forbid"):
    """A task must meet every condition that is given."""

    status: Status | None = None
    agent: str | None = None
    labels: dict[str, str] = Field(default={})
    since: Timestamp = None
    """Accepted at this time or later."""
    until: Timestamp = None
    """Accepted before this time."""
    needs_person: bool = False
    """Only tasks with an open request."""

    @classmethod
    def from_query(cls, query: Iterable[tuple[str, str]]) -> Self:
        """Each label is a parameter `label=key=value`. Raises Refusal."""
        given: dict[str, object] = {}
        labels: dict[str, str] = {}
        for name, value in query:
            if value and name == "label":
                key, equals, text = value.partition("=")
                if not equals or labels.setdefault(key, text) != text:
                    raise Refusal("invalid", "label: write key=value, once for each key")
            elif value and name in FILTER_PARAMETERS:
                given[name] = value
        return cls.from_object({"labels": labels} | given)


def tags(agent: str | None, labels: Mapping[str, str]) -> list[str]:
    """The names under which a task is found, besides its status."""
    named = [f"agent={agent}"] if agent else []
    return named + [f"label={key}={value}" for key, value in labels.items()]
