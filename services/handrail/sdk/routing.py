"""Defines `Next` and `End`, with which a workflow's step says where the task goes next."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from pydantic_core import to_json

from handrail.core.model import flow
from handrail.util.json import Json, parse


@dataclass(frozen=True)
class Next:
    """Chooses the next step, as in `Next("pay", why="good credit").set(approved=True)`."""

    step: str | None = None
    _: KW_ONLY
    why: str | None = None
    updates: dict[str, Any] = field(default_factory=dict)

    def set(self, /, **updates: object) -> "Next":
        """Returns a copy that also sets these state fields."""
        return replace(self, updates=self.updates | updates)

    def compile(self) -> flow.Next:
        step, updates, why = as_json([self.step, self.updates, self.why])
        return flow.Next(step and str(step), updates, why and str(why))


@dataclass(frozen=True)
class End:
    """Ends a workflow as `succeeded`, with a business outcome and these state fields as output."""

    outcome: str
    _: KW_ONLY
    output: Sequence[str] = ()
    undo: bool = False

    def compile(self) -> flow.End:
        return flow.End(self.outcome, tuple(self.output), self.undo)


def as_json(value: object) -> Json:
    """Returns a value as it will be read back from the journal.

    Raises ValueError if the value cannot be stored as JSON.
    """
    return parse(to_json(value, inf_nan_mode="null"))
