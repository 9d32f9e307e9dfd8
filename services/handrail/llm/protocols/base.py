"""What every protocol does, and the plain-text history that most of them share."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from typing import ClassVar

import msgspec
from json_repair import repair_json
from msgspec import Struct

from handrail.core.model.events import ModelCall
from handrail.llm.protocols import markup
from handrail.llm.transcript import CallRecord, Round, Transcript
from handrail.llm.wire import Completion, Constraints
from handrail.util.jinja import defuse
from handrail.util.json import Json, JsonObject, as_text, encode, parse_unambiguous
from handrail.util.text import shorten

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
CALL_IN_TEXT = (
    "it has a tool call in its text, which was not run. To call a tool, use the form that you "
    "were given. To tell of a call, use plain words"
)
_LONGEST_MENDED = 4000
_CALL_FIELDS = {"name", "arguments", "parameters", "id", "type", "description"}
_ALLOWS_ARGUMENTS = (
    *("properties", "patternProperties", "additionalProperties"),
    *("$ref", "allOf", "anyOf", "oneOf"),
)
_LEVELS = {"{": 1, "[": 1, "}": -1, "]": -1}
_FENCE = re.compile(r"^```\w*\r?$", re.MULTILINE)
_FENCED = re.compile(r"```\w*\s(.*)```", re.DOTALL)
_MORE_JSON = re.compile(r"""[{\[]|\A\s*+,?\s*+["'][^"']*+["']\s*+:|\A\s*+,\s*+(?:["']|\Z)""")
_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[^\s,:{}\[\]"']+|[^\s,]""")


class ProtocolOptions(Struct, frozen=True):
    """What a protocol must know of an agent and its server."""

    tools: Sequence[JsonObject]  # Each with name, description and parameters.
    output: JsonObject | None
    tgi: bool
    pager: JsonObject | None = None  # May be called too. A cut result explains it.

    @property
    def callable(self) -> list[JsonObject]:
        return [*self.tools, self.pager] if self.pager else list(self.tools)


class ParsedReply(Struct, frozen=True):
    text: str
    calls: tuple[ModelCall, ...] = ()
    problem: str | None = None


class Protocol(ABC):
    screen: str | None = None
    """A protocol in which a first turn is asked first. A usable reply to that stands."""

    sequels: ClassVar[Mapping[str, str]] = {}
    """For a screen: the protocol that goes on from a reply, by the reply's problem."""

    def __init__(self, setting: ProtocolOptions) -> None:
        self.setting = setting

    @cached_property
    def parameters(self) -> dict[str, JsonObject]:
        """The parameters of each tool that may be called, by name."""
        return {t["name"]: t["parameters"].get("properties", {}) for t in self.setting.callable}

    def guidance(self) -> str:
        """What follows the instructions in the system message."""
        output = self.setting.output
        return f"Give your final answer as JSON of this schema: {as_text(output)}" if output else ""

    def arrange(self, messages: list[JsonObject]) -> list[JsonObject]:
        """The last word on a prompt."""
        return messages

    @abstractmethod
    def constraints(self, may_call: bool) -> Constraints: ...

    def read(self, completion: Completion) -> ParsedReply:
        """Finds the calls or the answer in a reply, or says why it has neither."""
        if flaw := completion.flaw:
            return ParsedReply(completion.text, problem=flaw)
        # Some servers lift calls out of the text unasked, so any protocol may meet them.
        return self.read_calls(completion) if completion.calls else self.read_text(completion.text)

    def read_calls(self, completion: Completion) -> ParsedReply:
        """Reads a reply that has the server's own tool calls."""
        return ParsedReply("", tuple(map(self.call_of, completion.calls)))

    @abstractmethod
    def read_text(self, text: str) -> ParsedReply:
        """Reads a reply that is only text."""

    def visible(self, text: str) -> str:
        """The part of an unfinished reply that a watcher may see."""
        return text

    def spell_answer(self, answer: Json) -> str:
        return encode(answer).decode() if self.setting.output else as_text(answer)

    def spell_call(self, outcome: CallRecord) -> str:
        return spaced({"name": outcome.tool, "arguments": outcome.arguments})

    def spell_result(self, result: str) -> str:
        return f"Tool result: {result}"

    def render(self, story: Transcript, number: int = 0) -> Iterator[JsonObject]:
        yield message("user", story.request)
        for index, round_ in enumerate(story.rounds):
            if round_.complaint:
                yield message("assistant", round_.text or "(nothing)")
                yield message("user", round_.complaint)
            else:
                yield from self.render_calls(round_, f"{number:02}{index:05}")

    def render_calls(self, round_: Round, label: str) -> Iterator[JsonObject]:
        """As alternating plain text, which every chat template takes."""
        for outcome in round_.outcomes:
            yield message("assistant", self.spell_call(outcome))
            yield message("user", self.spell_result(outcome.result))

    def answer(self, text: str) -> ParsedReply:
        """Reads text as the final answer, unless a call was left in it."""
        output, tools = self.setting.output, self.parameters
        found = recover(text) if output else None
        if output and found is not None and _only_json(text) is not None:
            is_call = bool(tools) and markup.is_call(found, output, tools)
        else:
            is_call = self.has_call(text)
        if is_call:
            return ParsedReply(text, problem=CALL_IN_TEXT)
        return ParsedReply(text if found is None else encode(found).decode())

    def has_call(self, text: str) -> bool:
        """Whether a call is left in this text. An agent without tools has none to leave."""
        return bool(self.parameters and text.strip()) and markup.has_call(text, self.parameters)

    def call_of(self, call: JsonObject) -> ModelCall:
        """Reads a name and arguments. Arguments that are missing or out of place never run."""
        tool = as_text(call.get("name"))
        given, known = call.get("arguments", call.get("parameters")), self.parameters.get(tool, {})
        if given is None or (isinstance(given, str) and not given.strip()):
            problem = "its arguments are missing; write {} if there are none"
            has_none = self._takes_nothing(tool) and call.keys() <= _CALL_FIELDS
            return ModelCall(tool, {}, None if has_none else problem)
        arguments = _only_json(given) if isinstance(given, str) else given
        if not isinstance(arguments, dict):
            problem = f"the arguments are not a JSON object: {shorten(as_text(given))}"
            return ModelCall(tool, {}, problem)
        if astray := (call.keys() - _CALL_FIELDS) & (known.keys() - arguments.keys()):
            return ModelCall(tool, {}, f"{min(astray)!r} must be inside the arguments")
        return ModelCall(tool, arguments)

    def _takes_nothing(self, name: str) -> bool:
        schemas = (tool["parameters"] for tool in self.setting.callable if tool["name"] == name)
        return any(not any(map(schema.get, _ALLOWS_ARGUMENTS)) for schema in schemas)


def message(role: str, content: str) -> JsonObject:
    return {"role": role, "content": content}


def spaced(value: Json) -> str:
    """JSON as models have mostly seen it."""
    return defuse(msgspec.json.format(encode(value), indent=0).decode())


def before(marker: str, text: str) -> str:
    """The text up to a marker, or up to an ending that may yet become it."""
    text = text.partition(marker)[0]
    begun = next((n for n in range(len(marker), 0, -1) if text.endswith(marker[:n])), 0)
    return text[: len(text) - begun]


def recover(text: str) -> Json:
    """The JSON in a reply, out of fences and prose. None if there is none, or it is unfinished."""
    with suppress(ValueError):
        return parse_unambiguous(text)
    if len(fenced := _FENCE.split(text)) == 3:
        with suppress(ValueError):
            return parse_unambiguous(fenced[1])
    starts = [index for bracket in "{[" if (index := text.find(bracket)) >= 0]
    end = max(text.rfind("}"), text.rfind("]")) + 1
    # JSON that goes on after the last bracket was cut off, or closed too early.
    if not starts or _MORE_JSON.search(text[end:]):
        return None
    return _only_json(text[min(starts) : end])


def _only_json(text: str) -> Json:
    """The JSON that is all of a text, fenced or not, with its quotes and commas mended. Or None."""
    text = text.strip()
    text = fenced[1].strip() if (fenced := _FENCED.fullmatch(text)) else text
    with suppress(ValueError):
        return parse_unambiguous(text)
    may_mend = text.startswith(("{", "[")) and len(text) <= _LONGEST_MENDED and _is_whole(text)
    return _mended(text) if may_mend else None


def _is_whole(fragment: str) -> bool:
    """Its first bracket closes at its end. On anything else a repair can take seconds, in vain."""
    *inner, last = accumulate(_LEVELS.get(token, 0) for token in _TOKEN.findall(fragment))
    return last == 0 and all(inner)


def _mended(fragment: str) -> Json:
    with suppress(ValueError, RecursionError):
        repaired = repair_json(fragment, ensure_ascii=False)
        # A repair may mend quotes and commas. It may not finish, add, join or drop anything.
        if _substance(repaired) == _substance(fragment):
            return parse_unambiguous(repaired)
    return None


def _substance(text: str) -> list[object]:
    """Each string, number and bracket, however it is spelled."""
    found: list[object] = []
    for token in _TOKEN.findall(text):
        quoted = len(token) > 1 and token[0] in "\"'"
        try:
            found.append(json.loads(PYTHON_WORDS.get(token, token), strict=False))
        except ValueError:
            found.append(token[1:-1].replace("\\'", "'") if quoted else token)
    return found
