"""What every protocol does, and the plain-text history that most of them share."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import ClassVar

import msgspec
from json_repair import repair_json
from msgspec import Struct

from handrail.core.events import ModelCall
from handrail.core.prompts import defuse
from handrail.core.values import Json, JsonObject, as_text, encode, parse_unambiguous, shorten
from handrail.llm.transcript import Outcome, Round, Transcript
from handrail.llm.wire import Completion, Constraints

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_LONGEST_MENDED = 4000
_LEVELS = {"{": 1, "[": 1, "}": -1, "]": -1}
_FENCE = re.compile(r"^```\w*\r?$", re.MULTILINE)
_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[^\s,:{}\[\]"']+|[^\s,]""")


class Setting(Struct, frozen=True):
    """What a protocol must know of an agent and its server."""

    tools: Sequence[JsonObject]  # Each with name, description and parameters.
    output: JsonObject | None
    tgi: bool
    pager: JsonObject | None = None  # May be called too. A cut result explains it.

    @property
    def callable(self) -> list[JsonObject]:
        return [*self.tools, self.pager] if self.pager else list(self.tools)


class Reading(Struct, frozen=True):
    text: str
    calls: tuple[ModelCall, ...] = ()
    problem: str | None = None


class Protocol(ABC):
    screen: str | None = None
    """A protocol in which a first turn is asked first. A usable reply to that stands."""

    sequels: ClassVar[Mapping[str, str]] = {}
    """For a screen: the protocol that goes on from a reply, by the reply's problem."""

    def __init__(self, setting: Setting) -> None:
        self.setting = setting

    def guidance(self) -> str:
        """What follows the instructions in the system message."""
        output = self.setting.output
        return f"Give your final answer as JSON of this schema: {as_text(output)}" if output else ""

    def arrange(self, messages: list[JsonObject]) -> list[JsonObject]:
        """The last word on a prompt."""
        return messages

    @abstractmethod
    def constraints(self, may_call: bool) -> Constraints: ...

    @abstractmethod
    def read(self, completion: Completion) -> Reading:
        """Never given a reply that the token limit cut off."""

    def visible(self, text: str) -> str:
        """The part of an unfinished reply that a watcher may see."""
        return text

    def spell_answer(self, answer: Json) -> str:
        return encode(answer).decode() if self.setting.output else as_text(answer)

    def spell_call(self, outcome: Outcome) -> str:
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

    def answer(self, text: str) -> Reading:
        found = recover(text) if self.setting.output else None
        return Reading(text if found is None else encode(found).decode())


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
    fragment = text[min(starts, default=0) : max(text.rfind("}"), text.rfind("]")) + 1]
    if not starts or not fragment:
        return None
    with suppress(ValueError):
        return parse_unambiguous(fragment)
    return _mended(fragment) if len(fragment) <= _LONGEST_MENDED and _is_whole(fragment) else None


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


def call_of(name: Json, arguments: Json) -> ModelCall:
    tool = as_text(name)
    parsed = recover(arguments or "{}") if isinstance(arguments, str | None) else arguments
    if not isinstance(parsed, dict):
        return ModelCall(
            tool, {}, f"the arguments are not a JSON object: {shorten(as_text(arguments))}"
        )
    return ModelCall(tool, parsed)
