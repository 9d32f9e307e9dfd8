"""A workflow: named steps over a typed state."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Generic, Self, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict

from handrail.core.model.state import Values
from handrail.sdk.agents import Agent, AgentUse
from handrail.sdk.approvals import Approval
from handrail.sdk.fields import Duration, millis, require_name
from handrail.sdk.pydantic_check import require_compatible_pydantic
from handrail.sdk.routing import End, Next
from handrail.sdk.state_schema import StateSchema
from handrail.sdk.tools import Tool, Use

_names_read: dict[int, set[str]] = {}  # By the id of each state that a rule is running on.


class State(BaseModel):
    """A workflow's data. Fields without a default are its input; callers cannot set the others."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False
    )

    if not TYPE_CHECKING:  # Or type checkers would take any name for a field.

        def __getattribute__(self, name):
            if (names := _names_read.get(id(self))) is not None:
                names.add(name)
            return super().__getattribute__(name)


class ReadTracker:
    """Notes which fields of one state are read inside it."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._names: set[str] = set()

    def __enter__(self) -> Self:
        _names_read[id(self._state)] = self._names
        return self

    def __exit__(self, *_: object) -> None:
        del _names_read[id(self._state)]

    @property
    def fields(self) -> tuple[str, ...] | None:
        """None if any may have been read, as by `model_dump` or `model_post_init`."""
        model = type(self._state)
        if model.__pydantic_post_init__ or "__dict__" in self._names:
            return None
        return tuple(sorted(self._names & model.model_fields.keys()))


@dataclass(frozen=True)
class Ask:
    """Puts a question, with `{field}` from the state, to a person."""

    question: str
    _: KW_ONLY
    expires_in: Duration = "24h"
    answerers: Sequence[str] = ()
    """Operators, groups, `requester` or `submitter`. By default those two and any operator."""
    fallback: Next | End | None = None

    def __post_init__(self) -> None:
        if isinstance(self.answerers, str):
            raise ValueError("answerers must be a list of names")

    def otherwise(self, fallback: Next | End) -> "Ask":
        """What the workflow does when nobody answers in time."""
        return replace(self, fallback=fallback)


@dataclass(frozen=True)
class Sleep:
    duration: Duration


S = TypeVar("S", bound=State)
ToolUse: TypeAlias = Tool | Use | str
Does: TypeAlias = ToolUse | Sequence[ToolUse] | Agent | AgentUse | Ask | Sleep | End


@dataclass(frozen=True)
class Step(Generic[S]):
    does: Does | Callable[[S], Next]
    to: tuple[str, ...] | None
    into: str | None
    args: Mapping[str, str]
    approval: Approval | None
    retries: int | None
    if_empty: str | None
    max_visits: int | None


class Workflow(Generic[S]):
    def __init__(
        self,
        name: str,
        state: type[S],
        *,
        version: int = 1,
        modifiable: Sequence[str] = (),
        one_at_a_time: str | None = None,
        merge_within: Duration | None = None,
    ) -> None:
        """
        Args:
            version: New tasks get the highest. Keep the older ones while tasks still use them.
            modifiable: The state fields that a person may change.
            one_at_a_time: A business key such as `{order_id}`; tasks that share it take turns.
            merge_within: Identical submissions this close together are one task.
        """
        if version < 1:
            raise ValueError("a workflow's version starts at 1")
        if not issubclass(state, State):
            raise TypeError(f"{state.__name__} must be a subclass of handrail.State")
        self.name, self.state, self.version = require_name(name), state, version
        self.modifiable, self.one_at_a_time = tuple(modifiable), one_at_a_time
        self.merge_within = millis(merge_within) if merge_within else None
        self.steps: dict[str, Step[S]] = {}
        require_compatible_pydantic()
        self.schema = StateSchema(state)

    def typed_state(self, values: Values) -> S:
        """Return exactly the stored values, with their declared types. Raises ValidationError.

        Input was validated when it was stored. Validators only check what has been set since.
        """
        if changed := {name for name, source in values.sources.items() if source != "input"}:
            self.schema.check_changes(values.data, changed)
        return self.schema.restore(values.data)

    def step(
        self,
        name: str,
        does: Does | Callable[[S], Next],
        *,
        to: str | Sequence[str] | None = None,
        into: str | None = None,
        args: Mapping[str, str] | None = None,
        approval: Approval | None = None,
        retries: int | None = None,
        if_empty: str | None = None,
        max_visits: int | None = None,
    ) -> None:
        """Add a step: a tool, a list of reads, a rule, an agent, `Ask`, `Sleep` or `End`.

        Args:
            to: The steps that may follow. By default the one added next.
            into: The state field for a plain result.
            args: Argument name to state field, where the two differ.
            if_empty: The step that an empty result leads to.
            max_visits: Needed by a step that a loop comes back to.
        """
        if require_name(name) in self.steps:
            raise ValueError(f"workflow {self.name} already has a step {name!r}")
        if (max_visits is not None and max_visits < 1) or (retries or 0) < 0:
            raise ValueError(f"step {name}: max_visits starts at 1, and retries at 0")
        edges = None if to is None else (to,) if isinstance(to, str) else tuple(to)
        self.steps[name] = Step(
            does=does,
            to=edges,
            into=into,
            args=args or {},
            approval=approval,
            retries=retries,
            if_empty=if_empty,
            max_visits=max_visits,
        )
