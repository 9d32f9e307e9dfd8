"""Defines the filter that selects tasks for lists, exports and bulk commands."""

from collections.abc import Iterable, Mapping
from typing import Self

from pydantic import Field

from handrail.api.lenient_input import Timestamp
from handrail.api.messages import Incoming, Refusal
from handrail.api.responses import Status

FILTER_PARAMETERS = ("status", "agent", "label", "since", "until", "needs_person")


class TaskFilter(Incoming, frozen=True, extra="forbid"):
    """Selects the tasks that meet every condition that is given."""

    status: Status | None = None
    agent: str | None = None
    labels: dict[str, str] = Field(default={})
    since: Timestamp = None
    """Only tasks that were accepted at this time or later."""
    until: Timestamp = None
    """Only tasks that were accepted before this time."""
    needs_person: bool = False
    """Only tasks with an open request."""

    @classmethod
    def from_query(cls, query: Iterable[tuple[str, str]]) -> Self:
        """Parses a URL's query, in which each label is `label=key=value`. Raises Refusal."""
        conditions: dict[str, object] = {}
        labels: dict[str, str] = {}
        for name, value in query:
            if value and name == "label":
                key, equals, text = value.partition("=")
                if not equals or labels.setdefault(key, text) != text:
                    raise Refusal("invalid", "label: write key=value, once for each key")
            elif value and name in FILTER_PARAMETERS:
                conditions[name] = value
        return cls.from_object({"labels": labels} | conditions)


def tags(agent: str | None, labels: Mapping[str, str]) -> list[str]:
    """Returns the search tags for an agent and labels.

    A task is indexed under its tags once, when it is accepted. The agent's tag must come first,
    because `store/lua/lib/memory_forecast.lua` takes the first tag to be the agent's.
    """
    agent_tags = [f"agent={agent}"] if agent else []
    return agent_tags + [f"label={key}={value}" for key, value in labels.items()]
