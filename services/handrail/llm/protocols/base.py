"""Defines the base class of protocols, and the plain-text history that most of them share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import ClassVar

import msgspec
from msgspec import Struct

from handrail.core.model.events import ModelCall
from handrail.llm.capabilities import Capabilities
from handrail.llm.json_recovery import extract_json, parse_leniently
from handrail.llm.protocols import markup
from handrail.llm.transcript import CallRecord, PastTurn, Transcript
from handrail.llm.wire import Completion, Constraints
from handrail.util.jinja import escape_tokens
from handrail.util.json import Json, JsonObject, as_text, encode
from handrail.util.text import shorten

CALL_IN_TEXT = (
    "it has a tool call in its text, which was not run. To call a tool, use the form that you "
    "were given. To tell of a call, use plain words"
)
_CALL_FIELDS = {"name", "arguments", "parameters", "id", "type", "description"}
_KEYWORDS_THAT_ALLOW_ARGUMENTS = (
    *("properties", "patternProperties", "additionalProperties"),
    *("$ref", "allOf", "anyOf", "oneOf"),
)


class ProtocolOptions(Struct, frozen=True):
    """Holds what a protocol must know about the agent and about its model's server."""

    tools: Sequence[JsonObject]  # Each has a name, a description and parameters.
    output: JsonObject | None  # The schema of the final answer, if it is typed.
    capabilities: Capabilities = Capabilities()
    # The tool that reads more of a truncated result. The guidance does not list it, because the
    # truncated result itself says how to call it.
    pager: JsonObject | None = None

    @property
    def callable_tools(self) -> list[JsonObject]:
        """Returns every tool that the model may call, including the pager."""
        return [*self.tools, self.pager] if self.pager else list(self.tools)


class ParsedReply(Struct, frozen=True):
    """Holds a reply's answer or tool calls, or the problem that makes the reply unusable."""

    text: str
    calls: tuple[ModelCall, ...] = ()
    problem: str | None = None


