"""Defines workflows. A workflow is a graph of named steps over a typed state."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Generic, Self, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict

from handrail.core.model.state import StateValues
from handrail.sdk.agents import Agent, AgentUse
from handrail.sdk.approvals import Approval
from handrail.sdk.fields import Duration, millis, require_name
from handrail.sdk.pydantic_check import require_compatible_pydantic
from handrail.sdk.routing import End, Next
from handrail.sdk.state_schema import StateSchema
from handrail.sdk.tools import Tool, Use

# For each state that a rule is running on, the attributes read so far. The key is `id(state)`.
_names_read: dict[int, set[str]] = {}


class State(BaseModel):
    """Holds a workflow's data. Its input is the fields with no default; callers set only those."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False
    )

    if not TYPE_CHECKING:  # If type checkers saw this method, they would accept any attribute.

        def __getattribute__(self, name):
            if (names := _names_read.get(id(self))) is not None:
                names.add(name)
            return super().__getattribute__(name)


class ReadTracker:
    """Records which fields of a state are read inside a `with` block."""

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
        """Returns the names of the fields that were read, or None if that is unknown.

        `model_dump` and `model_post_init` can read any field without being tracked.
        """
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
    """Operators, groups, `requester` or `submitter`. By default all of these may answer."""
    fallback: Next | End | None = None

    def __post_init__(self) -> None:
        if isinstance(self.answerers, str):
            raise ValueError("answerers must be a list of names")

    def otherwise(self, fallback: Next | End) -> "Ask":
        """Returns this question with a fallback, which is taken if nobody answers in time."""
        return replace(self, fallback=fallback)


@dataclass(frozen=True)
class Sleep:
    """Makes a task wait for a fixed time."""

    duration: Duration


S = TypeVar("S", bound=State)
ToolUse: TypeAlias = Tool | Use | str
StepBody: TypeAlias = ToolUse | Sequence[ToolUse] | Agent | AgentUse | Ask | Sleep | End


@dataclass(frozen=True)
class Step(Generic[S]):
    """Holds the arguments of one call of `Workflow.step`."""

    does: StepBody | Callable[[S], Next]
    to: tuple[str, ...] | None
    into: str | None
    args: Mapping[str, str]
    approval: Approval | None
    retries: int | None
    if_empty: str | None
    max_visits: int | None


class Workflow(Generic[S]):
    """Defines a workflow. Add its steps with `step`; the first one added is the start."""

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
        """Creates a workflow that has no steps yet.

        Args:
            version: New tasks get the highest version. Keep older ones while tasks use them.
            modifiable: The state fields that a person may change.
            one_at_a_time: A key such as `{order_id}`. Tasks with the same key run one at a time.
            merge_within: Identical submissions within this time of each other become one task.
        """
        if version < 1:
            raise ValueError("a workflow's version starts at 1")
        if not issubclass(state, State):
            raise TypeError(f"{state.__name__} must be a subclass of handrail.State")
        self.name = require_name(name)
        self.state = state
        self.version = version
        self.modifiable = tuple(modifiable)
        self.one_at_a_time = one_at_a_time
        self.merge_within = millis(merge_within) if merge_within else None
        self.steps: dict[str, Step[S]] = {}
        require_compatible_pydantic()
        self.schema = StateSchema(state)

    def typed_state(self, values: StateValues) -> S:
        """Returns exactly the stored values, with their declared types. Raises ValidationError.

        The input was validated before it was stored, so validators check only the fields set since.
        """
        if changed := {name for name, source in values.sources.items() if source != "input"}:
            self.schema.check_changes(values.data, changed)
        return self.schema.restore(values.data)

    def step(
        self,
        name: str,
        does: StepBody | Callable[[S], Next],
        *,
        to: str | Sequence[str] | None = None,
        into: str | None = None,
        args: Mapping[str, str] | None = None,
        approval: Approval | None = None,
        retries: int | None = None,
        if_empty: str | None = None,
        max_visits: int | None = None,
    ) -> None:
        """Adds a step: a tool, a list of reads, a rule, an agent, `Ask`, `Sleep` or `End`.

        Args:
            to: The steps that may follow. By default the one added next.
            into: The state field that stores the step's result, unless that is a `Next`.
            args: The state field for each argument whose name differs from the field's.
            if_empty: The step that an empty result leads to.
            max_visits: How often a task may enter the step. One step of each loop needs this.
        """
        if require_name(name) in self.steps:
            raise ValueError(f"workflow {self.name} already has a step {name!r}")
        if (max_visits is not None and max_visits < 1) or (retries or 0) < 0:
            raise ValueError(f"step {name}: max_visits starts at 1, and retries at 0")
        if isinstance(to, str):
            to = [to]
        self.steps[name] = Step(
            does=does,
            to=None if to is None else tuple(to),
            into=into,
            args=args or {},
            approval=approval,
            retries=retries,
            if_empty=if_empty,
            max_visits=max_visits,
        )
