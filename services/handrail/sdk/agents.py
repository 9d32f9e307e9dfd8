"""Defines agents. An agent is a model with instructions and tools."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    NonNegativeInt,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    PydanticUserError,
    TypeAdapter,
)

from handrail.core.model import flow
from handrail.sdk.fields import Duration, Name, definition, millis
from handrail.sdk.functions import WithoutTitles
from handrail.sdk.routing import End, Next, as_json
from handrail.sdk.tools import Tool
from handrail.util.jinja import VARIABLES, require_template
from handrail.util.json import Json, JsonObject
from handrail.util.json_schema import require_schema

PlainData = Annotated[Json, AfterValidator(as_json)]


class TypedSchema(dict[str, Any]):
    """Holds the JSON Schema of a Python type, and an `adapter` that runs the type's validators."""

    def __init__(self, python_type: Any) -> None:
        self.adapter: TypeAdapter[Any] = TypeAdapter(python_type)
        super().__init__(self.adapter.json_schema(schema_generator=WithoutTitles))


def _as_schema(value: Any) -> JsonObject:
    if isinstance(value, TypedSchema):  # Copying a definition validates its fields a second time.
        return value
    if isinstance(value, dict):
        return require_schema(as_json(value))
    with suppress(PydanticUserError):
        if not isinstance(value, str | list):
            return TypedSchema(value)
    raise ValueError("must be a JSON Schema (in Python, or a type that pydantic can describe)")


Schema = Annotated[Any, PlainValidator(_as_schema)]
Instructions = Annotated[str, AfterValidator(lambda text: require_template(text, VARIABLES))]


def _tool_or_name(value: object) -> object:
    if not isinstance(value, Tool | str):
        raise ValueError("must be a tool's name, or a function decorated with @handrail.tool")
    return value


@definition
class Limits:
    """Says when an agent that has not answered is stopped."""

    steps: PositiveInt = 10
    """The maximum number of turns, which are replies of the model."""
    calls: PositiveInt | None = None
    """The maximum number of tool calls."""
    tokens: PositiveInt | None = None
    errors: PositiveInt = 4
    """The limit on consecutive turns that end in errors."""
    repeats: PositiveInt = 2
    """The limit on consecutive turns that are empty or repeat an earlier turn."""
    deadline: Duration | None = None
    """The limit on the time spent in the model and in tools."""
    cost: PositiveFloat | None = None

    def compile(self) -> flow.Limits:
        deadline = millis(self.deadline) if self.deadline else None
        return flow.Limits(
            steps=self.steps,
            calls=self.calls,
            tokens=self.tokens,
            errors=self.errors,
            repeats=self.repeats,
            deadline=deadline,
            cost=self.cost,
        )


@definition
class Conversation:
    """Says how much of a conversation an agent remembers."""

    keep: PositiveInt = 5
    """The number of earlier inputs, with their answers, that the model is shown."""
    idle: Duration = "24h"
    """After this long without a task, the conversation starts afresh."""


@definition
class Intent:
    """Has a model classify the user's input before the agent starts."""

    output: Schema
    model: str | None = None


@definition
class ExampleCall:
    tool: str
    arguments: Annotated[JsonObject, AfterValidator(as_json)]
    result: PlainData


@definition
class Example:
    """Shows the model a worked task. Small models need a couple of examples."""

    input: PlainData
    answer: PlainData
    calls: Sequence[ExampleCall] = ()


@definition
class Agent:
    """Defines an agent: a model that is given instructions, and chooses which tools to call."""

    name: Name
    instructions: Instructions = ""
    model: str = "default"
    tools: Sequence[Annotated[Tool | str, PlainValidator(_tool_or_name)]] = ()
    examples: Sequence[Example] = ()
    limits: Limits = field(default_factory=Limits)
    retries: NonNegativeInt = 8
    """The number of consecutive retries while the model server is unavailable."""
    output: Schema | None = None
    """The type or JSON Schema of the final answer. By default text."""
    on_stop: Literal["partial", "fail", "handoff"] = "partial"
    parallel_reads: PositiveInt = 4
    reminder: str | None = None
    """Key constraints, repeated after every turn."""
    intent: Intent | None = None
    summarize_with: str | None = None
    """The model that summarises earlier turns when they no longer fit in the prompt."""
    conversation: Conversation = field(default_factory=Conversation)
    ask_expires_in: Duration = "24h"
    merge_within: Duration | None = None
    """Identical submissions within this time of each other become one task."""
    input: str | None = None
    """Only in a workflow: the text that the model is shown, with `{field}` from the state."""
    pin: Sequence[str] = ()
    """Only in a workflow: tool arguments that come from the state, hidden from the model."""

    def otherwise(self, fallback: Next | End) -> "AgentUse":
        """Returns this agent with a fallback, which is taken if the agent gives no answer."""
        return AgentUse(self, fallback)

    def compile(self, output: JsonObject | None = None) -> flow.Agent:
        """Returns the agent in its stored format. `output` overrides its own output schema."""
        intent = self.intent
        examples = (
            flow.Example(
                example.input,
                tuple(flow.ExampleCall(c.tool, c.arguments, c.result) for c in example.calls),
                example.answer,
            )
            for example in self.examples
        )
        return flow.Agent(
            name=self.name,
            model=self.model,
            instructions=self.instructions,
            tools=tuple(tool if isinstance(tool, str) else tool.name for tool in self.tools),
            examples=tuple(examples),
            limits=self.limits.compile(),
            retries=self.retries,
            input=self.input or "{input}",
            pin=tuple(self.pin),
            output=output or (None if self.output is None else dict(self.output)),
            on_stop=self.on_stop,
            parallel_reads=self.parallel_reads,
            reminder=self.reminder,
            intent=flow.Intent(dict(intent.output), intent.model or self.model) if intent else None,
            summarize_with=self.summarize_with,
            conversation=flow.Conversation(self.conversation.keep, millis(self.conversation.idle)),
            ask_expires_in=millis(self.ask_expires_in),
        )


@dataclass(frozen=True)
class AgentUse:
    """Pairs an agent with the fallback that a workflow takes if the agent gives no answer."""

    agent: Agent
    fallback: Next | End | None
