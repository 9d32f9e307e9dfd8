"""Defines flows: agents and workflows, compiled to data.

A flow is stored under its hash. A task records that hash when it is accepted, and follows that
snapshot to the end. The classes of the same names in `handrail.sdk` document most fields.

This is a stored format. New fields need defaults, and existing defaults never change.
"""

from functools import cached_property
from typing import Annotated, Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from handrail.core.model.option_rules import (
    FALSE_IS_STRICTER,
    FEWER_IS_STRICTER,
    HARMLESS,
    TRUE_IS_STRICTER,
    UNORDERED,
    OptionRule,
    Strings,
    is_longer_or_unset,
    only_adds,
    only_narrows_patterns,
    ordered,
    rules_of,
    take_current,
    union,
)
from handrail.util.json import Json, JsonObject
from handrail.util.json_schema import Schema, listed_names
from handrail.util.schema_narrowing import only_narrows_schema
from handrail.util.time import Millis

Level: TypeAlias = Literal["read", "write", "critical"]
OnExpiry: TypeAlias = Literal["abort", "reject", "escalate", "wait"]

REQUESTER = "requester"  # As an approver: whoever the task was submitted for.
SUBMITTER = "submitter"  # As an answerer: the key or operator that submitted the task.
ANY_OPERATOR = "any operator"


class Data(Struct, frozen=True, omit_defaults=True, dict=True, forbid_unknown_fields=True):
    """Serves as the base class of every part of a flow.

    Decoding rejects an unknown field, because it may be a safeguard that a newer release added. A
    release that would ignore the safeguard must not run the flow.
    """


class Approval(Data, frozen=True, kw_only=True):
    """Says who must approve a write, and what happens if nobody does in time."""

    # The approvers, and then each tier of escalation. An empty tier means any operator.
    tiers: tuple[tuple[str, ...], ...] = ((),)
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
        """Returns the approvers of a tier, or those of the last tier if there are fewer tiers."""
        return self.tiers[min(tier, len(self.tiers) - 1)]


def merge_approvals(snapshot: Approval | None, current: Approval | None) -> Approval | None:
    """Returns the approval for a running task: the current one, but needing no fewer approvers.

    An approval that has been removed from the configuration stays in effect.
    """
    if current is None:
        return snapshot
    snapshot = snapshot or Approval()
    # The current `on_reject` and `unless` are not adopted, because they name a step and a state
    # field that the snapshot may not have. If `unless` has changed, nothing waives the approval.
    return replace(
        current,
        required=max(current.required, snapshot.required),
        on_reject=snapshot.on_reject,
        unless=snapshot.unless if snapshot.unless == current.unless else None,
    )


