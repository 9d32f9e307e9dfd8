"""A flow is the data of an agent or workflow: stored by hash, and pinned when a task is accepted.

This is a stored format. New fields need defaults, and existing defaults never change.
"""

from functools import cached_property
from typing import Literal, TypeAlias

from msgspec import Struct

from handrail.util.json import Json, JsonObject
from handrail.util.json_schema import Schema, listed_names
from handrail.util.time import Millis

Level: TypeAlias = Literal["read", "write", "critical"]
OnExpiry: TypeAlias = Literal["abort", "reject", "escalate", "wait"]

REQUESTER = "requester"  # As an approver: whoever the task was submitted for.
SUBMITTER = "submitter"  # As an answerer: the key or operator that submitted the task.
ANY_OPERATOR = "any operator"


class Data(Struct, frozen=True, omit_defaults=True, dict=True, forbid_unknown_fields=True):
    """An unknown field may be a newer release's safeguard, so such a flow is left to that."""


class Approval(Data, frozen=True, kw_only=True):
    tiers: tuple[tuple[str, ...], ...] = ((),)  # An empty tier means any operator.
    required: int = 1
    expires_in: Millis = 300_000
    remind_before: Millis | None = None
    on_expiry: OnExpiry = "abort"
    on_reject: str | None = None
    unless: str | None = None
    card: str | None = None
    via: str | None = None
    buttons: dict[str, str] = {}

    def approvers(self, tier: int) -> tuple[str, ...]:
        return self.tiers[min(tier, len(self.tiers) - 1)]


class Tool(Data, frozen=True):
    name: str
    description: str = ""
    parameters: JsonObject = {}
    level: Level = "write"
    idempotent: bool = False
    timeout: Millis = 10_000
    retries: int = 3
    approval: Approval | None = None
    modifiable: tuple[str, ...] | None = None  # None: every argument.
    final: bool = False
    on_unknown: Literal["ask", "continue"] = "ask"
    has_undo: bool = False
    has_guard: bool = False
    has_reconcile: bool = False
    builtin: bool = False
    added: bool = False  # In the console. The file may have another tool of the same name.
    group: str | None = None
    max_chars: int = 2000  # Of a result, as a model is shown it.
    max_items: int = 5
    deadline: Millis | None = None
    cost: float = 0
    needs_requester: bool = False
    pin: dict[str, str] = {}
    allow: dict[str, tuple[str, ...]] = {}
    blocked_words: tuple[str, ...] = ()
    sensitive: tuple[str, ...] = ()
    repeatable: bool = False
    settles_within: Millis | None = None
    undo_takes_result: bool = False
    steers: bool = False  # Its reply sets state or chooses the next step.
    untyped: bool = False  # Its function does not declare what it returns, so it may steer.
    notice: bool = False
    also_allow: dict[str, tuple[str, ...]] = {}  # Today's patterns, beside those that were pinned.

    @cached_property
    def schema(self) -> Schema:
        return Schema(self.parameters)

    @cached_property
    def argument_paths(self) -> set[tuple[str, ...]]:
        return listed_names(self.parameters)


class ExampleCall(Data, frozen=True):
    tool: str
    arguments: JsonObject
    result: Json


class Example(Data, frozen=True):
    input: Json
    calls: tuple[ExampleCall, ...]
    answer: Json


class Limits(Data, frozen=True):
    steps: int = 10
    calls: int | None = None
    tokens: int | None = None
    errors: int = 4
    repeats: int = 2
    deadline: Millis | None = None
    cost: float | None = None


class Conversation(Data, frozen=True):
    keep: int = 5
    idle: Millis = 86_400_000


class Intent(Data, frozen=True):
    schema: JsonObject
    model: str


class Agent(Data, frozen=True, kw_only=True):
    name: str
    model: str
    instructions: str
    tools: tuple[str, ...] = ()
    examples: tuple[Example, ...] = ()
    limits: Limits = Limits()
    retries: int = 8
    input: str = "{input}"
    pin: tuple[str, ...] = ()
    output: JsonObject | None = None  # None: text.
    on_stop: Literal["partial", "fail", "handoff"] = "partial"
    parallel_reads: int = 4
    reminder: str | None = None
    intent: Intent | None = None
    summarize_with: str | None = None
    conversation: Conversation = Conversation()
    ask_expires_in: Millis = 86_400_000

    @cached_property
    def output_schema(self) -> Schema:
        return Schema(self.output or {})


class Next(Data, frozen=True, tag="next"):
    step: str | None = None
    updates: JsonObject = {}
    why: str | None = None


class End(Data, frozen=True, tag="end"):
    outcome: str
    output: tuple[str, ...] = ()
    undo: bool = False


class Use(Data, frozen=True, tag="use"):
    tool: str
    args: dict[str, str] = {}  # Argument name to state field.
    otherwise: "Next | End | Use | None" = None


class Step(Data, frozen=True, kw_only=True):
    to: tuple[str, ...] = ()  # The legal answers. The first is the way on when a step is skipped.
    into: str | None = None
    if_empty: str | None = None
    max_visits: int | None = None
    retries: int | None = None


class ToolStep(Step, frozen=True, tag="tool"):
    uses: tuple[Use, ...]
    approval: Approval | None = None


class RuleStep(Step, frozen=True, tag="rule"):
    pass


class AgentStep(Step, frozen=True, tag="agent"):
    agent: Agent
    otherwise: Next | End | None = None


class AskStep(Step, frozen=True, tag="ask"):
    question: str
    expires_in: Millis
    otherwise: Next | End | None = None
    answerers: tuple[str, ...] = ()


class SleepStep(Step, frozen=True, tag="sleep"):
    duration: Millis


class EndStep(Step, frozen=True, tag="end"):
    end: End


AnyStep: TypeAlias = ToolStep | RuleStep | AgentStep | AskStep | SleepStep | EndStep


class Flow(Data, frozen=True):
    name: str
    start: str
    steps: dict[str, AnyStep]
    tools: dict[str, Tool]
    version: int = 0  # 0: a free agent, which is a workflow of one step.
    state: JsonObject = {}  # The schema of any set of updates.
    modifiable: tuple[str, ...] = ()

    @cached_property
    def state_schema(self) -> Schema:
        return Schema(self.state)

    @property
    def fields(self) -> JsonObject:
        fields: JsonObject = self.state.get("properties", {})
        return fields
