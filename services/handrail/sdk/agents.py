"""An agent: a model with instructions and tools."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import AfterValidator, NonNegativeInt, PlainValidator, PositiveInt

from handrail.core import flow
from handrail.core.values import Json, JsonObject
from handrail.sdk.fields import Duration, Name, definition
from handrail.sdk.routing import End, Next, as_json
from handrail.sdk.tools import Tool

PlainData = Annotated[Json, AfterValidator(as_json)]


def _tool_or_name(value: object) -> object:
    if not isinstance(value, Tool | str):
        raise ValueError("must be a tool's name, or a function decorated with @handrail.tool")
    return value


@definition
class Limits:
    steps: PositiveInt = 10
    """Model calls."""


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
    instructions: str = ""
    model: str = "default"
    tools: Sequence[Annotated[Tool | str, PlainValidator(_tool_or_name)]] = ()
    examples: Sequence[Example] = ()
    limits: Limits = field(default_factory=Limits)
    retries: NonNegativeInt = 8
    """How often in a row an unavailable model server is tried again."""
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
        examples = (
            flow.Example(
                example.input,
                tuple(flow.ExampleCall(c.tool, c.arguments, c.result) for c in example.calls),
                example.answer,
            )
            for example in self.examples
        )
        return flow.Agent(
            self.name,
            self.model,
            self.instructions,
            tuple(tool if isinstance(tool, str) else tool.name for tool in self.tools),
            tuple(examples),
            self.limits.steps,
            self.retries,
            self.input or "{input}",
            tuple(self.pin),
            output,
        )


@dataclass(frozen=True)
class AgentUse:
    agent: Agent
    fallback: Next | End | None