class Tool(Data, frozen=True):
    """Holds what the engine needs to know about a tool. `sdk.Tool` documents the options.

    Each field's annotation has an `OptionRule`, which says what a change to the field's value means
    for safety. See `option_rules`.
    """

    name: Annotated[str, UNORDERED]
    description: Annotated[str, HARMLESS] = ""
    parameters: Annotated[JsonObject, OptionRule(is_safe_change=only_narrows_schema)] = {}
    level: Annotated[Level, ordered("read", "write", "critical")] = "write"
    idempotent: Annotated[bool, FALSE_IS_STRICTER] = False
    # A longer timeout is safer, because a write that times out may be reconciled, and repeated,
    # while it is still running.
    timeout: Annotated[
        Millis,
        OptionRule(
            merge=take_current,
            is_safe_change=lambda old, new: new >= old,
            affects_safety="in_writes",
        ),
    ] = 10_000
    retries: Annotated[int, HARMLESS] = 3
    # An admin's change is judged by the rule on `sdk.Tool.approval` instead, which compares the
    # approvals before they are compiled.
    approval: Annotated[Approval | None, OptionRule(merge=merge_approvals)] = None
    modifiable: Annotated[Strings | None, FEWER_IS_STRICTER] = None
    final: Annotated[bool, TRUE_IS_STRICTER] = False
    on_unknown: Annotated[Literal["ask", "continue"], ordered("continue", "ask")] = "ask"
    has_undo: Annotated[bool, UNORDERED] = False
    has_guard: Annotated[bool, TRUE_IS_STRICTER] = False
    has_reconcile: Annotated[bool, UNORDERED] = False
    builtin: Annotated[bool, UNORDERED] = False
    # An admin added the tool in the console. `handrail.yaml` may define another tool of that name.
    added: Annotated[bool, UNORDERED] = False
    group: Annotated[str | None, HARMLESS] = None
    max_chars: Annotated[int, HARMLESS] = 2000
    max_items: Annotated[int, HARMLESS] = 5
    deadline: Annotated[Millis | None, HARMLESS] = None
    cost: Annotated[float, OptionRule(is_safe_change=lambda old, new: new >= old)] = 0
    needs_requester: Annotated[bool, TRUE_IS_STRICTER] = False
    pin: Annotated[
        dict[str, str],
        OptionRule(
            merge=lambda snapshot, current: snapshot | current,
            is_safe_change=lambda old, new: only_adds(old.items(), new.items()),
        ),
    ] = {}
    allow: Annotated[
        dict[str, tuple[str, ...]], OptionRule(is_safe_change=only_narrows_patterns)
    ] = {}
    blocked_words: Annotated[
        tuple[str, ...], OptionRule(merge=union, is_safe_change=only_adds)
    ] = ()
    sensitive: Annotated[Strings, OptionRule(is_safe_change=only_adds)] = ()
    repeatable: Annotated[bool, FALSE_IS_STRICTER] = False
    settles_within: Annotated[
        Millis | None, OptionRule(merge=take_current, is_safe_change=is_longer_or_unset)
    ] = None
    undo_takes_result: Annotated[bool, TRUE_IS_STRICTER] = False
    # The tool declares that its reply can set state or choose the next step.
    steers: Annotated[bool, TRUE_IS_STRICTER] = False
    # The tool's function has no return type, so its reply might set state or choose the next step.
    untyped: Annotated[bool, TRUE_IS_STRICTER] = False
    notice: Annotated[bool, FALSE_IS_STRICTER] = False
    # The current `allow` patterns, where they differ from the snapshot's. Only `tighten` sets this.
    also_allow: Annotated[dict[str, Strings], UNORDERED] = {}

    @cached_property
    def schema(self) -> Schema:
        return Schema(self.parameters)

    @cached_property
    def argument_paths(self) -> set[tuple[str, ...]]:
        """Returns the path of every argument in the schema, including nested ones."""
        return listed_names(self.parameters)


TOOL_RULES = rules_of(Tool, required=Tool.__struct_fields__)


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
    output: JsonObject | None = None  # The JSON Schema of the answer, or None for text.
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
    """Names the step to go to, and the state fields to set. None means the default next step."""

    step: str | None = None
    updates: JsonObject = {}
    why: str | None = None


class End(Data, frozen=True, tag="end"):
    """Ends a workflow with an outcome, and with the named state fields as its output."""

    outcome: str
    output: tuple[str, ...] = ()
    undo: bool = False


class Use(Data, frozen=True, tag="use"):
    """Describes a step's call of a tool, and the fallback if the call certainly fails."""

    tool: str
    args: dict[str, str] = {}  # Maps each argument to the state field that fills it.
    otherwise: "Next | End | Use | None" = None


class Step(Data, frozen=True, kw_only=True):
    """Holds the settings that all kinds of step share."""

    # The steps that may follow. If this step is skipped, the task goes on to the first of them.
    to: tuple[str, ...] = ()
    into: str | None = None
    if_empty: str | None = None
    max_visits: int | None = None
    retries: int | None = None


class ToolStep(Step, frozen=True, tag="tool"):
    """Calls one tool, or several reads in parallel."""

    uses: tuple[Use, ...]
    approval: Approval | None = None


class RuleStep(Step, frozen=True, tag="rule"):
    """Runs a rule. Its function is not stored, but looked up in the deployed workflow."""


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
    """Holds the steps of an agent or a workflow, and every tool that they may call."""

    name: str
    start: str
    steps: dict[str, AnyStep]
    tools: dict[str, Tool]
    version: int = 0  # 0 marks a standalone agent, which runs as a workflow of one step.
    # The state's JSON Schema. No field is required, so that it can validate a partial update.
    state: JsonObject = {}
    modifiable: tuple[str, ...] = ()

    @cached_property
    def state_schema(self) -> Schema:
        return Schema(self.state)

    @property
    def fields(self) -> JsonObject:
        """Returns the JSON Schema of each state field, by name."""
        fields: JsonObject = self.state.get("properties", {})
        return fields