class ToolProtocol(ABC):
    """Defines how tools and earlier calls are shown to a model, and how its replies are parsed."""

    screening_protocol: str | None = None
    """The protocol to try first on an agent's first turn. If that reply is usable, it is kept."""

    next_protocols: ClassVar[Mapping[str, str]] = {}
    """In a screening protocol, maps a reply's problem to the protocol in which to ask again."""

    def __init__(self, options: ProtocolOptions) -> None:
        self.options = options

    @cached_property
    def parameters(self) -> dict[str, JsonObject]:
        """Returns the `properties` of each callable tool's parameters, by the tool's name."""
        return {
            t["name"]: t["parameters"].get("properties", {}) for t in self.options.callable_tools
        }

    def guidance(self) -> str:
        """Returns the text that follows the agent's instructions in the system message."""
        output = self.options.output
        return f"Give your final answer as JSON of this schema: {as_text(output)}" if output else ""

    def arrange(self, messages: list[JsonObject]) -> list[JsonObject]:
        """Returns the messages as they are to be sent. A protocol may add or change some here."""
        return messages

    @abstractmethod
    def constraints(self, may_call: bool) -> Constraints:
        """Returns the tools, schema and stop strings to send with the messages."""

    def read(self, completion: Completion) -> ParsedReply:
        """Finds the calls or the answer in a reply, or says why it has neither."""
        if problem := completion.problem:
            return ParsedReply(completion.text, problem=problem)
        # Some servers extract calls from the text unasked, so any protocol may get native calls.
        return self.read_calls(completion) if completion.calls else self.read_text(completion.text)

    def read_calls(self, completion: Completion) -> ParsedReply:
        """Reads a reply that has the server's own tool calls."""
        return ParsedReply("", tuple(map(self.parse_call, completion.calls)))

    @abstractmethod
    def read_text(self, text: str) -> ParsedReply:
        """Reads a reply that is only text."""

    def visible(self, text: str) -> str:
        """Returns the part of an unfinished reply that may be streamed to the task's watchers."""
        return text

    def format_answer(self, answer: Json) -> str:
        """Returns a final answer as the model would write it in this protocol."""
        return encode(answer).decode() if self.options.output else as_text(answer)

    def format_call(self, record: CallRecord) -> str:
        """Returns a call as the model would write it in this protocol."""
        return spaced_json({"name": record.tool, "arguments": record.arguments})

    def format_result(self, result: str) -> str:
        return f"Tool result: {result}"

    def render(self, transcript: Transcript, example_number: int = 0) -> Iterator[JsonObject]:
        """Yields the messages for a transcript.

        `example_number` is 0 for the task itself. It keeps the call ids of examples distinct.
        """
        yield message("user", transcript.request)
        for index, past_turn in enumerate(transcript.past_turns):
            if past_turn.feedback:
                yield message("assistant", past_turn.text or "(nothing)")
                yield message("user", past_turn.feedback)
            else:
                yield from self.render_calls(past_turn, f"{example_number:02}{index:05}")

    def render_calls(self, past_turn: PastTurn, id_prefix: str) -> Iterator[JsonObject]:
        """Yields a turn's calls and results as plain messages, which any chat template accepts."""
        for record in past_turn.calls:
            yield message("assistant", self.format_call(record))
            yield message("user", self.format_result(record.result))

    def read_answer(self, text: str) -> ParsedReply:
        """Parses the text as the final answer, or reports a problem if it contains a tool call."""
        output, tools = self.options.output, self.parameters
        value = extract_json(text) if output else None
        if output and value is not None and parse_leniently(text) is not None:
            is_call = bool(tools) and markup.is_call(value, output, tools)
        else:
            is_call = self.has_call(text)
        if is_call:
            return ParsedReply(text, problem=CALL_IN_TEXT)
        return ParsedReply(text if value is None else encode(value).decode())

    def has_call(self, text: str) -> bool:
        """Returns True if the text contains a tool call. Always False if there are no tools."""
        return bool(self.parameters and text.strip()) and markup.has_call(text, self.parameters)

    def parse_call(self, call: JsonObject) -> ModelCall:
        """Parses a call's name and arguments.

        If the arguments are missing or misplaced, the call gets a problem and so never runs.
        """
        tool = as_text(call.get("name"))
        raw_arguments = call.get("arguments", call.get("parameters"))
        parameters = self.parameters.get(tool, {})
        if raw_arguments is None or (isinstance(raw_arguments, str) and not raw_arguments.strip()):
            problem = "its arguments are missing; write {} if there are none"
            needs_no_arguments = self._has_no_parameters(tool) and call.keys() <= _CALL_FIELDS
            return ModelCall(tool, {}, None if needs_no_arguments else problem)
        arguments = (
            parse_leniently(raw_arguments) if isinstance(raw_arguments, str) else raw_arguments
        )
        if not isinstance(arguments, dict):
            problem = f"the arguments are not a JSON object: {shorten(as_text(raw_arguments))}"
            return ModelCall(tool, {}, problem)
        if misplaced := (call.keys() - _CALL_FIELDS) & (parameters.keys() - arguments.keys()):
            return ModelCall(tool, {}, f"{min(misplaced)!r} must be inside the arguments")
        return ModelCall(tool, arguments)

    def _has_no_parameters(self, name: str) -> bool:
        """Returns True if the tool exists, and its schema declares no parameters."""
        schemas = (
            tool["parameters"] for tool in self.options.callable_tools if tool["name"] == name
        )
        return any(not any(map(schema.get, _KEYWORDS_THAT_ALLOW_ARGUMENTS)) for schema in schemas)


def message(role: str, content: str) -> JsonObject:
    return {"role": role, "content": content}


def spaced_json(value: Json) -> str:
    """Encodes JSON with a space after each comma and colon, as models have mostly seen it.

    Chat-template markers in it are made harmless.
    """
    return escape_tokens(msgspec.json.format(encode(value), indent=0).decode())


def text_before(marker: str, text: str) -> str:
    """Returns the text before the marker. A partial marker at the end of the text is cut too."""
    text = text.partition(marker)[0]
    partial_length = next((n for n in range(len(marker), 0, -1) if text.endswith(marker[:n])), 0)
    return text[: len(text) - partial_length]
