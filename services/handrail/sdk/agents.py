"""An agent: a model with instructions and tools."""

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
    """The JSON Schema of a Python type. It keeps the type, whose validators no schema can hold."""

    def __init__(self, python_type: Any) -> None:
        self.adapter: TypeAdapter[Any] = TypeAdapter(python_type)
        super().__init__(self.adapter.json_schema(schema_generator=WithoutTitles))


def _schema(value: Any) -> JsonObject:
    if isinstance(value, TypedSchema):  # A copy of a definition is validated again.
        return value
    if isinstance(value, dict):
        return require_schema(as_json(value))
    with suppress(PydanticUserError):
        if not isinstance(value, str | list):
            return TypedSchema(value)
    raise ValueError("must be a JSON Schema (in Python, or a type that pydantic can describe)")


Schema = Annotated[Any, PlainValidator(_schema)]
Instructions = Annotated[str, AfterValidator(lambda text: require_template(text, VARIABLES))]


def _tool_or_name(value: object) -> object:
    if not isinstance(value, Tool | str):
        raise ValueError("must be a tool's name, or a function decorated with @handrail.tool")
    return value


@definition
class Limits:
    steps: PositiveInt = 10
    """Model calls."""
    calls: PositiveInt | None = None
    tokens: PositiveInt | None = None
    errors: PositiveInt = 4
    """Turns in a row that end in errors."""
    repeats: PositiveInt = 2
    """Turns in a row that bring nothing new."""
    deadline: Duration | None = None
    """Time spent in the model and in tools."""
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
    keep: PositiveInt = 5
    """Earlier exchanges that the model is shown."""
    idle: Duration = "24h"
    """After so long a silence it starts afresh."""


@definition
class Intent:
    output: Schema
    model: str | None = None


@definition
class ExampleCall:
    tool: str
    arguments: Annotated[JsonObject, AfterValidator(as_json)]
    result: PlainData


@definition
class Example:
    """A worked task that the model is shown. Small models need a couple."""

    input: PlainData
    answer: PlainData
    calls: Sequence[ExampleCall] = ()


@definition
class Agent:
    name: Name
    instructions: Instructions = ""
    model: str = "default"
    tools: Sequence[Annotated[Tool | str, PlainValidator(_tool_or_name)]] = ()
    examples: Sequence[Example] = ()
    limits: Limits = field(default_factory=Limits)
    retries: NonNegativeInt = 8
    """How often in a row an unavailable model server is tried again."""
    output: Schema | None = None
    """The type or JSON Schema of the final answer. By default text."""
    on_stop: Literal["partial", "fail", "handoff"] = "partial"
    parallel_reads: PositiveInt = 4
    reminder: str | None = None
    """Key constraints, repeated after every turn."""
    intent: Intent | None = None
    summarize_with: str | None = None
    """The model that summarises steps that no longer fit."""
    conversation: Conversation = field(default_factory=Conversation)
    ask_expires_in: Duration = "24h"
    merge_within: Duration | None = None
    """Identical submissions this close together are one task."""
    input: str | None = None
    """As a workflow's step: what the model is shown, with `{field}` from the state."""
    pin: Sequence[str] = ()
    """As a workflow's step: tool arguments that come from the state, unseen by the model."""

    def otherwise(self, fallback: Next | End) -> "AgentUse":
        """What a workflow does when this agent gives no answer."""
        return AgentUse(self, fallback)

    def compile(self, output: JsonObject | None = None) -> flow.Agent:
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
    agent: Agent
    fallback: Next | End | None
